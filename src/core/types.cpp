// The members and names of the public types, and the description of this build.
#include <functional>
#include <numeric>

#include "core/backend.h"
#include "core/text.h"
#include "core/validate.h"

namespace blockscale {
namespace {

template <class Enum, size_t Count>
Enum parse(const char* what, std::string_view name, const std::array<std::string_view, Count>& names) {
  const auto found = std::ranges::find(names, name);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  throw ValueError(std::string(what) + " must be one of " + comma_list(names) + ", got '" + std::string(name) + "'");
}

}  // namespace

Dims::Dims(std::span<const int64_t> values) : rank_(static_cast<int>(values.size())) {
  if (values.size() > kMaxRank) throw ValueError("a tensor must have at most 8 axes, got " + std::to_string(rank_));
  std::ranges::copy(values, values_.begin());
}

int64_t Dims::product() const { return std::accumulate(begin(), end(), int64_t{1}, std::multiplies()); }

View View::contiguous(const void* data, DType dtype, const Dims& sizes, Device device) {
  Dims strides = sizes;
  int64_t stride = 1;
  for (int axis = sizes.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= sizes[axis];
  }
  return {const_cast<void*>(data), dtype, sizes, strides, device};
}

Format parse_format(std::string_view name) { return parse<Format>("format", name, kFormatNames); }

ScaleLayout parse_scale_layout(std::string_view name) {
  return parse<ScaleLayout>("scale_layout", name, kScaleLayoutNames);
}

Rounding parse_rounding(std::string_view name) { return parse<Rounding>("rounding", name, kRoundingNames); }

Gate parse_gate(std::string_view name) {
  return parse<Gate, 5>("gate", name, {"silu", "gelu", "gelu_tanh", "gpt_oss", "deepseek"});
}

Operation parse_operation(std::string_view name) {
  return parse<Operation, 22>("operation", name,
                              {"add",
                               "subtract",
                               "multiply",
                               "divide",
                               "less",
                               "less_or_equal",
                               "equal",
                               "minimum",
                               "maximum",
                               "keep_if",
                               "abs",
                               "gelu",
                               "gelu_tanh",
                               "silu",
                               "sigmoid",
                               "tanh",
                               "erf",
                               "exp",
                               "log",
                               "sqrt",
                               "round_to_bfloat16",
                               "round_to_float16"});
}

const Backend& backend_for([[maybe_unused]] const char* call, Device device) {
  if (!device.is_cuda()) return cpu_backend();
#ifdef BLOCKSCALE_CUDA_VERSION
  return cuda_backend();
#else
  throw ValueError(std::string(call) + ": tensors must be on the CPU, because this build has no CUDA kernels (nvcc " +
                   "was not found when it was installed), got " + to_string(device));
#endif
}

BuildInfo build_info() {
  BuildInfo build{BLOCKSCALE_VERSION, BLOCKSCALE_COMPILER, "", cpu_backend().kernels()};
#ifdef BLOCKSCALE_CUDA_VERSION
  build.cuda = BLOCKSCALE_CUDA_VERSION;
  std::ranges::copy(cuda_backend().kernels(), std::back_inserter(build.kernels));
#endif
  return build;
}

}  // namespace blockscale

#include "cuda/cublaslt/plan.h"

#include "cuda/kernels.h"

namespace blockscale::cublaslt {
namespace {

using gpu::VendorOperands;

/// In bytes, of every pointer, pitch and row.
constexpr int kAlignment = 16;
/// The fp32 values in that.
constexpr int kWords = kAlignment / 4;

bool is_zero(const Factor& factor) { return factor.data == nullptr && factor.value == 0; }
bool is_mxfp8(Format format) { return format == Format::kMxfp8 || format == Format::kMxfp8E5m2; }

/// Blockwise operands have rows in fours. So has w always, as its rows are the contiguous axis of the sums.
int row_multiple_of_x(const Problem& problem) { return info(problem.format()).is_blockwise() ? kWords : 1; }

gpu::OperandNeeds needs_of(Format format, int row_multiple) {
  const auto order = format == Format::kFp8_128x128 ? gpu::ScaleOrder::kRowMajor
                     : format == Format::kFp8_1x128 ? gpu::ScaleOrder::kColumnMajor
                                                    : gpu::ScaleOrder::kSwizzled;
  return {order, kWords, row_multiple, kAlignment};
}

Gemm::Operand operand_of(const QuantizedMatrix& q, int row_multiple) {
  return {q.format, round_up(q.shape.rows, row_multiple), q.code_strides.row * info(q.format).codes_per_byte};
}

std::string objection_to_formats(Format x, Format w, int capability) {
  const bool is_blockwise = info(x).is_blockwise() && info(w).is_blockwise();
  const bool has_mode = is_blockwise  ? x == Format::kFp8_1x128 || w == Format::kFp8_1x128
                        : is_mxfp8(x) ? is_mxfp8(w) && (x == Format::kMxfp8 || w == Format::kMxfp8)
                                      : x == Format::kNvfp4 && w == Format::kNvfp4;
  const auto pair = [&] { return std::string(info(x).name) + " by " + std::string(info(w).name); };
  if (!has_mode) return "it cannot multiply " + pair();
  if (is_blockwise ? capability == 90 : capability >= 100) return {};
  return "it multiplies " + pair() +
         (is_blockwise ? " only on compute capability 9.0" : " from compute capability 10.0");
}

bool can_write_output(const Problem& problem) {
  const Output& output = problem.output;
  const Matrix& out = output.out;
  const Matrix& bias = output.bias;
  const bool has_one_alpha = !output.row_scale.varies_by_row() && !output.column_scale.varies_by_row() &&
                             (!problem.derives_row_scale || out.shape.rows == 1);
  const bool takes_bias = bias.data == nullptr ||
                          (bias.dtype == out.dtype && size_of(bias.dtype) == 2 && bias.has_aligned_rows(kAlignment));
  return !output.has_epilogue() && has_one_alpha && takes_bias && out.has_aligned_rows(kAlignment) &&
         out.strides.row <= INT32_MAX && out.shape.cols * size_of(out.dtype) % kAlignment == 0 &&
         out.shape.rows % row_multiple_of_x(problem) == 0;
}

}  // namespace

std::string Plan::objection(const Problem& problem, const Gpu& gpu, const Factor& beta) {
  if (problem.groups.exist()) return "it has no groups";
  // Block scales are not documented for strided batches, and those that broadcast have read out of bounds.
  if (problem.output.out.shape.batch != 1) return "it has no batches";
  if (problem.transforms_output()) return "it neither gates nor quantizes its output";
  if (auto reason = VendorOperands::objection(problem); !reason.empty()) return reason;
  const Format format = problem.format();
  if (auto reason = objection_to_formats(problem.quantized_x_format(), format, gpu.capability); !reason.empty())
    return reason;
  if (const int multiple = kAlignment * info(format).codes_per_byte; problem.w_shape().cols % multiple != 0)
    return "it needs a K that is a multiple of " + std::to_string(multiple);
  if (!is_zero(beta) && !can_write_output(problem)) {
    return "it applies beta only to an output that it writes itself, which needs whole rows of 16 bytes, one tensor "
           "scale for each operand, no epilogue, and for blockwise FP8 an M that is a multiple of 4";
  }

  const Library& library = Library::get();
  if (!library.absence().empty()) return "it could not be loaded: " + library.absence();
  if (library.version() < 120900) return "it needs cuBLAS 12.9 or later";
  if (format == Format::kNvfp4 && library.version() == 130400) return "cuBLAS 13.4.0 can ignore NVFP4's tensor scale";
  return {};
}

Plan::Plan(const Problem& problem, const Gpu& gpu, const Factor& beta, Writes writes)
    : problem_(problem),
      capability_(gpu.capability),
      beta_(beta),
      operands_(problem, needs_of(problem.quantized_x_format(), row_multiple_of_x(problem)),
                needs_of(problem.format(), kWords)),
      writes_output_(writes == Writes::kOutput && can_write_output(problem)),
      gemm_{problem.device.cuda_index,
            operand_of(operands_.x(), row_multiple_of_x(problem)),
            operand_of(operands_.w(), kWords),
            problem.w_shape().cols,
            DType::kFloat32,
            round_up(problem.w_shape().rows, kWords),
            false,
            false} {
  if (!writes_output_) return;
  const Output& output = problem.output;
  gemm_.out_dtype = output.out.dtype;
  if (output.out.shape.rows > 1) gemm_.out_pitch = output.out.strides.row;
  gemm_.has_bias = output.bias.data != nullptr;
  gemm_.has_device_scalars = problem.derives_row_scale || output.alpha.data != nullptr || beta.data != nullptr ||
                             output.row_scale.data != nullptr || output.column_scale.data != nullptr;
}

int64_t Plan::workspace_bytes(const Choice& choice) const {
  return operands_.workspace_bytes(prefix_bytes() + static_cast<int64_t>(choice.workspaceSize));
}

int64_t Plan::room_in(int64_t bytes) const {
  return std::max<int64_t>(bytes - (operands_.workspace_bytes(prefix_bytes() + 1) - 1), 0);
}

void Plan::run(const Choice& choice, void* workspace, Stream stream) const {
  const auto [x, w, output, spare] = operands_.convert(workspace, stream);
  const std::array<float, 2> one_and_zero{1, 0};
  Pointers pointers{x.codes, x.scales, w.codes, w.scales, nullptr, one_and_zero.data(), &one_and_zero[1], spare};
  if (!writes_output_) {
    multiply(gemm_, pointers, choice, spare + prefix_bytes(), stream);
    return gpu::finish(Matrix::scratch(spare, DType::kFloat32, output.out.shape, gemm_.out_pitch), output, {}, stream);
  }

  const Scalars scalars{output.alpha, output.row_scale, output.column_scale, beta_};
  const float alpha = gemm_.has_device_scalars ? 1 : scalars.product();
  pointers.out = output.out.data;
  pointers.bias = output.bias.data;
  pointers.alpha = gemm_.has_device_scalars ? output.alpha.data : &alpha;
  pointers.beta = gemm_.has_device_scalars ? beta_.data : &beta_.value;
  if (combines_scalars()) {
    auto* combined = reinterpret_cast<float*>(spare);
    write_scalars(scalars, combined, stream);
    pointers.alpha = combined;
    pointers.beta = combined + 1;
  }
  // On Blackwell it may read the scalars before it has waited for the kernel before it.
  if (gemm_.has_device_scalars && capability_ >= 100) gpu::fence(stream);
  multiply(gemm_, pointers, choice, spare + prefix_bytes(), stream);
}

int64_t Plan::prefix_bytes() const {
  if (!writes_output_) return round_up(gemm_.x.rows * gemm_.out_pitch * 4, VendorOperands::kAlignment);
  return combines_scalars() ? VendorOperands::kAlignment : 0;
}

bool Plan::combines_scalars() const {
  const Output& output = problem_.output;
  const bool are_usable = output.alpha.data != nullptr && beta_.data != nullptr && !problem_.derives_row_scale &&
                          output.row_scale.is_one() && output.column_scale.is_one();
  return gemm_.has_device_scalars && !are_usable;
}

}  // namespace blockscale::cublaslt

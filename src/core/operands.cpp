#include "core/operands.h"

namespace blockscale {

Dims add_weight(Problem& problem, Argument argument, const Weight& w) {
  Dims shape;
  if (const auto* q = std::get_if<QuantizedTensor>(&w)) {
    problem.w = to_matrix(argument, *q);
    problem.device = q->data.device;
    shape = logical_shape(argument, *q);
  } else {
    const auto& prepared = std::get<PreparedWeight>(w);
    problem.w = to_matrix(argument, prepared);
    problem.device = prepared.storage.device;
    shape = prepared.shape;
  }
  problem.output.column_scale = std::visit([](const auto& weight) { return weight.tensor_scale; }, problem.w);
  return shape;
}

void add_bias(Problem& problem, Argument argument, const std::optional<View>& bias, const Dims& w_shape) {
  if (!bias) return;
  const int64_t n = w_shape[-2];
  const bool batched = w_shape.rank() == 3;
  const Matrix rows = to_matrix(argument, *bias);
  require_device(argument, *bias, problem.device);
  if (bias->sizes != Dims{n} && !(batched && bias->sizes == Dims{w_shape[0], n})) {
    argument.refuse("have shape " + to_string(Dims{n}) + (batched ? " or " + to_string(Dims{w_shape[0], n}) : ""),
                    to_string(bias->sizes));
  }
  problem.output.bias = {rows.data, rows.dtype, {rows.shape.rows, 1, n}, {rows.strides.row, 0, rows.strides.col}};
}

void add_activations(Problem& problem, Argument x, const Dims& x_shape, std::optional<Format> activations,
                     Argument scale_argument, const std::optional<Scale>& scale) {
  const auto* q = std::get_if<QuantizedMatrix>(&problem.x);
  if (q != nullptr && activations && *activations != q->format) {
    Argument{x.call, "activations"}.refuse(
        "be " + std::string(info(q->format).name) + ", the format that x already has",
        std::string(info(*activations).name));
  }
  if (q != nullptr || !activations) {
    if (scale)
      scale_argument.refuse("come with `activations` and a float x",
                            q != nullptr ? "a quantized x" : "no `activations`");
    return;
  }
  storage_for(x, x_shape, *activations, ScaleLayout::kLinear);
  problem.activations = activations;
  problem.derives_row_scale = activations == Format::kNvfp4 && !scale;
  Factor& factor = problem.output.row_scale;
  if (scale) factor = to_factor(scale_argument, *scale, with_group_axis(x_shape, problem.groups), problem.device);
  require_divisor(scale_argument, factor);
  if (problem.has_blocks_across_groups() && factor.batch_stride != 0)
    scale_argument.refuse("be the same for all experts, as fp8_128x128 blocks span them", "one for each");
}

void make_batch_invariant(Problem& problem, const char* call) {
  if (problem.activations == Format::kFp8_128x128)
    Argument{call, "activations"}.refuse("be a format whose blocks do not span rows, with batch_invariant",
                                         "fp8_128x128");
  problem.is_batch_invariant = true;
  problem.output.keeps_row_scale_apart = problem.derives_row_scale || !problem.output.row_scale.is_one();
}

Matrix to_output(Argument argument, const View& out, const Dims& shape, Device device) {
  const Matrix matrix = to_matrix(argument, out);
  require_sizes(argument, out.sizes, shape);
  require_device(argument, out, device);
  require_writable(argument, out);
  return matrix;
}

void require_workspace(const char* call, int64_t missing_bytes) {
  if (missing_bytes > 0) Argument{call, "workspace"}.refuse("hold " + std::to_string(missing_bytes) + " bytes", "none");
}

void Inputs::add(const char* name, const QuantizedTensor& q) {
  add(name, q.data, ".data");
  add(name, q.scales, ".scales");
  if (q.scale_offsets) add(name, *q.scale_offsets, ".scale_offsets");
  if (q.counts) add(name, *q.counts, ".counts");
  add_tensor_scale(name, q.tensor_scale);
}

void Inputs::add(const char* name, const PreparedWeight& w) {
  add(name, w.storage);
  add_tensor_scale(name, w.tensor_scale);
}

void Inputs::add_tensor_scale(const char* name, const Scale& scale) {
  if (const auto* view = std::get_if<View>(&scale)) add(name, *view, ".tensor_scale");
}

void Inputs::require_apart_from(Argument argument, const View& written,
                                const std::function<bool(const View&)>& may_share) const {
  for (const Entry& entry : std::span(entries_.data(), count_)) {
    if (!may_share || !may_share(*entry.view)) require_apart(argument, written, *entry.view, entry.name, entry.part);
  }
}

void* Inputs::to_workspace(const char* call, const View& workspace, int64_t bytes, const View& out) const {
  const Argument argument{call, "workspace"};
  void* start = to_buffer(argument, workspace, bytes, out.device);
  require_apart_from(argument, workspace);
  require_apart(argument, workspace, out, "out");
  return start;
}

}  // namespace blockscale

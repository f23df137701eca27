// `linear` and `grouped_linear`: each validates its arguments into a `Problem` and hands it to a back end.
#include "core/linear.h"

#include "core/backend.h"
#include "core/validate_ending.h"

namespace blockscale {
namespace {

/// A batch that shares one weight is one tall matrix, if a single stride walks all the rows of each operand.
void merge_batch_into_rows(Problem& problem) {
  Output& output = problem.output;
  const Shape shape = output.out.shape;
  if (shape.batch == 1 || shape.batch * shape.rows > kMaxExtent) return;

  Problem merged = problem;
  bool possible = problem.activations != Format::kFp8_128x128;
  const auto merge = [&](int64_t& batch_stride, int64_t& row_stride) {
    if (shape.rows == 1) row_stride = batch_stride;
    possible = possible && batch_stride == row_stride * shape.rows;
    batch_stride = 0;
  };
  merge(merged.output.out.strides.batch, merged.output.out.strides.row);
  merge(merged.output.row_scale.batch_stride, merged.output.row_scale.row_stride);
  if (auto* q = std::get_if<QuantizedMatrix>(&merged.x)) {
    possible = possible && q->slice_granule() == 1;
    merge(q->code_strides.batch, q->code_strides.row);
    merge(q->scale_strides.batch, q->scale_strides.row);
  } else {
    auto& x = std::get<Matrix>(merged.x);
    merge(x.strides.batch, x.strides.row);
  }
  if (problem.ending) {
    Ending& ending = *(merged.ending = std::make_shared<Ending>(*problem.ending));
    merged.output.ending = &ending;
    QuantizedMatrix& q = ending.quantized;
    for (Strides* strides : {&ending.out.strides, &q.code_strides, &q.scale_strides})
      merge(strides->batch, strides->row);
    for (Matrix& aux : ending.aux) merge(aux.strides.batch, aux.strides.row);
    merge(q.tensor_scale.batch_stride, q.tensor_scale.row_stride);
    q.shape = ending.out.shape = {1, shape.batch * shape.rows, ending.out.shape.cols};
  }
  if (!possible) return;
  std::visit([&](auto& x) { x.shape = {1, shape.batch * shape.rows, x.shape.cols}; }, merged.x);
  merged.output.out.shape = {1, shape.batch * shape.rows, shape.cols};
  problem = std::move(merged);
}

void add_groups(Problem& problem, const char* call, const Dims& x_shape, const Dims& w_shape,
                const LinearOptions& options, const View* lengths) {
  const Argument argument{call, options.counts ? "counts" : "offsets"};
  if (options.counts && options.offsets) argument.refuse("not come with offsets", "both");
  if (w_shape.rank() != 3) Argument{call, "w"}.refuse("be [E, N, K]", "shape " + to_string(w_shape));
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the caller found one of the two
  const View& bounds = options.counts ? *options.counts : options.offsets.value();
  const Groups& groups = problem.groups =
      to_groups(argument, options.counts ? Arrangement::kCounts : Arrangement::kOffsets, bounds, x_shape,
                problem.device, 1, lengths);
  require_sizes(argument, bounds.sizes, {w_shape[0] + (options.counts || lengths != nullptr ? 0 : 1)});
  if (options.expected_rows < 0)
    Argument{call, "expected_rows"}.refuse("not be negative", std::to_string(options.expected_rows));
  // A mask is sized for the busiest expert.
  const int64_t most = int64_t{groups.limit} * (options.counts ? groups.count : 1);
  problem.expected_rows = options.expected_rows > 0
                              ? std::min(std::min<int64_t>(options.expected_rows, groups.limit) * groups.count, most)
                              : ceil_div(most, options.counts ? 2 : 1);
}

}  // namespace

Inputs inputs_of(const Activations& x, const Weight& w, const LinearOptions& options) {
  Inputs inputs;
  inputs.add("x", x);
  inputs.add("w", w);
  inputs.add("bias", options.bias);
  inputs.add("alpha", options.alpha);
  inputs.add("activation_scale", options.activation_scale);
  inputs.add("offsets", options.offsets);
  inputs.add("counts", options.counts);
  for (const View& aux : options.aux) inputs.add("aux", aux);
  if (options.out_scales) inputs.add("out_scale", options.out_scales->tensor_scale);
  return inputs;
}

Problem validate_linear(const Activations& x, const Weight& w, const View& out, const LinearOptions& options) {
  const bool is_grouped = options.offsets || options.counts;
  const char* call = is_grouped ? "grouped_linear" : "linear";
  const Argument x_argument{call, "x"};
  Problem problem;
  Output& output = problem.output;

  const Dims w_shape = add_weight(problem, {call, "w"}, w);
  if (w_shape.rank() != 2 && w_shape.rank() != 3)
    Argument{call, "w"}.refuse("be [N, K] or [L, N, K]", to_string(w_shape));

  Dims x_shape;
  const View* lengths = nullptr;
  if (const auto* q = std::get_if<QuantizedTensor>(&x)) {
    output.row_scale =
        problem.x.emplace<QuantizedMatrix>(to_matrix(x_argument, *q, options.offsets.has_value())).tensor_scale;
    require_device(x_argument, q->data, problem.device);
    x_shape = logical_shape(x_argument, *q);
    if (q->counts) lengths = &*q->counts;
    agreed_offsets({call, "offsets"}, options.offsets, *q);
    if (q->scale_layout == ScaleLayout::kSwizzledSpacedK) x_argument.refuse("have groups of rows", "groups along K");
  } else {
    const View& view = std::get<View>(x);
    problem.x = to_matrix(x_argument, view);
    require_device(x_argument, view, problem.device);
    x_shape = view.sizes;
  }
  if (x_shape[-1] != w_shape[-1]) {
    x_argument.refuse("have a last axis of " + std::to_string(w_shape[-1]) + ", the K of w " + to_string(w_shape),
                      "shape " + to_string(x_shape));
  }

  if (is_grouped) add_groups(problem, call, x_shape, w_shape, options, lengths);
  add_activations(problem, x_argument, x_shape, options.activations, {call, "activation_scale"},
                  options.activation_scale);
  problem.approximate = options.approximate;
  if (options.batch_invariant) make_batch_invariant(problem, call);

  Dims out_shape = x_shape;
  out_shape[-1] = w_shape[-2];
  if (w_shape.rank() == 3 && !is_grouped) {
    if (x_shape.rank() != 2 && !(x_shape.rank() == 3 && (x_shape[0] == w_shape[0] || x_shape[0] == 1))) {
      x_argument.refuse("be [M, K] or [" + std::to_string(w_shape[0]) + ", M, K] for the batch w " + to_string(w_shape),
                        "shape " + to_string(x_shape));
    }
    out_shape = {w_shape[0], x_shape[-2], w_shape[-2]};
  }
  add_output(problem, call, out, out_shape, options);

  add_bias(problem, {call, "bias"}, options.bias, w_shape);
  const auto* alpha = std::get_if<View>(&options.alpha);
  if (!is_grouped && alpha != nullptr && alpha->sizes.product() != 1) {
    Argument{call, "alpha"}.refuse("be one value", "shape " + to_string(alpha->sizes));
  }
  output.alpha = to_factor({call, "alpha"}, options.alpha, {output.out.shape.batch, 1, 1}, problem.device);
  require_outputs_apart(call, inputs_of(x, w, options), out, options);

  if (w_shape.rank() == 2) merge_batch_into_rows(problem);
  return problem;
}

int64_t try_linear(const Activations& x, const Weight& w, const View& out, const LinearOptions& options,
                   Stream stream) {
  const Problem problem = validate_linear(x, w, out, options);
  const Backend& backend = backend_for(problem.call(), problem.device);
  if (problem.output.out.shape.empty()) return 0;
  void* workspace = nullptr;
  if (options.workspace) {
    const int64_t bytes = backend.workspace_bytes(problem, options.algorithm);
    workspace = inputs_of(x, w, options).to_workspace(problem.call(), *options.workspace, bytes, out);
    if (options.out_scales)
      require_apart({problem.call(), "workspace"}, *options.workspace, options.out_scales->scales, "out.scales");
  }
  return backend.linear(problem, options.algorithm, workspace, stream);
}

void linear(const Activations& x, const Weight& w, const View& out, const LinearOptions& options, Stream stream) {
  if (options.offsets || options.counts)
    Argument{"linear", "options"}.refuse("leave groups to grouped_linear", "offsets or counts");
  require_workspace("linear", try_linear(x, w, out, options, stream));
}

void grouped_linear(const Activations& x, const Weight& w, const View& out, const LinearOptions& options,
                    Stream stream) {
  if (!options.offsets && !options.counts)
    Argument{"grouped_linear", "options"}.refuse("have offsets or counts", "neither");
  require_workspace("grouped_linear", try_linear(x, w, out, options, stream));
}

int64_t workspace_bytes(const Activations& x, const Weight& w, const View& out, const LinearOptions& options) {
  const Problem problem = validate_linear(x, w, out, options);
  if (problem.output.out.shape.empty()) return 0;
  return backend_for(problem.call(), problem.device).workspace_bytes(problem, options.algorithm);
}

std::vector<std::string> algorithms(const Activations& x, const Weight& w, const View& out,
                                    const LinearOptions& options) {
  const Problem problem = validate_linear(x, w, out, options);
  if (problem.output.out.shape.empty()) return {};
  std::vector<std::string> names;
  for (const Candidate& candidate : backend_for(problem.call(), problem.device).survey(problem, {}).candidates)
    names.push_back(candidate.name);
  return names;
}

}  // namespace blockscale

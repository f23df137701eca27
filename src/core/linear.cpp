// The public calls that multiply: each validates its arguments into a `Problem` and hands it to a back end.
#include "core/backend.h"
#include "core/validate.h"

namespace blockscale {
namespace {

constexpr const char* kCall = "linear";
constexpr Argument kX{kCall, "x"};
constexpr Argument kW{kCall, "w"};
constexpr Argument kOut{kCall, "out"};
constexpr Argument kWorkspace{kCall, "workspace"};

/// Calls `function(view, name)` for each buffer that the call reads.
template <class Function>
void for_each_input(const Activations& x, const Weight& w, const LinearOptions& options, Function function) {
  const auto visit_scale = [&](const Scale& scale, const char* name) {
    if (const auto* view = std::get_if<View>(&scale)) function(*view, name);
  };
  if (const auto* q = std::get_if<QuantizedTensor>(&x)) {
    function(q->data, "x.data");
    function(q->scales, "x.scales");
    visit_scale(q->tensor_scale, "x.tensor_scale");
  } else {
    function(std::get<View>(x), "x");
  }
  if (const auto* q = std::get_if<QuantizedTensor>(&w)) {
    function(q->data, "w.data");
    function(q->scales, "w.scales");
  } else {
    function(std::get<PreparedWeight>(w).storage, "w");
  }
  std::visit([&](const auto& weight) { visit_scale(weight.tensor_scale, "w.tensor_scale"); }, w);
  if (options.bias) function(*options.bias, "bias");
  visit_scale(options.alpha, "alpha");
  if (options.activation_scale) visit_scale(*options.activation_scale, "activation_scale");
}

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
  if (!possible) return;
  std::visit([&](auto& x) { x.shape = {1, shape.batch * shape.rows, x.shape.cols}; }, merged.x);
  merged.output.out.shape = {1, shape.batch * shape.rows, shape.cols};
  problem = merged;
}

Matrix to_bias(const View& bias, const Dims& w_shape, Device device) {
  const Argument argument{kCall, "bias"};
  const int64_t n = w_shape[-2];
  const bool batched = w_shape.rank() == 3;
  const Matrix rows = to_matrix(argument, bias);
  require_device(argument, bias, device);
  if (bias.sizes != Dims{n} && !(batched && bias.sizes == Dims{w_shape[0], n})) {
    argument.refuse("have shape " + to_string(Dims{n}) + (batched ? " or " + to_string(Dims{w_shape[0], n}) : ""),
                    to_string(bias.sizes));
  }
  return {rows.data, rows.dtype, {rows.shape.rows, 1, n}, {rows.strides.row, 0, rows.strides.col}};
}

/// Adds how x is quantized on its way in.
void add_activations(Problem& problem, const Dims& x_shape, const LinearOptions& options) {
  const Argument scale{kCall, "activation_scale"};
  const auto* q = std::get_if<QuantizedMatrix>(&problem.x);
  if (q != nullptr && options.activations && *options.activations != q->format) {
    Argument{kCall, "activations"}.refuse("be " + std::string(info(q->format).name) + ", the format that x already has",
                                          std::string(info(*options.activations).name));
  }
  if (q != nullptr || !options.activations) {
    if (options.activation_scale)
      scale.refuse("come with `activations` and a float x", q != nullptr ? "a quantized x" : "no `activations`");
    return;
  }
  storage_for(kX, x_shape, *options.activations, ScaleLayout::kLinear);
  problem.activations = options.activations;
  problem.derives_row_scale = options.activations == Format::kNvfp4 && !options.activation_scale;
  if (options.activation_scale)
    problem.output.row_scale = to_factor(scale, *options.activation_scale, x_shape, problem.device);
  require_divisor(scale, problem.output.row_scale);
}

Problem validate(const Activations& x, const Weight& w, const View& out, const LinearOptions& options) {
  Problem problem;
  Output& output = problem.output;

  Dims w_shape;
  if (const auto* q = std::get_if<QuantizedTensor>(&w)) {
    problem.w = to_matrix(kW, *q);
    problem.device = q->data.device;
    w_shape = logical_shape(kW, *q);
  } else {
    const auto& prepared = std::get<PreparedWeight>(w);
    problem.w = to_matrix(kW, prepared);
    problem.device = prepared.storage.device;
    w_shape = prepared.shape;
  }
  if (w_shape.rank() != 2 && w_shape.rank() != 3) kW.refuse("be [N, K] or [L, N, K]", to_string(w_shape));
  output.column_scale = std::visit([](const auto& weight) { return weight.tensor_scale; }, problem.w);

  Dims x_shape;
  if (const auto* q = std::get_if<QuantizedTensor>(&x)) {
    output.row_scale = problem.x.emplace<QuantizedMatrix>(to_matrix(kX, *q)).tensor_scale;
    require_device(kX, q->data, problem.device);
    x_shape = logical_shape(kX, *q);
  } else {
    const View& view = std::get<View>(x);
    problem.x = to_matrix(kX, view);
    require_device(kX, view, problem.device);
    x_shape = view.sizes;
  }
  if (x_shape[-1] != w_shape[-1]) {
    kX.refuse("have a last axis of " + std::to_string(w_shape[-1]) + ", the K of w " + to_string(w_shape),
              "shape " + to_string(x_shape));
  }

  add_activations(problem, x_shape, options);
  problem.approximate = options.approximate;

  Dims out_shape = x_shape;
  out_shape[-1] = w_shape[-2];
  if (w_shape.rank() == 3) {
    if (x_shape.rank() != 2 && !(x_shape.rank() == 3 && (x_shape[0] == w_shape[0] || x_shape[0] == 1))) {
      kX.refuse("be [M, K] or [" + std::to_string(w_shape[0]) + ", M, K] for the batch w " + to_string(w_shape),
                "shape " + to_string(x_shape));
    }
    out_shape = {w_shape[0], x_shape[-2], w_shape[-2]};
  }
  output.out = to_matrix(kOut, out);
  require_sizes(kOut, out.sizes, out_shape);
  require_device(kOut, out, problem.device);
  require_writable(kOut, out);

  if (options.bias) output.bias = to_bias(*options.bias, w_shape, problem.device);
  if (const auto* alpha = std::get_if<View>(&options.alpha); alpha != nullptr && alpha->sizes.product() != 1) {
    Argument{kCall, "alpha"}.refuse("be one value", "shape " + to_string(alpha->sizes));
  }
  output.alpha = to_factor({kCall, "alpha"}, options.alpha, {1}, problem.device);
  for_each_input(x, w, options, [&](const View& input, const char* name) { require_apart(kOut, out, input, name); });

  if (w_shape.rank() == 2) merge_batch_into_rows(problem);
  return problem;
}

}  // namespace

int64_t try_linear(const Activations& x, const Weight& w, const View& out, const LinearOptions& options,
                   Stream stream) {
  const Problem problem = validate(x, w, out, options);
  const Backend& backend = backend_for(kCall, problem.device);
  if (problem.output.out.shape.empty()) return 0;
  void* workspace = nullptr;
  if (options.workspace) {
    const int64_t bytes = backend.workspace_bytes(problem, options.algorithm);
    workspace = to_buffer(kWorkspace, *options.workspace, bytes, problem.device);
    const auto require_untouched = [&](const View& view, const char* name) {
      require_apart(kWorkspace, *options.workspace, view, name);
    };
    for_each_input(x, w, options, require_untouched);
    require_untouched(out, "out");
  }
  return backend.linear(problem, options.algorithm, workspace, stream);
}

void linear(const Activations& x, const Weight& w, const View& out, const LinearOptions& options, Stream stream) {
  const int64_t missing = try_linear(x, w, out, options, stream);
  if (missing > 0) kWorkspace.refuse("hold " + std::to_string(missing) + " bytes", "none");
}

int64_t workspace_bytes(const Activations& x, const Weight& w, const View& out, const LinearOptions& options) {
  const Problem problem = validate(x, w, out, options);
  if (problem.output.out.shape.empty()) return 0;
  return backend_for(kCall, problem.device).workspace_bytes(problem, options.algorithm);
}

std::vector<std::string> algorithms(const Activations& x, const Weight& w, const View& out,
                                    const LinearOptions& options) {
  const Problem problem = validate(x, w, out, options);
  if (problem.output.out.shape.empty()) return {};
  return backend_for(kCall, problem.device).algorithms(problem);
}

}  // namespace blockscale

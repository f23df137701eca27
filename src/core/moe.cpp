// `moe`: sorts the pairs of a token and an expert, runs two grouped multiplications, and adds up each token's rows.
// The first gathers its x, or repeats a single token, and gates its result if the back end can. Otherwise the second
// gates its x.
#include <utility>

#include "core/backend.h"
#include "core/operands.h"

namespace blockscale {
namespace {

constexpr const char* kCall = "moe";

struct Names {
  const char* input;
  const char* w;
  const char* bias;
  const char* activation_scale;
};

class Layer {
 public:
  Layer(const View& x, const MoeLayer& layer, const TopK& top_k, const View& out)
      : x_(to_matrix({kCall, "x"}, x)), gating_(to_gating(kCall, layer.gate, layer.gate_limit)), device_(x.device) {
    if (x.sizes.rank() != 2) Argument{kCall, "x"}.refuse("be [T, H]", "shape " + to_string(x.sizes));
    const Dims shape = add_weight(first_, {kCall, "gate_up"}, layer.gate_up.w);
    if (shape.rank() != 3 || shape[0] == 0 || shape[1] % 2 != 0 || shape[2] != x.sizes[1]) {
      Argument{kCall, "gate_up"}.refuse("be [E, 2I, " + std::to_string(x.sizes[1]) + "] with at least one expert",
                                        "shape " + to_string(shape));
    }
    const Dims down_shape = add_weight(second_, {kCall, "down"}, layer.down.w);
    require_sizes({kCall, "down"}, down_shape, {shape[0], shape[2], shape[1] / 2});
    if (layer.activations == Format::kFp8_128x128)
      Argument{kCall, "activations"}.refuse("be a format whose blocks do not span tokens", "fp8_128x128");
    add_routing(top_k, static_cast<int>(shape[0]));
    complete(first_, {"x", "gate_up", "gate_up_bias", "gate_up_activation_scale"}, layer, layer.gate_up, shape);
    complete(second_, {"down", "down", "down_bias", "down_activation_scale"}, layer, layer.down, down_shape);
    out_ = to_output({kCall, "out"}, out, x.sizes, device_);
    inputs_.add("x", x);
    inputs_.require_apart_from({kCall, "out"}, out);

    slice_tokens_ = slice_tokens();
    place(0, {0, slice_tokens_});
    if (!first_.output.out.shape.empty() && backend_for(kCall, device_).can_gate(first_)) {
      first_.gating = gating_;
      first_.output.out.strides.row /= 2;
    }
    second_.has_settled_bounds = true;
  }

  const Inputs& inputs() const { return inputs_; }

  int64_t workspace_bytes() {
    if (out_.shape.empty()) return 0;
    const Backend& backend = backend_for(kCall, device_);
    const int64_t own = place(0, {0, slice_tokens_});
    const auto of = [&](const Problem& problem) {
      return problem.output.out.shape.empty() ? 0 : backend.workspace_bytes(problem, {});
    };
    return own + std::max(of(first_), of(second_));
  }

  void run(void* workspace, Stream stream) {
    if (out_.shape.empty()) return;
    const Backend& backend = backend_for(kCall, device_);
    for (int64_t first = 0; first < x_.shape.rows; first += slice_tokens_) {
      const Range tokens{first, std::min(slice_tokens_, x_.shape.rows - first)};
      void* rest = static_cast<char*>(workspace) + place(reinterpret_cast<uintptr_t>(workspace), tokens);
      if (routing_.pairs() > 0) backend.sort_pairs(routing_, {device_, stream});
      for (const Problem* problem : {&first_, &second_}) {
        if (!problem->output.out.shape.empty()) backend.linear(*problem, {}, rest, stream);
      }
      backend.combine(routing_, second_.output.out, out_.slice({0, 1}, tokens, {0, out_.shape.cols}),
                      {device_, stream});
    }
  }

 private:
  void add_routing(const TopK& top_k, int experts) {
    const Argument ids{kCall, "expert_ids"};
    const Argument weights{kCall, "expert_weights"};
    const Indices indices = to_indices(ids, top_k.ids, 2, device_);
    require_sizes(ids, top_k.ids.sizes, {x_.shape.rows, top_k.ids.sizes[1]});
    if (top_k.ids.sizes.product() > kMaxExtent)
      ids.refuse("have at most 2^30 elements", "shape " + to_string(top_k.ids.sizes));
    all_pairs_ = {indices, top_k.ids.strides[0] * (indices.is_wide ? 2 : 1), to_matrix(weights, top_k.weights),
                  experts};
    require_sizes(weights, top_k.weights.sizes, top_k.ids.sizes);
    require_device(weights, top_k.weights, device_);
    inputs_.add(ids.name, top_k.ids);
    inputs_.add(weights.name, top_k.weights);
  }

  /// Adds all but the addresses in the workspace.
  void complete(Problem& problem, Names names, const MoeLayer& layer, const Projection& projection, const Dims& shape) {
    const int rows = all_pairs_.pairs();
    if (problem.device != device_)
      Argument{kCall, names.w}.refuse("be on " + to_string(device_), to_string(problem.device));
    problem.x = Matrix{nullptr, x_.dtype, {1, rows, shape[2]}, {}};
    problem.groups = {.arrangement = Arrangement::kOffsets, .count = all_pairs_.experts, .limit = rows};
    problem.approximate = layer.approximate;
    problem.output.out = Matrix::scratch(nullptr, x_.dtype, {1, rows, shape[1]}, round_up(shape[1], kSegment));
    problem.output.out.shape.batch = all_pairs_.experts;
    add_bias(problem, {kCall, names.bias}, projection.bias, shape);
    const Argument scale{kCall, names.activation_scale};
    add_activations(problem, {kCall, names.input}, {rows, shape[2]}, layer.activations, scale,
                    projection.activation_scale);
    if (layer.batch_invariant) make_batch_invariant(problem, kCall);
    if (problem.output.row_scale.varies_by_row())
      scale.refuse("be one value, or one for each expert", "one for each row");
    inputs_.add(names.w, projection.w);
    inputs_.add(names.bias, projection.bias);
    inputs_.add(names.activation_scale, projection.activation_scale);
  }

  /// The CPU keeps its two results to about half the size of the weights. Reading those once more for each slice then
  /// costs little beside the arithmetic.
  int64_t slice_tokens() const {
    constexpr int64_t kLeastBytes = int64_t{2} << 20;
    const int64_t tokens = x_.shape.rows;
    if (device_.is_cuda()) return tokens;
    const Shape w = first_.w_shape();
    const int64_t token_bytes = all_pairs_.top_k() * (w.rows + w.cols + 1) * size_of(x_.dtype);
    const int64_t budget = std::max(w.batch * w.rows * w.cols / 3, kLeastBytes);
    return std::min(std::max<int64_t>(budget / std::max<int64_t>(token_bytes, 1), 1), tokens);
  }

  /// Sets the calls up for some tokens, with the tables and the two results laid out from `start`, and returns the size
  /// of those. Planning sees only alignments.
  int64_t place(uintptr_t start, Range tokens) {
    int64_t used = 0;
    const auto take = [&](int64_t bytes) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): there is no workspace yet when it is sized
      return reinterpret_cast<void*>(start + std::exchange(used, used + round_up(bytes, 256)));
    };
    routing_ = all_pairs_;
    routing_.ids.data += tokens.first * routing_.token_stride;
    routing_.weights = all_pairs_.weights.slice({0, 1}, tokens, {0, all_pairs_.top_k()});
    const int rows = routing_.pairs();
    routing_.offsets = static_cast<int32_t*>(take(4 * (int64_t{routing_.experts} + 1)));
    routing_.sources = static_cast<int32_t*>(take(int64_t{4} * rows));
    routing_.positions = static_cast<int32_t*>(take(int64_t{4} * rows));
    for (Problem* problem : {&first_, &second_}) {
      Matrix& result = problem->output.out;
      result.data = take(rows * result.strides.row * size_of(result.dtype));
      problem->groups.bounds = {routing_.offsets, 1};
      problem->expected_rows = result.shape.rows = problem->groups.limit = rows;
      std::get<Matrix>(problem->x).shape.rows = rows;
    }
    if (x_.shape.rows == 1) {
      first_.x = Matrix{x_.data, x_.dtype, {1, rows, x_.shape.cols}, {0, 0, x_.strides.col}};
    } else {
      first_.fused = Floats{
          .x = x_.slice({0, 1}, tokens, {0, x_.shape.cols}), .gather = {routing_.sources, 1}, .gathered_rows = rows};
    }
    const int64_t half = second_.x_shape().cols;
    const auto columns = [&](int64_t first) { return first_.output.out.slice({0, 1}, {0, rows}, {first, half}); };
    second_.x = columns(0);
    second_.fused = first_.gating ? std::nullopt : std::optional(Floats{columns(0), columns(half), gating_, true});
    return used;
  }

  Matrix x_;
  Gating gating_;
  Device device_;
  Routing all_pairs_{};
  int64_t slice_tokens_ = 0;
  Routing routing_{};  ///< of a slice
  Problem first_;
  Problem second_;
  Matrix out_;
  Inputs inputs_;
};

}  // namespace

int64_t moe_workspace_bytes(const View& x, const MoeLayer& layer, const TopK& top_k, const View& out) {
  return Layer(x, layer, top_k, out).workspace_bytes();
}

void moe(const View& x, const MoeLayer& layer, const TopK& top_k, const View& out, const View& workspace,
         Stream stream) {
  Layer call(x, layer, top_k, out);
  call.run(call.inputs().to_workspace(kCall, workspace, call.workspace_bytes(), out), stream);
}

}  // namespace blockscale

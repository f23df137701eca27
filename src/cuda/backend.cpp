// The CUDA back end. `linear` converts whichever operands its kernel cannot read, a panel at a time, and launches it.
#include "core/backend.h"

#include "core/planner.h"
#include "core/validate.h"
#include "cuda/conversions.h"
#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace blockscale {
namespace {

/// The most workspace that either converted operand takes, unless its least panel is larger.
constexpr int64_t kPanelBytes = int64_t{128} << 20;
constexpr int64_t kPanelRows = 256;

/// How one call runs.
class Route {
 public:
  Route(const Problem& problem, std::string_view algorithm) : problem_(problem), gpu_(gpu::describe(problem.device)) {
    const Shape out = problem.output.out.shape;
    work_ = {.format = problem.format(), .batch = out.batch, .m = out.rows, .n = out.cols, .k = problem.w_shape().cols};
    if (work_.k == 0) return;

    if (const auto* x = std::get_if<Matrix>(&problem.x)) {
      work_.terms = x->dtype == DType::kFloat32 ? 3 : 1;
      work_.x_dtype = x->dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
      const bool repeats = (x->shape.rows > 1 && x->strides.row == 0) || (x->shape.batch > 1 && x->strides.batch == 0);
      stages_x_ = work_.terms > 1 || !x->has_aligned_rows(16) || work_.k % 8 != 0 || repeats;
    } else {
      work_.terms = info(std::get<QuantizedMatrix>(problem.x).format).is_blockwise() ? 3 : 1;
      stages_x_ = true;
    }
    if (staged_cols() > INT32_MAX) {
      Argument{"linear", "x"}.refuse("have at most 2^31 / 3 columns on the GPU if it is fp32 or blockwise FP8",
                                     std::to_string(work_.k));
    }
    const auto* w = std::get_if<QuantizedMatrix>(&problem.w);
    const Output& output = problem.output;
    work_.out_dtype = output.out.dtype;
    work_.has_plain_output = size_of(output.out.dtype) == 2 && output.out.has_aligned_rows(16) && work_.n % 8 == 0 &&
                             output.out.strides.row <= kMaxExtent && output.row_scale.data == nullptr &&
                             output.row_scale.value == 1;
    work_.is_prepared = w == nullptr;
    work_.can_stream = work_.terms == 1 && (w == nullptr || gpu::can_stream(*w));
    algorithm_ = algorithm.empty() ? plan(work_, gpu_) : find(algorithm);
    packs_w_ = w != nullptr && algorithm_.kernel != Kernel::kStream;
    if (stages_x_ || packs_w_) choose_panels();
  }

  std::vector<std::string> algorithms() const {
    if (work_.k == 0) return {};
    std::vector<std::string> names;
    for (const Algorithm& algorithm : candidates(work_, gpu_)) names.push_back(algorithm.name());
    return names;
  }

  int64_t workspace_bytes() const { return staged_bytes_ + packed_bytes_; }

  void run(void* workspace, Stream stream) const {
    const gpu::DeviceScope scope(problem_.device);
    if (work_.k == 0) return gpu::write_empty_sums(problem_.output, stream);
    if (!stages_x_ && !packs_w_) {
      return multiply({std::get<Matrix>(problem_.x), problem_.w, problem_.output, work_, algorithm_, &gpu_}, stream);
    }
    for_each_panel(work_.batch, panel_.batch, [&](Range batches) {
      for_each_panel(work_.n, panel_.cols, [&](Range cols) {
        const auto w = weight_panel(batches, cols, static_cast<char*>(workspace) + staged_bytes_, stream);
        for_each_panel(work_.m, panel_.rows, [&](Range rows) {
          Workload part = work_;
          part.batch = batches.count;
          part.m = rows.count;
          part.n = cols.count;
          const Matrix x = activation_panel(batches, rows, workspace, stream);
          multiply({x, w, problem_.output.slice(batches, rows, cols), part, algorithm_, &gpu_}, stream);
        });
      });
    });
  }

 private:
  Algorithm find(std::string_view name) const {
    for (const Algorithm& algorithm : candidates(work_, gpu_)) {
      if (algorithm.name() == name) return algorithm;
    }
    Argument{"linear", "algorithm"}.refuse("be one that `algorithms` lists for this call",
                                           "'" + std::string(name) + "'");
  }

  int64_t staged_cols() const { return round_up(work_.k, kAtomCols) * work_.terms; }

  /// A panel is whole matrices, or some rows of one.
  void choose_panels() {
    panel_ = {work_.batch, work_.m, work_.n};
    const auto fit = [&](int64_t& rows, int64_t matrices, int64_t granule, auto bytes_of) {
      const int64_t matrix_bytes = bytes_of(rows);
      if (matrices > 1) panel_.batch = std::clamp<int64_t>(kPanelBytes / matrix_bytes, 1, panel_.batch);
      if (matrix_bytes <= kPanelBytes) return;
      const int64_t most = std::max<int64_t>(kPanelBytes / bytes_of(granule), 1) * granule;
      rows = std::min(rows, round_up(ceil_div(rows, ceil_div(rows, most)), granule));
    };
    const auto granule_of = [](const auto& operand) {
      const auto* q = std::get_if<QuantizedMatrix>(&operand);
      return std::max(kPanelRows, q != nullptr ? q->slice_granule() : 1);
    };
    const auto x_bytes = [&](int64_t rows) { return rows * staged_cols() * 2; };
    const auto w_bytes = [&](int64_t rows) { return PreparedLayout::of(work_.format, rows, work_.k).bytes(1); };
    const int64_t x_matrices = problem_.x_shape().batch;
    const int64_t w_matrices = problem_.w_shape().batch;
    if (stages_x_) fit(panel_.rows, x_matrices, granule_of(problem_.x), x_bytes);
    if (packs_w_) fit(panel_.cols, w_matrices, granule_of(problem_.w), w_bytes);
    if (stages_x_) staged_bytes_ = std::min(x_matrices, panel_.batch) * x_bytes(panel_.rows);
    if (packs_w_) packed_bytes_ = std::min(w_matrices, panel_.batch) * w_bytes(panel_.cols);
  }

  template <class Function>
  static void for_each_panel(int64_t size, int64_t step, Function function) {
    for (int64_t first = 0; first < size; first += step) function(Range{first, std::min(step, size - first)});
  }

  static Range matrices_of(Shape operand, Range batches) { return operand.batch == 1 ? Range{0, 1} : batches; }

  decltype(Problem::w) weight_panel(Range batches, Range rows, void* workspace, Stream stream) const {
    batches = matrices_of(problem_.w_shape(), batches);
    if (work_.is_prepared) return std::get<PreparedMatrix>(problem_.w).slice(batches, rows);
    const QuantizedMatrix q = std::get<QuantizedMatrix>(problem_.w).slice(batches, rows);
    if (!packs_w_) return q;
    const auto packed = PreparedMatrix::at(workspace, q.format, q.shape, q.tensor_scale);
    gpu::pack(q, packed, stream);
    return packed;
  }

  Matrix activation_panel(Range batches, Range rows, void* workspace, Stream stream) const {
    batches = matrices_of(problem_.x_shape(), batches);
    decltype(Problem::x) source;
    if (const auto* q = std::get_if<QuantizedMatrix>(&problem_.x)) {
      source = q->slice(batches, rows);
    } else {
      source = std::get<Matrix>(problem_.x).slice(batches, rows, {0, work_.k});
    }
    if (!stages_x_) return std::get<Matrix>(source);
    const int64_t cols = staged_cols();
    const Matrix staged{workspace, work_.x_dtype, {batches.count, rows.count, cols}, {rows.count * cols, cols, 1}};
    std::visit([&](const auto& x) { gpu::stage(x, staged, work_.terms, stream); }, source);
    return staged;
  }

  static void multiply(const gpu::Multiplication& job, Stream stream) {
    with_encoding(job.work.format, [&]<class E>(E) {
      job.x.dtype == DType::kFloat16 ? gpu::multiply<E, Float16>(job, stream) : gpu::multiply<E, BFloat16>(job, stream);
    });
  }

  const Problem& problem_;
  const Gpu& gpu_;
  Workload work_;
  Algorithm algorithm_;
  bool stages_x_ = false;
  bool packs_w_ = false;
  Shape panel_;  ///< of the output
  int64_t staged_bytes_ = 0;
  int64_t packed_bytes_ = 0;
};

/// Refuses a GPU that has no kernels, and selects one that has.
gpu::DeviceScope select(Queue queue) {
  gpu::describe(queue.device);
  return gpu::DeviceScope(queue.device);
}

class CudaBackend final : public Backend {
 public:
  void derive_tensor_scale(const Floats& input, const Factor& scale, int64_t count, Queue queue) const override {
    const auto scope = select(queue);
    gpu::derive_tensor_scale(input, scale, count, queue.stream);
  }

  void quantize(const Floats& input, const QuantizedMatrix& q, Rounding rounding, Queue queue) const override {
    const auto scope = select(queue);
    gpu::quantize(input, q, rounding, queue.stream);
  }

  void dequantize(const QuantizedMatrix& q, const Matrix& out, Queue queue) const override {
    const auto scope = select(queue);
    gpu::dequantize(q, out, queue.stream);
  }

  void copy_scales(const QuantizedMatrix& from, const QuantizedMatrix& to, Queue queue) const override {
    const auto scope = select(queue);
    gpu::copy_scales(from, to, queue.stream);
  }

  void prepare(const QuantizedMatrix& q, const PreparedMatrix& w, Queue queue) const override {
    const auto scope = select(queue);
    gpu::pack(q, w, queue.stream);
    gpu::fence(queue.stream);
  }

  void unpack(const PreparedMatrix& w, const QuantizedMatrix& q, Queue queue) const override {
    const auto scope = select(queue);
    gpu::unpack(w, q, queue.stream);
  }

  std::vector<std::string> algorithms(const Problem& problem) const override { return Route(problem, {}).algorithms(); }

  int64_t workspace_bytes(const Problem& problem, std::string_view algorithm) const override {
    return Route(problem, algorithm).workspace_bytes();
  }

  int64_t linear(const Problem& problem, std::string_view algorithm, void* workspace, Stream stream) const override {
    const Route route(problem, algorithm);
    if (workspace == nullptr && route.workspace_bytes() > 0) return route.workspace_bytes();
    route.run(workspace, stream);
    return 0;
  }

  std::vector<std::string> kernels() const override {
    const auto family = [](std::string name, const auto& tiles) {
      for (const int tokens : tiles) name += " " + std::to_string(tokens);
      return name;
    };
    return {family("sm_90a: stream (mma.sync), rows of x in a tile:", kStreamTokens),
            family("sm_90a: wgmma, rows of x in a tile:", kWgmmaTokens)};
  }
};

}  // namespace

const Backend& cuda_backend() {
  static const CudaBackend backend;
  return backend;
}

}  // namespace blockscale

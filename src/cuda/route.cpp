#include "cuda/route.h"

#include "core/planner.h"
#include "core/validate.h"
#include "cuda/conversions.h"
#include "cuda/runtime.h"

namespace blockscale::gpu {
namespace {

/// The most workspace that either converted operand takes, unless its least panel is larger.
constexpr int64_t kPanelBytes = int64_t{128} << 20;
constexpr int64_t kPanelRows = 256;

/// The FP8 kernel finds the fp32 scales of a tile's rows by 32-bit offsets, also within a prepared weight.
constexpr int64_t kMostScalePitch = 1 << 22;
constexpr int64_t kMostFp8Cols = 1 << 24;

/// Whether TMA can move boxes of a matrix.
bool has_boxes(const void* data, int element_bytes, Shape shape, Strides strides) {
  const bool repeats = (shape.rows > 1 && strides.row == 0) || (shape.batch > 1 && strides.batch == 0);
  return strides.has_aligned_rows(data, element_bytes, 16) && !repeats;
}

bool has_boxes(const Matrix& x) {
  return has_boxes(x.data, size_of(x.dtype), x.shape, x.strides) && x.shape.cols % 8 == 0;
}
bool has_boxes(const QuantizedMatrix& q) { return has_boxes(q.codes, 1, q.shape, q.code_strides); }

/// Whether the FP8 kernel can read an operand in its standard layout.
bool has_fp8_boxes(const QuantizedMatrix& q) {
  return info(q.format).is_blockwise() && q.layout == ScaleLayout::kLinear && has_boxes(q) &&
         q.scale_strides.row <= kMostScalePitch;
}

/// The same for the streaming kernel, which copies byte scales in aligned words.
bool can_stream(const QuantizedMatrix& w) {
  if (!has_boxes(w) || w.shape.cols % 4 != 0) return false;
  const Strides& scales = w.scale_strides;
  const int64_t pitch = w.format == Format::kNvfp4 ? scales.row : 0;
  return info(w.format).is_blockwise() ||
         (scales.col == 1 && is_aligned(w.scales, 4) && (scales.batch | pitch) % 4 == 0);
}

/// The other passes would read such a weight a byte at a time, so it is first copied.
bool is_transposed(const WeightMatrix& w) {
  const auto* q = std::get_if<QuantizedMatrix>(&w);
  return q != nullptr && q->code_strides.row == 1 && q->code_strides.col != 1;
}

bool is_foldable(std::optional<Format> format) { return format == Format::kMxfp8 || format == Format::kMxfp4; }

Fp8Source fp8_source(const Problem& problem) {
  if (problem.w_shape().cols > kMostFp8Cols) return Fp8Source::kNone;
  if (problem.approximate && problem.format() == Format::kNvfp4) return Fp8Source::kFolded;
  if (order_for(problem.format(), problem.x_format()) != Order::k8Bit) return Fp8Source::kNone;
  if (is_foldable(problem.x_format())) return Fp8Source::kFolded;
  const auto* q = std::get_if<QuantizedMatrix>(&problem.x);
  return q != nullptr && has_fp8_boxes(*q) ? Fp8Source::kInPlace : Fp8Source::kCopied;
}

OutputOrder order_of(const Matrix& out) {
  const auto is_plain = [](const Matrix& rows) {
    return size_of(rows.dtype) == 2 && has_boxes(rows) && rows.strides.row <= kMaxExtent;
  };
  return is_plain(out)                ? OutputOrder::kRows
         : is_plain(out.transposed()) ? OutputOrder::kColumns
                                      : OutputOrder::kNeither;
}

Workload workload_of(const Problem& problem) {
  const Matrix& out = problem.output.out;
  Workload work{.format = problem.format(),
                .out_dtype = out.dtype,
                .out_order = order_of(out),
                .fp8_x = fp8_source(problem),
                .batch = out.shape.batch,
                .m = out.shape.rows,
                .n = out.shape.cols,
                .k = problem.w_shape().cols};
  if (const auto format = problem.x_format()) {
    work.terms = info(*format).is_blockwise() ? 3 : 1;
    work.stages_x = true;
  } else {
    const auto& x = std::get<Matrix>(problem.x);
    work.terms = x.dtype == DType::kFloat32 ? 3 : 1;
    work.x_dtype = x.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
    work.stages_x = work.terms > 1 || !has_boxes(x);
  }
  if (round_up(work.k, kAtomCols) * work.terms > INT32_MAX) {
    Argument{"linear", "x"}.refuse("have at most 2^31 / 3 columns on the GPU if it is fp32 or blockwise FP8",
                                   std::to_string(work.k));
  }
  if (const auto* w = std::get_if<QuantizedMatrix>(&problem.w)) {
    work.prepared = std::nullopt;
    const bool is_copied = is_transposed(problem.w);
    work.can_stream = work.terms == 1 && !is_copied && can_stream(*w);
    work.has_fp8_boxes = is_copied ? info(w->format).is_blockwise() : has_fp8_boxes(*w);
  } else {
    work.prepared = std::get<PreparedMatrix>(problem.w).layout.order;
    work.can_stream = work.terms == 1 && work.prepared == Order::k16Bit;
  }
  return work;
}

template <class Function>
void for_each_panel(int64_t size, int64_t step, Function function) {
  for (int64_t first = 0; first < size; first += step) function(Range{first, std::min(step, size - first)});
}

Range matrices_of(Shape operand, Range batches) { return operand.batch == 1 ? Range{0, 1} : batches; }

void launch_kernel(const Multiplication& job, Stream stream) {
  with_encoding(job.work.seen_by(job.algorithm).format, [&]<class E>(E) {
    if constexpr (!std::is_same_v<E, Mxfp8E5m2>) {
      if (job.algorithm.is_fp8()) return multiply_fp8<E>(job, stream);
    }
    job.work.x_dtype == DType::kFloat16 ? multiply<E, Float16>(job, stream) : multiply<E, BFloat16>(job, stream);
  });
}

}  // namespace

Route::Route(const Problem& problem, std::string_view algorithm)
    : problem_(problem), gpu_(describe(problem.device)), panel_(problem.output.out.shape) {
  work_ = workload_of(problem);  // GCC 12 crashes on this as an initializer.
  if (work_.k == 0) return;
  algorithm_ = algorithm.empty() ? plan(work_, gpu_) : find(algorithm);
  if (work_.converts_x(algorithm_) || work_.converts_w(algorithm_) || is_transposed(problem.w)) choose_panels();
}

std::vector<std::string> Route::algorithms() const {
  if (work_.k == 0) return {};
  std::vector<std::string> names;
  for (const Algorithm& algorithm : candidates(work_, gpu_)) names.push_back(algorithm.name());
  return names;
}

void Route::run(void* workspace, Stream stream) const {
  const DeviceScope scope(problem_.device);
  if (work_.k == 0) return write_empty_sums(problem_.output, stream);
  auto* scratch = static_cast<char*>(workspace);
  for_each_panel(work_.batch, panel_.batch, [&](Range batches) {
    for_each_panel(work_.n, panel_.cols, [&](Range cols) {
      const Operand w = weight_panel(batches, cols, scratch + x_scratch_.total(), stream);
      for_each_panel(work_.m, panel_.rows, [&](Range rows) {
        Multiplication job{{}, w, problem_.output.slice(batches, rows, cols), work_, algorithm_, &gpu_};
        job.work.batch = batches.count;
        job.work.m = rows.count;
        job.work.n = cols.count;
        job.x = activation_panel(batches, rows, job.output.row_scale, scratch, stream);
        launch_kernel(job, stream);
      });
    });
  });
}

Algorithm Route::find(std::string_view name) const {
  for (const Algorithm& algorithm : candidates(work_, gpu_)) {
    if (algorithm.name() == name) return algorithm;
  }
  Argument{"linear", "algorithm"}.refuse("be one that `algorithms` lists for this call", "'" + std::string(name) + "'");
}

Route::Scratch Route::x_scratch(int64_t matrices, int64_t rows) const {
  const Shape shape{matrices, rows, work_.k};
  const std::optional<Format> format = problem_.x_format();
  Scratch scratch;
  // The approximate route takes the formats that it cannot fold through bf16.
  if (!algorithm_.is_fp8() ? work_.stages_x : work_.fp8_x == Fp8Source::kFolded && format && !is_foldable(format)) {
    scratch.staged = matrices * rows * staged_cols() * 2;
  }
  if (algorithm_.is_fp8() && work_.fp8_x == Fp8Source::kFolded) {
    scratch.codes = FoldedMatrix{shape, algorithm_.tokens}.bytes();
  } else if (format && algorithm_.is_fp8() && work_.fp8_x == Fp8Source::kCopied) {
    scratch.codes = QuantizedMatrix::scratch_bytes(*format, shape);
  }
  scratch.row_scales = problem_.derives_row_scale ? matrices * rows * 4 : 0;
  for (int64_t* bytes : {&scratch.codes, &scratch.row_scales}) *bytes = round_up(*bytes, 128);
  return scratch;
}

Route::Scratch Route::w_scratch(int64_t matrices, int64_t rows) const {
  const Shape shape{matrices, rows, work_.k};
  Scratch scratch;
  if (is_transposed(problem_.w)) scratch.staged = round_up(QuantizedMatrix::scratch_bytes(work_.format, shape), 128);
  if (algorithm_.folds_w) {
    scratch.codes = FoldedMatrix{shape, folded_rows()}.bytes();
  } else if (work_.converts_w(algorithm_)) {
    scratch.codes = PreparedLayout::of(work_.format, rows, work_.k, work_.layout(algorithm_).order).bytes(matrices);
  }
  return scratch;
}

/// A panel is whole matrices, or some rows of one.
void Route::choose_panels() {
  const auto fit = [&](int64_t& rows, int64_t matrices, int64_t granule, auto bytes_of) {
    const int64_t matrix_bytes = bytes_of(rows);
    if (matrix_bytes == 0) return;
    if (matrices > 1) panel_.batch = std::clamp<int64_t>(kPanelBytes / matrix_bytes, 1, panel_.batch);
    if (matrix_bytes <= kPanelBytes) return;
    const int64_t most = std::max<int64_t>(kPanelBytes / bytes_of(granule), 1) * granule;
    rows = std::min(rows, round_up(ceil_div(rows, ceil_div(rows, most)), granule));
  };
  const auto granule_of = [](const auto& operand) {
    const auto* q = std::get_if<QuantizedMatrix>(&operand);
    return std::max(kPanelRows, q != nullptr ? q->slice_granule() : 1);
  };
  const int64_t x_matrices = problem_.x_shape().batch;
  const int64_t w_matrices = problem_.w_shape().batch;
  fit(panel_.rows, x_matrices, granule_of(problem_.x), [&](int64_t rows) { return x_scratch(1, rows).total(); });
  fit(panel_.cols, w_matrices, granule_of(problem_.w), [&](int64_t rows) { return w_scratch(1, rows).total(); });
  x_scratch_ = x_scratch(std::min(x_matrices, panel_.batch), panel_.rows);
  w_scratch_ = w_scratch(std::min(w_matrices, panel_.batch), panel_.cols);
}

Operand Route::weight_panel(Range batches, Range rows, char* workspace, Stream stream) const {
  batches = matrices_of(problem_.w_shape(), batches);
  const Shape shape{batches.count, rows.count, work_.k};
  auto w = std::visit([&](const auto& whole) { return WeightMatrix(whole.slice(batches, rows)); }, problem_.w);
  if (w_scratch_.staged > 0) {
    const auto copied = QuantizedMatrix::scratch(workspace, work_.format, shape, {});
    copy(std::get<QuantizedMatrix>(w), copied, stream);
    w = copied;
  }
  if (!work_.converts_w(algorithm_)) return std::visit([](const auto& part) { return Operand(part); }, w);
  const Order order = work_.layout(algorithm_).order;
  workspace += w_scratch_.staged;
  if (algorithm_.folds_w) {
    const auto folded = FoldedMatrix::at(workspace, shape, folded_rows());
    std::visit([&](const auto& part) { fold(part, folded, order, stream); }, w);
    return folded;
  }
  const auto packed = PreparedMatrix::at(workspace, work_.format, shape, order, {});
  pack(w, packed, stream);
  return packed;
}

Operand Route::activation_panel(Range batches, Range rows, Factor& row_scale, char* workspace, Stream stream) const {
  batches = matrices_of(problem_.x_shape(), batches);
  const Shape shape{batches.count, rows.count, work_.k};
  std::variant<Matrix, QuantizedMatrix, Quantizing> source;
  if (const auto* q = std::get_if<QuantizedMatrix>(&problem_.x)) {
    if (!work_.converts_x(algorithm_)) return q->slice(batches, rows);
    source = q->slice(batches, rows);
  } else {
    const Matrix x = std::get<Matrix>(problem_.x).slice(batches, rows, {0, work_.k});
    if (!work_.converts_x(algorithm_)) return x;
    if (problem_.derives_row_scale) {
      row_scale =
          Factor::for_each_row(reinterpret_cast<float*>(workspace + x_scratch_.staged + x_scratch_.codes), shape);
      derive_tensor_scale(x, row_scale, shape.batch * shape.rows, stream);
    }
    source = x;
    if (problem_.activations) source = Quantizing{x, *problem_.activations, row_scale};
  }

  if (x_scratch_.staged > 0) {
    const int64_t cols = staged_cols();
    const Matrix staged{workspace, work_.x_dtype, {shape.batch, shape.rows, cols}, {shape.rows * cols, cols, 1}};
    stage(source, staged, terms(), stream);
    if (!algorithm_.is_fp8()) return staged;
    source = staged;
  }

  if (const auto* x = std::get_if<Matrix>(&source)) source = Quantizing{*x, Format::kMxfp8, {}};
  const auto* q = std::get_if<QuantizedMatrix>(&source);
  if (work_.fp8_x == Fp8Source::kFolded) {
    const auto folded = FoldedMatrix::at(workspace + x_scratch_.staged, shape, algorithm_.tokens);
    const Order order = work_.layout(algorithm_).order;
    q != nullptr ? fold(*q, folded, order, stream) : fold(std::get<Quantizing>(source), folded, order, stream);
    return folded;
  }
  const Format format = q != nullptr ? q->format : std::get<Quantizing>(source).format;
  const auto copied = QuantizedMatrix::scratch(workspace, format, shape, row_scale);
  q != nullptr ? copy(*q, copied, stream)
               : quantize(std::get<Quantizing>(source).x, copied, Rounding::kDefault, stream);
  return copied;
}

}  // namespace blockscale::gpu

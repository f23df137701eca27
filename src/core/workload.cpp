#include "core/workload.h"

#include "core/validate.h"

namespace blockscale {
namespace {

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

/// Whether the streaming kernel can read a weight in its standard layout. It copies byte scales in aligned words.
bool can_stream(const QuantizedMatrix& w) {
  if (!has_boxes(w) || w.shape.cols % 4 != 0) return false;
  const Strides& scales = w.scale_strides;
  const int64_t pitch = w.format == Format::kNvfp4 ? scales.row : 0;
  return info(w.format).is_blockwise() ||
         (scales.col == 1 && is_aligned(w.scales, 4) && (scales.batch | pitch) % 4 == 0);
}

Fp8Source fp8_source(const Problem& problem) {
  if (problem.w_shape().cols > kMostFp8Cols) return Fp8Source::kNone;
  // How a row is folded depends on the rows beside it.
  const bool may_fold = !problem.is_batch_invariant;
  if (may_fold && problem.approximate && problem.format() == Format::kNvfp4) return Fp8Source::kFolded;
  if (order_for(problem.format(), problem.x_format()) != Order::k8Bit) return Fp8Source::kNone;
  if (is_foldable(problem.x_format())) return may_fold ? Fp8Source::kFolded : Fp8Source::kNone;
  const auto* q = std::get_if<QuantizedMatrix>(&problem.x);
  return q != nullptr && has_fp8_boxes(*q) ? Fp8Source::kInPlace : Fp8Source::kCopied;
}

OutputOrder order_of(const Problem& problem) {
  Matrix out = problem.output.out;
  const auto is_plain = [](const Matrix& rows) {
    return size_of(rows.dtype) == 2 && has_boxes(rows) && rows.strides.row <= kMaxExtent;
  };
  if (problem.groups.are_of_rows()) {
    if (problem.groups.arrangement == Arrangement::kOffsets) out.shape.batch = 1;
    return is_plain(out) ? OutputOrder::kRows : OutputOrder::kNeither;
  }
  return is_plain(out)                ? OutputOrder::kRows
         : is_plain(out.transposed()) ? OutputOrder::kColumns
                                      : OutputOrder::kNeither;
}

EndingKind kind_of(const Problem& problem) {
  if (!problem.ending) return {};
  // The FP8 kernel finds the scales of the up rows by 32-bit offsets from those of the gate rows.
  const Shape w = problem.w_shape();
  const auto* q = std::get_if<QuantizedMatrix>(&problem.w);
  const bool is_near = w.rows * std::max(w.cols / 2, q != nullptr ? q->scale_strides.row : 0) <= INT32_MAX;
  const bool is_gated = problem.ending->is_gated;
  const UsualEpilogue usual = problem.ending->usual();
  const bool repeats =
      usual.residual.data != nullptr && usual.residual.strides.row == 0 && problem.output.out.shape.rows > 1;
  return {.exists = true,
          .is_gated = is_gated,
          .can_pair_rows = is_gated && w.rows % kGroupRows == 0 && is_near,
          .can_be_direct = usual.exists && !repeats && !is_gated && !problem.groups.exist() &&
                           order_of(problem) == OutputOrder::kRows,
          .block = problem.ending->block()};
}

}  // namespace

bool has_fp8_boxes(const QuantizedMatrix& q) {
  return info(q.format).is_blockwise() && q.layout == ScaleLayout::kLinear && has_boxes(q) &&
         q.scale_strides.row <= kMostScalePitch;
}

bool is_transposed(const WeightMatrix& w) {
  const auto* q = std::get_if<QuantizedMatrix>(&w);
  return q != nullptr && q->code_strides.row == 1 && q->code_strides.col != 1;
}

bool is_foldable(std::optional<Format> format) { return format == Format::kMxfp8 || format == Format::kMxfp4; }

Workload workload_of(const Problem& problem) {
  const Matrix& out = problem.output.out;
  Workload work{.format = problem.format(),
                .out_dtype = out.dtype,
                .out_order = order_of(problem),
                .fp8_x = fp8_source(problem),
                .batch = out.shape.batch,
                .m = out.shape.rows,
                .n = out.shape.cols,
                .k = problem.w_shape().cols,
                .arrangement = problem.groups.arrangement,
                .expected_rows = problem.expected_rows,
                .ending = kind_of(problem)};
  if (problem.is_batch_invariant) {
    work.is_batch_invariant = true;
    work.w_matrices = problem.w_shape().batch;
    work.has_tensor_scales = !problem.output.row_scale.is_one() || !problem.output.column_scale.is_one();
  }
  if (problem.groups.are_along_k()) {
    work.prepared = std::nullopt;
    work.has_fp8_boxes = info(work.format).is_blockwise();
    work.fp8_x = work.has_fp8_boxes ? Fp8Source::kInPlace : Fp8Source::kFolded;
    work.stages_x = true;
    work.terms = work.has_fp8_boxes ? 3 : 1;
    return work;
  }
  if (const auto format = problem.x_format()) {
    work.terms = info(*format).is_blockwise() ? 3 : 1;
    work.stages_x = true;
  } else {
    Matrix x = std::get<Matrix>(problem.x);
    // TMA also loads one row that repeats, as it does in `moe` for a single token.
    if (problem.groups.exist() && x.strides.row == 0) x.shape.rows = 1;
    work.terms = x.dtype == DType::kFloat32 ? 3 : 1;
    work.x_dtype = x.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
    work.stages_x = work.terms > 1 || problem.fused || !has_boxes(x);
  }
  if (round_up(work.k, kAtomCols) * work.terms > INT32_MAX) {
    Argument{problem.call(), "x"}.refuse("have at most 2^31 / 3 columns on the GPU if it is fp32 or blockwise FP8",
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

}  // namespace blockscale

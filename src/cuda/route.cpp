#include "cuda/route.h"

#include "core/planner.h"
#include "core/validate.h"
#include "core/workload.h"
#include "cuda/conversions.h"
#include "cuda/runtime.h"
#include "cuda/sums.h"

namespace blockscale::gpu {
namespace {

/// The most workspace that either converted operand takes, unless its least panel is larger.
constexpr int64_t kPanelBytes = int64_t{128} << 20;
constexpr int64_t kPanelRows = 256;

template <class Function>
void for_each_panel(int64_t size, int64_t step, Function function) {
  for (int64_t first = 0; first < size; first += step) function(Range{first, std::min(step, size - first)});
}

Range matrices_of(Shape operand, Range batches) { return operand.batch == 1 ? Range{0, 1} : batches; }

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

bool Route::can_gate() const {
  const bool has_slabs = work_.fp8_x != Fp8Source::kNone && info(work_.format).is_blockwise();
  return work_.k > 0 && work_.has_row_groups() && algorithm_.kernel != Kernel::kMma && !has_slabs &&
         work_.out_order == OutputOrder::kRows && work_.n % kGroupRows == 0 && panel_.cols == work_.n;
}

void Route::run(void* workspace, Stream stream) const {
  if (work_.k == 0) return finish({}, problem_.output, problem_.groups, stream);
  auto* scratch = static_cast<char*>(workspace) + sum_bytes();
  Output output = problem_.output;
  if (algorithm_.ends == Ends::kInPass) {
    output.out = sums_of(problem_, workspace);
    output.ending = nullptr;
  }
  for_each_panel(work_.batch, panel_.batch, [&](Range batches) {
    for_each_panel(work_.n, panel_.cols, [&](Range cols) {
      const Groups groups = problem_.groups.slice(batches.first, batches.count);
      const Operand w = weight_panel(batches, cols, groups, scratch + x_scratch_.total(), stream);
      for_each_panel(work_.m, panel_.rows, [&](Range rows) {
        Multiplication job{{}, w, output.slice(batches, rows, cols), work_, algorithm_, &gpu_, groups};
        job.work.batch = batches.count;
        job.work.m = rows.count;
        job.work.n = cols.count;
        job.x = activation_panel(batches, rows, groups, job.output.row_scale, scratch, stream);
        job.has_settled_bounds = problem_.has_settled_bounds || (work_.converts_x(algorithm_) && groups.exist());
        job.gating = problem_.gating;
        launch_multiplication(job, stream);
      });
    });
  });
  if (algorithm_.ends == Ends::kInPass)
    finish(output.out, {.out = problem_.output.out, .ending = problem_.output.ending}, problem_.groups, stream);
}

int64_t Route::sum_bytes() const { return algorithm_.ends == Ends::kInPass ? gpu::sum_bytes(problem_) : 0; }

Algorithm Route::find(std::string_view name) const {
  if (const std::optional<Algorithm> algorithm = candidate_named(work_, gpu_, name)) return *algorithm;
  Argument{problem_.call(), "algorithm"}.refuse("be one that `algorithms` lists for this call",
                                                "'" + std::string(name) + "'");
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
    scratch.codes = FoldedMatrix::of(shape, algorithm_.tokens, problem_.groups.slice(0, panel_.batch)).bytes();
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
    scratch.codes = FoldedMatrix::of(shape, folded_rows()).bytes();
  } else if (work_.converts_w(algorithm_)) {
    scratch.codes = PreparedLayout::of(work_.format, rows, work_.k, work_.layout(algorithm_).order).bytes(matrices);
  }
  return scratch;
}

/// A panel is whole matrices, or some rows of one. The host does not know which rows of x are in a group.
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
  if (!problem_.groups.exist())
    fit(panel_.rows, x_matrices, granule_of(problem_.x), [&](int64_t rows) { return x_scratch(1, rows).total(); });
  // A gated tile needs both halves of w.
  const bool is_whole = work_.ending.is_gated && algorithm_.ends == Ends::kFused;
  fit(panel_.cols, w_matrices, is_whole ? work_.n : granule_of(problem_.w),
      [&](int64_t rows) { return w_scratch(1, rows).total(); });
  x_scratch_ = x_scratch(std::min(x_matrices, panel_.batch), panel_.rows);
  w_scratch_ = w_scratch(std::min(w_matrices, panel_.batch), panel_.cols);
}

Operand Route::weight_panel(Range batches, Range rows, const Groups& groups, char* workspace, Stream stream) const {
  batches = matrices_of(problem_.w_shape(), batches);
  const Shape shape{batches.count, rows.count, work_.k};
  auto w = std::visit([&](const auto& whole) { return WeightMatrix(whole.slice(batches, rows)); }, problem_.w);
  if (w_scratch_.staged > 0) {
    const auto copied = QuantizedMatrix::scratch(workspace, work_.format, shape, {});
    copy(std::get<QuantizedMatrix>(w), copied, groups.whole_matrices(rows.count), stream);
    w = copied;
  }
  if (!work_.converts_w(algorithm_)) return std::visit([](const auto& part) { return Operand(part); }, w);
  const Order order = work_.layout(algorithm_).order;
  workspace += w_scratch_.staged;
  if (algorithm_.folds_w) {
    const auto folded = FoldedMatrix::of(shape, folded_rows()).at(workspace);
    std::visit([&](const auto& part) { fold(part, folded, order, {}, stream); }, w);
    return folded;
  }
  const auto packed = PreparedMatrix::at(workspace, work_.format, shape, order, {});
  pack(w, packed, groups, stream);
  return packed;
}

Operand Route::activation_panel(Range batches, Range rows, const Groups& groups, Factor& row_scale, char* workspace,
                                Stream stream) const {
  batches = matrices_of(problem_.x_shape(), batches);
  const Shape shape{batches.count, rows.count, work_.k};
  const Groups converted = problem_.has_blocks_across_groups() ? problem_.groups.merged() : groups;
  std::variant<Floats, QuantizedMatrix, Quantizing> source;
  if (const auto* q = std::get_if<QuantizedMatrix>(&problem_.x)) {
    if (!work_.converts_x(algorithm_)) return q->slice(batches, rows);
    source = q->slice(batches, rows);
  } else {
    if (!work_.converts_x(algorithm_)) return std::get<Matrix>(problem_.x).slice(batches, rows, {0, work_.k});
    const Floats input = problem_.floats().slice(batches, rows);
    if (problem_.derives_row_scale) {
      row_scale =
          Factor::for_each_row(reinterpret_cast<float*>(workspace + x_scratch_.staged + x_scratch_.codes), shape);
      derive_tensor_scale(input, row_scale, shape.batch * shape.rows, groups, stream);
    }
    source = input;
    if (problem_.activations) source = Quantizing{input, *problem_.activations, row_scale};
  }

  if (x_scratch_.staged > 0) {
    const Matrix staged =
        Matrix::scratch(workspace, work_.x_dtype, {shape.batch, shape.rows, staged_cols()}, staged_cols());
    stage(source, staged, terms(), converted, stream);
    if (!algorithm_.is_fp8()) return staged;
    source = Floats{staged};
  }

  if (const auto* input = std::get_if<Floats>(&source)) source = Quantizing{*input, Format::kMxfp8, {}};
  const auto* q = std::get_if<QuantizedMatrix>(&source);
  if (work_.fp8_x == Fp8Source::kFolded) {
    const auto folded = FoldedMatrix::of(shape, algorithm_.tokens, groups).at(workspace + x_scratch_.staged);
    const Order order = work_.layout(algorithm_).order;
    q != nullptr ? fold(*q, folded, order, groups, stream)
                 : fold(std::get<Quantizing>(source), folded, order, groups, stream);
    return folded;
  }
  const Format format = q != nullptr ? q->format : std::get<Quantizing>(source).format;
  const auto copied = QuantizedMatrix::scratch(workspace, format, shape, row_scale);
  q != nullptr ? copy(*q, copied, converted, stream)
               : quantize(std::get<Quantizing>(source).input, copied, Rounding::kDefault, converted, stream);
  return copied;
}

}  // namespace blockscale::gpu

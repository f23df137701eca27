#include "cuda/vendor_operands.h"

#include "cuda/conversions.h"
#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace blockscale::gpu {
namespace {

constexpr int kScaleAlignment = 16;

/// The rows and columns of scales in the memory of one matrix.
Shape padded_grid(Shape blocks, const OperandNeeds& needs, int groups) {
  if (needs.order == ScaleOrder::kRowMajor) return {1, blocks.rows, round_up(blocks.cols, needs.scale_pitch_multiple)};
  if (needs.order == ScaleOrder::kColumnMajor)
    return {1, round_up(blocks.rows, needs.scale_pitch_multiple), blocks.cols};
  const int64_t tiles = ceil_div(blocks.rows, kScaleTileRows) + std::max(groups - 1, 0);
  return {1, tiles * kScaleTileRows, round_up(blocks.cols, kScaleTileCols)};
}

bool has_usable_codes(const QuantizedMatrix& q, int64_t row_bytes, const OperandNeeds& needs) {
  const Strides& strides = q.code_strides;
  return strides.has_aligned_rows(q.codes, 1, needs.alignment) && q.shape.rows % needs.row_multiple == 0 &&
         (q.shape.rows == 1 || (strides.row >= row_bytes && strides.row <= INT32_MAX)) &&
         (q.shape.batch == 1 || strides.batch > 0);
}

/// The caller's padding may hold anything, and a linear layout may end where its padding would start.
bool has_usable_scales(const QuantizedMatrix& q, const QuantizedMatrix& wanted, Shape blocks, Shape padded) {
  if (q.layout != wanted.layout || !is_aligned(q.scales, kScaleAlignment) || padded.cols != blocks.cols) return false;
  const Strides& has = q.scale_strides;
  const Strides& needs = wanted.scale_strides;
  if (q.shape.batch > 1 && has.batch != needs.batch) return false;
  return q.layout != ScaleLayout::kLinear ||
         (padded.rows == blocks.rows && (blocks.rows == 1 || has.row == needs.row) &&
          (blocks.cols == 1 || has.col == needs.col));
}

}  // namespace

std::string VendorOperands::objection(const Problem& problem) {
  if (!problem.x_format()) return "it needs a quantized x, or `activations`";
  if (problem.w_shape().cols == 0) return "it needs a K above zero";
  if (problem.groups.are_along_k()) return "it has no groups along K";
  if (problem.has_blocks_across_groups()) return "it needs blocks of x that do not span groups";
  return {};
}

VendorOperands::VendorOperands(const Problem& problem, const OperandNeeds& x, const OperandNeeds& w)
    : problem_(problem),
      x_(Plan::of(problem.quantized_x_format(), problem.x_shape(), std::get_if<QuantizedMatrix>(&problem.x), x,
                  problem.groups.arrangement == Arrangement::kOffsets ? problem.groups.count : 0)),
      w_(Plan::of(problem.format(), problem.w_shape(), std::get_if<QuantizedMatrix>(&problem.w), w, 0)) {}

int64_t VendorOperands::workspace_bytes(int64_t spare_bytes) const {
  const int64_t bytes =
      x_.code_bytes + x_.scale_bytes + w_.code_bytes + w_.scale_bytes + row_scale_bytes() + spare_bytes;
  return bytes > 0 ? bytes + kAlignment : 0;
}

VendorOperands::Converted VendorOperands::convert(void* workspace, Stream stream) const {
  char* free = static_cast<char*>(workspace) + (-reinterpret_cast<uintptr_t>(workspace) & (kAlignment - 1));
  Converted result{x_.place(free), w_.place(free), problem_.output, free + row_scale_bytes()};
  const Groups& groups = problem_.groups;

  if (const auto* stored = std::get_if<QuantizedMatrix>(&problem_.w)) {
    w_.copy(*stored, result.w, groups.exist() ? groups.whole_matrices(stored->shape.rows) : groups, stream);
  } else {
    w_.zero_padding(result.w, stream);
    unpack(std::get<PreparedMatrix>(problem_.w), result.w, stream);
  }

  if (const auto* stored = std::get_if<QuantizedMatrix>(&problem_.x)) {
    x_.copy(*stored, result.x, groups, stream);
  } else {
    const Shape shape = result.x.shape;
    if (problem_.derives_row_scale) {
      result.output.row_scale = Factor::for_each_row(reinterpret_cast<float*>(free), shape);
      derive_tensor_scale(problem_.floats(), result.output.row_scale, shape.batch * shape.rows, groups, stream);
    }
    result.x.tensor_scale = result.output.row_scale;
    if (result.x.layout == ScaleLayout::kLinear) x_.zero_padding(result.x, stream);
    quantize(problem_.floats(), result.x, Rounding::kDefault, groups, stream);
  }
  return result;
}

int64_t VendorOperands::row_scale_bytes() const {
  const Shape shape = x_.matrix.shape;
  return problem_.derives_row_scale ? round_up(shape.batch * shape.rows * 4, kAlignment) : 0;
}

VendorOperands::Plan VendorOperands::Plan::of(Format format, Shape shape, const QuantizedMatrix* stored,
                                              const OperandNeeds& needs, int groups) {
  const FormatInfo f = info(format);
  const int64_t rows = round_up(shape.rows, needs.row_multiple);
  const int64_t row_bytes = shape.cols / f.codes_per_byte;
  const int64_t pitch = round_up(row_bytes, needs.alignment);
  const Shape blocks{1, ceil_div(shape.rows, f.block_rows), ceil_div(shape.cols, f.block_cols)};
  const Shape padded = padded_grid({1, ceil_div(rows, f.block_rows), blocks.cols}, needs, groups);
  const int64_t scales = padded.rows * padded.cols;

  Plan plan{.matrix = {}, .pads_k = padded.cols != blocks.cols};
  QuantizedMatrix& q = plan.matrix;
  q.format = format;
  q.shape = shape;
  if (needs.order == ScaleOrder::kSwizzled)
    q.layout = groups > 0 ? ScaleLayout::kSwizzledSpaced : ScaleLayout::kSwizzled;
  q.code_strides = {rows * pitch, pitch, 1};
  q.scale_strides =
      needs.order == ScaleOrder::kColumnMajor ? Strides{scales, 1, padded.rows} : Strides{scales, padded.cols, 1};
  if (stored != nullptr) {
    q.tensor_scale = stored->tensor_scale;
    if (has_usable_codes(*stored, row_bytes, needs)) {
      q.codes = stored->codes;
      q.code_strides = {stored->code_strides.batch, shape.rows > 1 ? stored->code_strides.row : pitch, 1};
      if (has_usable_scales(*stored, q, blocks, padded)) q.scales = stored->scales;
    }
  }
  if (shape.batch == 1) q.code_strides.batch = q.scale_strides.batch = 0;
  if (q.codes == nullptr) plan.code_bytes = round_up(shape.batch * rows * pitch, kAlignment);
  if (q.scales == nullptr) plan.scale_bytes = round_up(shape.batch * scales * f.scale_bytes, kAlignment);
  return plan;
}

QuantizedMatrix VendorOperands::Plan::place(char*& free) const {
  QuantizedMatrix placed = matrix;
  if (code_bytes > 0) placed.codes = reinterpret_cast<uint8_t*>(free);
  if (scale_bytes > 0) placed.scales = free + code_bytes;
  free += code_bytes + scale_bytes;
  return placed;
}

/// The conversions only do this for swizzled scales, and `unpack` for none.
void VendorOperands::Plan::zero_padding(const QuantizedMatrix& placed, Stream stream) const {
  if (!pads_k) return;
  check(cudaMemsetAsync(placed.scales, 0, scale_bytes, static_cast<cudaStream_t>(stream)),
        "clear the padding of scales");
}

void VendorOperands::Plan::copy(const QuantizedMatrix& stored, const QuantizedMatrix& placed, const Groups& groups,
                                Stream stream) const {
  if (scale_bytes == 0) return;
  if (placed.layout == ScaleLayout::kLinear) zero_padding(placed, stream);
  if (code_bytes > 0) return gpu::copy(stored, placed, groups, stream);
  // Groups count rows of codes, which are not the rows of these scales.
  copy_scales(stored, placed, block_rows(placed.format) > 1 ? Groups{} : groups, stream);
}

}  // namespace blockscale::gpu

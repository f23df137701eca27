// Validated operands, as batches of matrices. They are plain values that a kernel can take as they are.
#pragma once

#include "core/format.h"
#include "core/groups.h"

namespace blockscale {

BLOCKSCALE_HD constexpr int size_of(DType dtype) {
  constexpr uint32_t kDigitForEach = 0x841422;  // the first `DType` is the lowest
  return static_cast<int>(kDigitForEach >> 4 * static_cast<int>(dtype) & 15);
}

BLOCKSCALE_HD void store_as(DType dtype, void* to, float value) {
  if (dtype == DType::kFloat32) {
    *static_cast<float*>(to) = value;
  } else {
    *static_cast<uint16_t*>(to) = dtype == DType::kBFloat16 ? BFloat16::cast(value) : Float16::cast(value);
  }
}

struct Shape {
  int64_t batch = 1;
  int64_t rows = 0;
  int64_t cols = 0;

  BLOCKSCALE_HD bool empty() const { return batch == 0 || rows == 0 || cols == 0; }
  bool operator==(const Shape&) const = default;
};

struct Strides {
  int64_t batch = 0;
  int64_t row = 0;
  int64_t col = 0;

  BLOCKSCALE_HD int64_t offset(int64_t b, int64_t r, int64_t c) const { return b * batch + r * row + c * col; }

  /// Whether every row is contiguous and starts on a multiple of `bytes`.
  BLOCKSCALE_HD bool has_aligned_rows(const void* data, int element_bytes, int bytes) const {
    return col == 1 && is_aligned(data, bytes) && ((row | batch) * element_bytes & (bytes - 1)) == 0;
  }
};

/// Consecutive indices along one axis.
struct Range {
  int64_t first = 0;
  int64_t count = 0;
};

/// Floating-point values.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Shape shape;
  Strides strides;

  BLOCKSCALE_HD char* address(int64_t b, int64_t r, int64_t c) const {
    return static_cast<char*>(data) + strides.offset(b, r, c) * size_of(dtype);
  }

  BLOCKSCALE_HD float load(int64_t b, int64_t r, int64_t c) const {
    const void* from = address(b, r, c);
    if (dtype == DType::kFloat32) return *static_cast<const float*>(from);
    const uint32_t bits = *static_cast<const uint16_t*>(from);
    return dtype == DType::kBFloat16 ? BFloat16::decode(bits) : Float16::decode(bits);
  }

  BLOCKSCALE_HD void store(int64_t b, int64_t r, int64_t c, float value) const {
    store_as(dtype, address(b, r, c), value);
  }

  BLOCKSCALE_HD bool has_aligned_rows(int bytes) const { return strides.has_aligned_rows(data, size_of(dtype), bytes); }

  Matrix transposed() const {
    return {data, dtype, {shape.batch, shape.cols, shape.rows}, {strides.batch, strides.col, strides.row}};
  }

  BLOCKSCALE_HD Matrix slice(Range batches, Range rows, Range cols) const {
    void* first = data != nullptr ? address(batches.first, rows.first, cols.first) : nullptr;
    return {first, dtype, {batches.count, rows.count, cols.count}, strides};
  }

  BLOCKSCALE_HD Matrix of_group(const Group& group) const {
    const Range own{group.extent.first, group.extent.count};
    return group.is_along_k ? slice({0, 1}, {0, shape.rows}, own) : slice({group.matrix, 1}, own, {0, shape.cols});
  }

  /// Row-major, with rows `pitch` apart.
  static Matrix scratch(void* storage, DType dtype, Shape shape, int64_t pitch) {
    return {storage, dtype, shape, {shape.batch > 1 ? shape.rows * pitch : 0, pitch, 1}};
  }
};

/// A multiplier for each row of each matrix: `value`, unless there is `data`.
struct Factor {
  float value = 1;
  const float* data = nullptr;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;

  BLOCKSCALE_HD float at(int64_t b, int64_t r) const {
    return data != nullptr ? data[b * batch_stride + r * row_stride] : value;
  }

  /// One of the contiguous values at `data` for each row.
  static Factor for_each_row(const float* data, Shape shape) {
    return {1, data, shape.batch > 1 ? shape.rows : 0, shape.rows > 1 ? 1 : 0};
  }

  BLOCKSCALE_HD bool is_one() const { return data == nullptr && value == 1; }
  BLOCKSCALE_HD bool varies_by_row() const { return row_stride != 0; }

  BLOCKSCALE_HD Factor from(int64_t b, int64_t r) const {
    return {value, data != nullptr ? data + b * batch_stride + r * row_stride : nullptr, batch_stride, row_stride};
  }

  GroupUse group_use() const { return batch_stride != 0 ? GroupUse::kView : GroupUse::kNone; }
  BLOCKSCALE_HD Factor of_group(const Group& group) const {
    return group.is_along_k ? *this : from(group.matrix, group.extent.first);
  }
};

BLOCKSCALE_HD constexpr bool swizzles_groups(ScaleLayout layout) { return layout > ScaleLayout::kSwizzled; }

/// Codes and block scales in a standard layout.
struct QuantizedMatrix {
  Format format = Format::kNvfp4;
  ScaleLayout layout = ScaleLayout::kLinear;
  Shape shape;  ///< logical
  uint8_t* codes = nullptr;
  Strides code_strides;
  void* scales = nullptr;
  Strides scale_strides;  ///< when swizzled, those of the padded matrix as if it were row-major
  Factor tensor_scale;
  /// The view of a group may start inside a block of rows or a tile of scales. Such a view is only read.
  int row_phase = 0;
  int block_col_phase = 0;
  /// With data, the row of packed scales where each group starts. There are then `scale_count` scales in all.
  Indices scale_offsets{};
  int64_t scale_count = 0;
  /// The scales of such a group start on a multiple of this many.
  static constexpr int kScaleAlignment = 128;

  /// A matrix in `scratch_bytes` of `storage`, with aligned rows and column-major scales.
  static QuantizedMatrix scratch(void* storage, Format format, Shape shape, Factor tensor_scale) {
    const auto [codes, scales] = scratch_strides(format, shape);
    auto* bytes = static_cast<uint8_t*>(storage);
    QuantizedMatrix q{format, ScaleLayout::kLinear, shape, bytes, codes, bytes + shape.batch * codes.batch,
                      scales, tensor_scale};
    if (shape.batch == 1) q.code_strides.batch = q.scale_strides.batch = 0;
    return q;
  }

  static int64_t scratch_bytes(Format format, Shape shape) {
    const auto [codes, scales] = scratch_strides(format, shape);
    return shape.batch * (codes.batch + scales.batch * info(format).scale_bytes);
  }

  BLOCKSCALE_HD int64_t scale_row_offset(int64_t b, int64_t block_row) const {
    if (layout == ScaleLayout::kLinear) return scale_strides.offset(b, block_row, 0);
    return scale_strides.offset(b, block_row & -kScaleTileRows, 0) + (block_row & 31) * 16 + (block_row >> 5 & 3) * 4;
  }

  BLOCKSCALE_HD int64_t scale_col_offset(int64_t block_col) const {
    if (layout == ScaleLayout::kLinear) return block_col * scale_strides.col;
    block_col += block_col_phase;
    return (block_col & -kScaleTileCols) * kScaleTileRows + (block_col & 3);
  }

  BLOCKSCALE_HD int64_t block_row_of(int64_t row) const {
    return (row + row_phase) >> (format == Format::kFp8_128x128 ? 7 : 0);
  }

  /// The stored bits of one block's scale.
  template <class E>
  BLOCKSCALE_HD auto& scale(int64_t b, int64_t block_row, int64_t block_col) const {
    using Bits = std::conditional_t<E::kIsBlockwise, uint32_t, uint8_t>;
    return static_cast<Bits*>(scales)[scale_row_offset(b, block_row) + scale_col_offset(block_col)];
  }

  /// Of the codes and the block scales.
  GroupUse group_use() const {
    if (!swizzles_groups(layout)) return GroupUse::kNone;
    return layout == ScaleLayout::kSwizzledPacked && scale_count == 0 ? GroupUse::kPackedView : GroupUse::kView;
  }

  /// One value before the tensor scale. The product is exact in a double.
  template <class E>
  double unscaled(int64_t b, int64_t r, int64_t c) const {
    const uint32_t byte = codes[code_strides.offset(b, r, c * E::kBits / 8)];
    const uint32_t code = E::kBits == 4 ? byte >> (c % 2 * 4) & 15 : byte;
    return double{E::Element::decode(code)} * E::BlockScale::decode(scale<E>(b, block_row_of(r), c / E::kBlock));
  }

  /// The first row of a slice is a multiple of this, so that it starts a block and a tile of scales.
  int64_t slice_granule() const {
    return int64_t{block_rows(format)} * (layout == ScaleLayout::kSwizzled ? kScaleTileRows : 1);
  }

  QuantizedMatrix slice(Range batches, Range rows) const {
    QuantizedMatrix part = *this;
    part.shape = {batches.count, rows.count, shape.cols};
    part.codes += code_strides.offset(batches.first, rows.first, 0);
    part.scales = static_cast<char*>(scales) +
                  scale_row_offset(batches.first, block_row_of(rows.first)) * info(format).scale_bytes;
    part.tensor_scale = tensor_scale.from(batches.first, rows.first);
    return part;
  }

  template <class E>
  BLOCKSCALE_HD QuantizedMatrix of_group(const Group& group) const {
    QuantizedMatrix part = *this;
    const auto [first, count] = group.extent;
    int64_t skipped = 0;  // scales
    if (group.is_along_k) {
      part.shape.cols = count;
      part.codes += first / (8 / E::kBits) * code_strides.col;
      const int block = first / E::kBlock;
      if (layout == ScaleLayout::kLinear) skipped = block * scale_strides.col;
      if (layout == ScaleLayout::kSwizzled) part.block_col_phase = block;
      if (swizzles_groups(layout))
        skipped = (int64_t{block} / kScaleTileCols + group.number) * kScaleTileCols * kScaleTileRows;
    } else {
      part.shape = {1, count, shape.cols};
      part.codes += code_strides.offset(group.matrix, first, 0);
      part.tensor_scale = tensor_scale.of_group(group);
      if (scale_count > 0) {
        const int64_t last = scale_count - round_up(int64_t{count}, kScaleTileRows) * scale_strides.row;
        skipped = std::min(std::max(scale_offsets[group.number], 0) * scale_strides.row, last) & -kScaleAlignment;
        part.scale_count = 0;
      } else if (swizzles_groups(layout)) {
        // Both layouts have at least this many tiles, and valid offsets never need more.
        const int64_t tiles = std::min(ceil_div(shape.rows, kScaleTileRows) + group.number,
                                       layout == ScaleLayout::kSwizzledPacked ? shape.rows : INT64_MAX);
        const int64_t tile =
            layout == ScaleLayout::kSwizzledPacked ? group.packed_tile : int64_t{first} / kScaleTileRows + group.number;
        skipped = std::min(tile, tiles - ceil_div(count, kScaleTileRows)) * kScaleTileRows * scale_strides.row;
      } else {
        part.row_phase = layout == ScaleLayout::kLinear && block_rows(format) == 1 ? 0 : first;
        skipped = scale_strides.offset(group.matrix, first - part.row_phase, 0);
      }
    }
    part.scales = static_cast<char*>(scales) + skipped * (E::BlockScale::kBits / 8);
    if (swizzles_groups(layout)) part.layout = ScaleLayout::kSwizzled;
    return part;
  }

 private:
  static std::pair<Strides, Strides> scratch_strides(Format format, Shape shape) {
    const FormatInfo f = info(format);
    const int64_t pitch = round_up(shape.cols / f.codes_per_byte, 128);
    const int64_t block_rows = ceil_div(shape.rows, f.block_rows);
    return {{shape.rows * pitch, pitch, 1}, {block_rows * ceil_div(shape.cols, f.block_cols), 1, block_rows}};
  }
};

}  // namespace blockscale

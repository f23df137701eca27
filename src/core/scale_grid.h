// The grid of a matrix's block scales, and the padding around it.
#pragma once

#include "core/matrix.h"

namespace blockscale {

/// The rows and columns of blocks.
template <class E>
BLOCKSCALE_HD Shape scale_grid(const QuantizedMatrix& q) {
  return {q.shape.batch, q.block_row_of(q.shape.rows - 1) + 1, ceil_div(q.shape.cols, E::kBlock)};
}

/// Does the share of `worker`, one of `workers`, in zeroing the padding of the scales of matrix `b`.
template <class E>
BLOCKSCALE_HD void zero_scale_padding(const QuantizedMatrix& q, int64_t b, int64_t worker, int64_t workers) {
  if (q.layout == ScaleLayout::kLinear) return;
  const Shape blocks = scale_grid<E>(q);
  const int64_t tiles = ceil_div(blocks.cols, kScaleTileCols);
  if (blocks.rows % kScaleTileRows != 0) {
    // Walks the rows of the last tiles in the order of their addresses.
    BLOCKSCALE_NO_UNROLL
    for (int64_t i = worker; i < tiles * kScaleTileRows; i += workers) {
      const int64_t row = (blocks.rows & -kScaleTileRows) + (i & 3) * 32 + (i >> 2 & 31);
      if (row < blocks.rows) continue;
      auto* scales = &q.scale<E>(b, row, i / kScaleTileRows * kScaleTileCols);
      for (int col = 0; col < kScaleTileCols; ++col) scales[col] = 0;
    }
  }
  if (blocks.cols % kScaleTileCols != 0) {
    BLOCKSCALE_NO_UNROLL
    for (int64_t row = worker; row < blocks.rows; row += workers) {
      auto* scales = &q.scale<E>(b, row, blocks.cols & -kScaleTileCols);
      for (int col = 1; col < kScaleTileCols; ++col) {
        if (col >= blocks.cols % kScaleTileCols) scales[col] = 0;
      }
    }
  }
}

}  // namespace blockscale

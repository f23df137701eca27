// Which tile of which matrix a block works on.
#pragma once

#include <cutlass/fast_math.h>

#include "core/portable.h"

namespace blockscale::gpu {

struct Tile {
  int batch;
  int first_token;
  int first_col;
};

/// Numbers the tiles so that those in flight together share operands in L2: it goes through a band of token tiles
/// first, then along the columns, then on to the next band and the next matrix.
struct Scheduler {
  unsigned tiles;
  int tile_tokens;
  int tile_cols;
  int whole_bands;
  cutlass::FastDivmod by_matrix;
  cutlass::FastDivmod by_band;
  cutlass::FastDivmod by_height[2];  ///< of a whole band, and of what is left

  static Scheduler of(int64_t batch, int token_tiles, int col_tiles, int band, int tile_tokens, int tile_cols) {
    return {static_cast<unsigned>(batch * token_tiles * col_tiles),
            tile_tokens,
            tile_cols,
            token_tiles / band,
            cutlass::FastDivmod(token_tiles * col_tiles),
            cutlass::FastDivmod(band * col_tiles),
            {cutlass::FastDivmod(band), cutlass::FastDivmod(std::max(token_tiles % band, 1))}};
  }

  __device__ Tile tile(unsigned index) const {
    int in_matrix;
    int in_band;
    int row;
    const int batch = by_matrix.divmod(in_matrix, index);
    const int band = by_band.divmod(in_band, in_matrix);
    const int col = (band < whole_bands ? by_height[0] : by_height[1]).divmod(row, in_band);
    return {batch, (band * by_height[0].divisor + row) * tile_tokens, col * tile_cols};
  }
};

}  // namespace blockscale::gpu

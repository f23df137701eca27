// Which tile of which matrix a block works on.
#pragma once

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
  unsigned token_tiles;
  unsigned col_tiles;
  unsigned band;
  int tile_tokens;
  int tile_cols;

  __device__ Tile tile(unsigned index) const {
    const unsigned in_matrix = index % (token_tiles * col_tiles);
    const unsigned band_start = in_matrix / (band * col_tiles) * band;
    const unsigned in_band = in_matrix - band_start * col_tiles;
    const unsigned height = min(band, token_tiles - band_start);
    return {static_cast<int>(index / (token_tiles * col_tiles)),
            static_cast<int>(band_start + in_band % height) * tile_tokens,
            static_cast<int>(in_band / height) * tile_cols};
  }
};

}  // namespace blockscale::gpu

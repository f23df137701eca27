// What each instruction set provides. The code is in cpu/simd, and each file in cpu/isa compiles it for one target.
#pragma once

#include <span>

#include "core/problem.h"
#include "cpu/reference.h"

namespace blockscale::cpu {

/// The rows of w, and so the columns of the output, that one task multiplies.
constexpr int kTileCols = 64;

/// Up to this many rows of x, w is decoded into registers. With more it goes through a panel in the first cache.
constexpr int kStreamTokens = 4;

/// A kernel may read the values of this many tokens at once, even past the last.
constexpr int kMostGroupTokens = 16;

/// Rows of x, called tokens, as one arithmetic reads them. They are cut into chunks as wide as an atom, and
/// zero-padded.
struct PackedRows {
  int64_t tokens = 0;
  std::byte* values = nullptr;  ///< as [chunk][token][column]
  float* scales = nullptr;      ///< as [chunk][token][block]; null if the values have them
  int blocks = 1;               ///< scales in a chunk: as many as x has, or twice that
  uint8_t* doubts = nullptr;    ///< for each token
};

/// Some tokens times up to `kTileCols` rows of w.
struct Tile {
  const WeightMatrix* w;
  int64_t batch;  ///< of w
  Range cols;
  PackedRows x;
  Range tokens;
  float* sums;              ///< as [token][kTileCols]
  float* carried;           ///< as much room again
  uint8_t* doubts;          ///< for each of `kTileCols` rows of w
  bool is_batch_invariant;  ///< it takes the loop for many tokens, however few it has
};

/// One arithmetic.
struct Multiplier {
  int value_bytes;
  /// Packs the row of x at `from` as one token.
  void (*pack)(const Problem& problem, Position from, const PackedRows& to, int64_t token);
  /// Writes the tile's sums and doubts.
  void (*multiply)(const Tile& tile);
};

/// The most columns that a conversion takes at a time.
constexpr int kRunCols = 512;

inline int run_length(Shape shape, Position at) {
  return static_cast<int>(std::min<int64_t>(kRunCols, shape.cols - at.col));
}

/// Each takes a run of up to `kRunCols` columns, from a multiple of that, and ends with the row.
struct Converters {
  /// Of all the rows of the blocks that start at `at`.
  void (*quantize)(const Floats& input, const QuantizedMatrix& q, Rounding rounding, Position at);
  void (*dequantize)(const QuantizedMatrix& q, const Matrix& out, Position at);
  float (*finite_peak)(const Floats& input, Position at);
  void (*combine)(const Routing& routing, const Matrix& sorted, const Matrix& out, Position at);
  /// Turns a tile's sums into outputs.
  void (*finish)(const Output& output, const Region& region, const float* sums);
  /// Takes one row of up to `kAtomCols` columns through an ending. `gate` and `values` have that many.
  void (*end)(const Ending& ending, int64_t row, const float* gate, float* values);
};

struct Kernels {
  std::string_view name;
  const Converters* converters;
  const Multiplier* fp32;
  const Multiplier* bf16;    ///< may be null
  const Multiplier* int8;    ///< may be null
  bool streams_bf16 = true;  ///< whether `bf16` beats `fp32` with few rows too
};

extern const Kernels kPortable;
#ifdef __x86_64__
extern const Kernels kAvx2;
extern const Kernels kAvx512;
extern const Kernels kAvx512Vnni;
extern const Kernels kAvx512Bf16;
extern const Kernels kAmx;
extern const Converters kAvx512Converters;
extern const Multiplier kAvx512Fp32;
extern const Multiplier kAvx512VnniInt8;
#endif

/// Those that this CPU can run, the default first. The variable `BLOCKSCALE_CPU` leaves out those before the one that
/// it names.
std::span<const Kernels* const> usable_kernels();

}  // namespace blockscale::cpu

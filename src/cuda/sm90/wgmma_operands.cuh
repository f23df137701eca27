// How the loaders of the wgmma kernel find an operand's codes and scales, whichever side of the MMA it is on.
#pragma once

#include <cutlass/fast_math.h>

#include "cuda/kernels.h"
#include "cuda/scheduler.cuh"
#include "cuda/sm90/async.cuh"

namespace blockscale::gpu {

/// TMA's view of an operand: a box is some rows of one chunk, or of one slab if the values are 16-bit.
struct Boxes {
  CUtensorMap map;
  int2 step;         ///< from a box to the next along K; an operand in atoms moves in y
  int batch_stride;  ///< in matrices or strips; zero if the batch shares one matrix

  /// The first box of some rows, and the box that is `boxes` further along K.
  __device__ int3 at(int batch, int row) const {
    return step.y == 0 ? int3{0, row, batch * batch_stride} : int3{0, 0, batch * batch_stride + (row >> 4)};
  }
  __device__ int3 along(int3 first, int boxes) const { return {boxes * step.x, first.y + boxes * step.y, first.z}; }

  static Boxes of(const Matrix& x, int rows, int box_bytes = 128) {
    return of_rows(x.data, size_of(x.dtype), x.shape, x.strides, rows, box_bytes);
  }
  static Boxes of(const QuantizedMatrix& q, int rows) { return of_rows(q.codes, 1, q.shape, q.code_strides, rows); }
  static Boxes of(const FoldedMatrix& x, int rows) {
    return of_rows(x.codes, 1, {x.shape.batch, x.shape.rows, x.pitch()}, {x.shape.rows * x.pitch(), x.pitch(), 1},
                   rows);
  }

  /// Takes the first `bytes` of each atom. A box is at most 256 elements of 8 bytes wide.
  static Boxes of(const PreparedMatrix& w, int rows, int bytes) {
    const int parts = ceil_div(bytes, 2048);
    const int part_words = bytes / parts / 8;
    return {encode({w.atoms,
                    8,
                    {part_words, w.layout.chunks * parts, w.shape.batch * w.layout.strips},
                    {w.layout.atom_bytes / parts, w.layout.strip_bytes()},
                    {part_words, parts, rows / kStripRows}}),
            {0, parts},
            w.shape.batch > 1 ? w.layout.strips : 0};
  }

  /// The same in pairs of strips that come from the two halves of a matrix by turns. The last axis
  /// counts such pairs.
  static Boxes of_halves(const PreparedMatrix& w, int rows, int bytes) {
    const int parts = ceil_div(bytes, 2048);
    const int part_words = bytes / parts / 8;
    const int half = w.layout.strips / 2;
    const int64_t strip = w.layout.strip_bytes();
    return {encode({w.atoms,
                    8,
                    {part_words, w.layout.chunks * parts, 2, 2, w.shape.batch * half - half / 2},
                    {w.layout.atom_bytes / parts, strip, half * strip, 2 * strip},
                    {part_words, parts, 2, 2, rows / kGroupRows}}),
            {0, parts},
            w.shape.batch > 1 ? w.layout.strips : 0};
  }

  /// The same for standard codes. The last two axes count such pairs, and matrices.
  static Boxes of_halves(const QuantizedMatrix& w, int rows) {
    constexpr int kPair = 2 * kStripRows;
    const int64_t half = w.shape.rows / 2;
    const Strides& strides = w.code_strides;
    return {encode({w.codes,
                    1,
                    {w.shape.cols, kPair, 2, half / kPair, w.shape.batch},
                    {strides.row, half * strides.row, kPair * strides.row, strides.batch},
                    {kAtomCols, kPair, 2, rows / kGroupRows, 1},
                    kAtomCols}),
            {kAtomCols, 0},
            w.shape.batch > 1 ? 1 : 0};
  }

 private:
  static Boxes of_rows(const void* data, int bytes, Shape shape, Strides strides, int rows, int box_bytes = 128) {
    return {encode({data,
                    bytes,
                    {shape.cols, shape.rows, shape.batch},
                    {strides.row * bytes, strides.batch * bytes},
                    {box_bytes / bytes, rows, 1},
                    box_bytes}),
            {box_bytes / bytes, 0},
            shape.batch > 1 ? 1 : 0};
  }
};

/// What one block loads of a tile's rows.
struct BoxOfTile {
  const CUtensorMap& map;
  int first_row;  ///< of the tile
  int rows;
};

/// Shorter boxes for the last tile of a dense operand in rows, because TMA takes several times as long to fill a row
/// past the end with zeros as to load one. The rest of a stage keeps what it held, and those sums are dropped.
struct Edge {
  CUtensorMap map;
  int first_row = INT32_MAX;
  int rows = 0;  ///< of a box

  /// `blocks` each load one box of a tile. In a pair, the second block's tile `may_be_empty`.
  template <class Operand>
  static Edge of(const Operand& operand, int tile_rows, int blocks, bool may_be_empty) {
    constexpr int kSwizzleRows = 8;
    constexpr int kLeastRowsSaved = 24;
    const int left = static_cast<int>(operand.shape.rows % tile_rows);
    const int rows = round_up(std::max(ceil_div(left, blocks), 1), kSwizzleRows);
    const bool has_empty_tile = may_be_empty && ceil_div(operand.shape.rows, tile_rows) % 2 != 0;
    if (!has_empty_tile && (left == 0 || tile_rows - blocks * rows < kLeastRowsSaved)) return {};
    return {Boxes::of(operand, rows).map, static_cast<int>(operand.shape.rows) - left, rows};
  }
  /// Atoms past the end cost nothing to speak of.
  static Edge of(const PreparedMatrix& /*operand*/, int /*tile_rows*/, int /*blocks*/, bool /*may_be_empty*/) {
    return {};
  }

  __device__ BoxOfTile box(const CUtensorMap& whole_map, int first, int whole_rows) const {
    const bool is_edge = first >= first_row;
    return {is_edge ? map : whole_map, min(first, first_row), is_edge ? rows : whole_rows};
  }
};

/// The `ScaleRecord`s of a folded operand.
struct Records {
  const uint8_t* data = nullptr;
  cutlass::FastDivmod by_tile;
  int last_tile = 0;
  int batch_tiles = 0;  ///< zero if the batch shares one matrix
  int chunks = 0;

  static Records of(const FoldedMatrix& x) {
    const int tiles = static_cast<int>(x.tiles());
    return {x.records, cutlass::FastDivmod(x.tile_tokens), tiles - 1, x.shape.batch > 1 ? tiles : 0, x.chunks()};
  }

  /// The second tile of a pair may lie past the last.
  __device__ const uint8_t* at(int batch, int row, int chunk) const {
    return of_tile(int64_t{batch} * batch_tiles + min(by_tile.div(row), last_tile), chunk);
  }

  __device__ const uint8_t* of_tile(int64_t tile, int chunk) const {
    return data + (tile * chunks + chunk) * ScaleRecord::bytes(by_tile.divisor);
  }
};

/// The fp32 scales of blockwise FP8, with any strides that leave the rows of a tile within 2^31 of each other.
struct StridedScales {
  const float* data = nullptr;
  Strides strides;
  int row_shift = 0;
  int last_row = 0;
  int in_strip = 0;  ///< the bits of a row that number its scale within an atom

  static StridedScales of(const QuantizedMatrix& q) {
    return of(q.scales, q.shape, q.scale_strides, block_rows(q.format) > 1 ? 7 : 0);
  }

  static StridedScales of(const PreparedMatrix& w) {
    const int64_t strip = w.layout.strip_bytes() / 4;
    StridedScales scales =
        of(w.atoms + kStripRows * kAtomCols, w.shape, {w.layout.strips * strip, strip, w.layout.atom_bytes / 4}, 4);
    scales.in_strip = block_rows(w.format) > 1 ? 0 : kStripRows - 1;
    return scales;
  }

 private:
  static StridedScales of(const void* data, Shape shape, Strides strides, int row_shift) {
    if (shape.batch == 1) strides.batch = 0;
    return {static_cast<const float*>(data), strides, row_shift, static_cast<int>(shape.rows) - 1};
  }
};

/// A warp's copying of up to `Count` scales for each chunk of a tile.
template <int Count>
class ScaleGather {
 public:
  /// The scales are those of every `row_step`th row. A row past the last takes that one's. With `gate_rows`, the rows
  /// are those of a gated tile.
  __device__ ScaleGather(const StridedScales& scales, int batch, int first_row, int last_row, int row_step, int chunk,
                         int lane, int gate_rows = 0)
      : step_(scales.strides.col), lane_(lane) {
    if constexpr (Count > 0) {
      const auto block_of = [&](int row) { return min(row, last_row) >> scales.row_shift; };
      from_ = scales.data + scales.strides.offset(batch, block_of(first_row), chunk);
#pragma unroll
      for (int i = 0; i < Count; i += 32) {
        const int row = gate_rows == 0 ? first_row + (i + lane) * row_step
                                       : gated_row(2 * first_row, i / kStripRows, gate_rows) + lane;
        offsets_[i / 32] = pinned((block_of(row) - block_of(first_row)) * static_cast<int>(scales.strides.row) +
                                  (row & scales.in_strip));
      }
    }
  }

  /// Starts to copy `count` scales of the next chunk, the lane's first `to` there. Every lane arrives on `full`.
  __device__ void fetch(uint8_t* to, int count, FullBarrier& full) {
    if constexpr (Count > 0) {
#pragma unroll
      for (int i = 0; i < Count; i += 32) {
        const bool is_wanted = Count % 32 == 0 ? i < count : i + lane_ < count;
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }"
                     :
                     : "r"(cute::cast_smem_ptr_to_uint(to) + 4 * i), "l"(from_ + offsets_[i / 32]),
                       "r"(static_cast<int>(is_wanted))
                     : "memory");
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<const uint64_t*>(&full));
      from_ += step_;
    }
  }

 private:
  const float* from_ = nullptr;
  int64_t step_;
  int lane_;
  int offsets_[Count / 32 + 1];
};

}  // namespace blockscale::gpu

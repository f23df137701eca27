// How the loaders of the wgmma kernel find an operand's codes and scales, whichever side of the MMA it is on.
#pragma once

#include "cuda/kernels.h"
#include "cuda/sm90/async.cuh"

namespace blockscale::gpu {

/// TMA's view of an operand: a box is some rows of one chunk, or of one slab if the values are 16-bit.
struct Boxes {
  CUtensorMap map;
  int atom_parts;    ///< rows of the box for each atom; zero if the operand is row-major
  int batch_stride;  ///< in matrices or strips; zero if the batch shares one matrix

  __device__ int3 at(int batch, int row, int col) const {
    if (atom_parts == 0) return {col, row, batch * batch_stride};
    return {0, static_cast<int>(static_cast<unsigned>(col) / kAtomCols) * atom_parts,
            batch * batch_stride + (row >> 4)};
  }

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
            parts, w.shape.batch > 1 ? w.layout.strips : 0};
  }

 private:
  static Boxes of_rows(const void* data, int bytes, Shape shape, Strides strides, int rows, int box_bytes = 128) {
    return {encode({data,
                    bytes,
                    {shape.cols, shape.rows, shape.batch},
                    {strides.row * bytes, strides.batch * bytes},
                    {box_bytes / bytes, rows, 1},
                    box_bytes}),
            0, shape.batch > 1 ? 1 : 0};
  }
};

/// The fp32 scales of blockwise FP8, with any strides.
struct StridedScales {
  const float* data = nullptr;
  Strides strides;
  int row_shift = 0;
  int last_row = 0;

  static StridedScales of(const QuantizedMatrix& q) {
    return of(q.scales, q.shape, q.scale_strides, block_rows(q.format) > 1 ? 7 : 0);
  }
  /// Only for 128x128 blocks.
  static StridedScales of(const PreparedMatrix& w) {
    const int64_t strip = w.layout.strip_bytes() / 4;
    return of(w.atoms + kStripRows * kAtomCols, w.shape, {w.layout.strips * strip, strip, w.layout.atom_bytes / 4}, 4);
  }

  /// Starts to copy the scale of a row, or of the last row for one past it. `arrive` counts the copies.
  __device__ void fetch(int batch, int row, int chunk, void* to) const {
    const float* from = data + strides.offset(batch, 0, chunk) + (min(row, last_row) >> row_shift) * strides.row;
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(cute::cast_smem_ptr_to_uint(to)), "l"(from)
                 : "memory");
  }

  /// Run by every lane of a warp. The barrier must expect that.
  __device__ static void arrive(FullBarrier& full) {
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<const uint64_t*>(&full));
  }

 private:
  static StridedScales of(const void* data, Shape shape, Strides strides, int row_shift) {
    if (shape.batch == 1) strides.batch = 0;
    return {static_cast<const float*>(data), strides, row_shift, static_cast<int>(shape.rows) - 1};
  }
};

}  // namespace blockscale::gpu

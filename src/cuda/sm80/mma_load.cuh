// The parameters of the portable kernel, and how a warp fills its part of a stage.
#pragma once

#include "cuda/kernels.h"
#include "cuda/scheduler.cuh"
#include "cuda/sm80/mma_loop.cuh"
#include "cuda/staging.cuh"

namespace blockscale::gpu {

struct MmaParams {
  Matrix x;
  PreparedMatrix w;
  Output output;
  DeviceEnding ending;
  Scheduler scheduler;
  GroupScheduler group_scheduler;
  MmaLaunch launch;
  int warps;  ///< of a way; a power of two
  int ways;
  int terms;  ///< of x
  bool reads_w_early;
  bool is_plain;  ///< it has no ending
};

/// Copies `bytes` of 16, and zeros for the rest.
__device__ inline void copy_async(const uint8_t* to, const void* from, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(cute::cast_smem_ptr_to_uint(to)), "l"(from),
               "r"(bytes)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Least = 0, int Most = kMaxMmaStages - 2>
__device__ inline void wait_for_copies(int groups_left) {
  constexpr int kMiddle = (Least + Most) / 2;
  if constexpr (Least == Most) {
    asm volatile("cp.async.wait_group %0;" ::"n"(Most) : "memory");
  } else if (groups_left <= kMiddle) {
    wait_for_copies<Least, kMiddle>(groups_left);
  } else {
    wait_for_copies<kMiddle + 1, Most>(groups_left);
  }
}

/// Ways of several warps go in step with each other. A barrier for each would need its number in a register, and
/// racecheck cannot follow that.
__device__ inline void sync_way(int warps) { warps == 1 ? __syncwarp() : __barrier_sync(1); }

/// Goes through the chunks of a way, once for each term of x. All that can be is worked out beforehand, because the
/// warps of a way load at the same time, and the tensor cores would wait.
template <class Config>
class MmaLoader {
 public:
  using E = typename Config::E;

  /// `n` is the warp's first row of w, and `cols` are the tile's.
  __device__ MmaLoader(const MmaParams& params, Tile tile, Extent cols, int way, int warp, int n)
      : params_(params), ways_(uniform(params.ways)), chunk_(way) {
    const PreparedMatrix& w = params.w;
    const Matrix& x = params.x;
    const int lane = threadIdx.x % 32;
    const int first_chunk = cols.first / kAtomCols;
    chunks_ = uniform(cols.count > 0 ? ceil_div(cols.first + cols.count, kAtomCols) - first_chunk : 0);
    turns_ = uniform((chunks_ * params.terms - way + ways_ - 1) / ways_);
    atom_bytes_ = uniform(w.layout.atom_bytes);

    // A strip past the last repeats it. Its sums are dropped.
    const int strip = min(n / kStripRows, w.layout.strips - 1);
    strip_ = (w.shape.batch > 1 ? int64_t{tile.batch} * w.layout.strips : 0) + strip;
    has_second_ = strip + 1 < w.layout.strips;
    for (int i = 0; i < kMmaWarpStrips; ++i)
      w_[i] = pinned_global(w.atom(strip_ + (has_second_ ? i : 0), first_chunk + way) + 16 * lane);
    w_cell_ = pinned(params.launch.x_bytes + warp * kMmaWarpStrips * atom_bytes_ + 16 * lane);
    has_scales_ = pinned(Atom<E>::kCodeBytes + 16 * lane < atom_bytes_ ? 1 : 0) != 0;

    // A warp takes 8 tokens at a time. Those of each eight lanes are four apart, and so in different banks.
    const int token = 8 * warp + lane / 8 + (lane & 4);
    const int col = (first_chunk + way) * kAtomCols + lane % 4 * 8;
    x_ = pinned_global(static_cast<uint16_t*>(x.data) +
                       x.strides.offset(x.shape.batch > 1 ? tile.batch : 0, tile.first_token + token, 0) + col);
    x_cell_ = pinned(Config::x_cell(token, lane % 4));
    x_end_ = uniform(tile.count * Config::kTokenBytes);
    x_step_ = uniform(8 * params.warps);
    cols_left_ = pinned(static_cast<int>(x.shape.cols) - col);
    wrap();
  }

  __device__ int turns() const { return turns_; }
  /// Whether the first way has one more.
  __device__ bool lacks_turn() const { return turns_ * ways_ < chunks_ * params_.terms; }

  __device__ uint8_t row_state(int row) const {
    return params_.w.row_states[strip_ * kStripRows + (has_second_ ? row : row % kStripRows)];
  }

  /// Those of the tile's `cols`, counted from a chunk of the way, which then moves on.
  __device__ Extent steps_of(int& chunk, Extent cols) const {
    while (chunk >= chunks_) chunk -= chunks_;
    const Extent steps{(cols.first % kAtomCols - chunk * kAtomCols) / kStepCols, ceil_div(cols.count, kStepCols)};
    chunk += ways_;
    return steps;
  }

  __device__ __forceinline__ void load_w(const uint8_t* stage) const {
#pragma unroll
    for (int strip = 0; strip < kMmaWarpStrips; ++strip) {
#pragma unroll
      for (int offset = 0; offset <= Atom<E>::kCodeBytes; offset += 32 * 16) {
        if (offset < Atom<E>::kCodeBytes || has_scales_)
          copy_async(stage + w_cell_ + strip * atom_bytes_ + offset, w_[strip] + offset);
      }
    }
  }

  /// Tokens that the tile lacks keep what the stage held before, and their sums are dropped.
  __device__ __forceinline__ void load_x(const uint8_t* stage) const {
    const uint16_t* from = x_;
#pragma unroll 1
    for (int cell = x_cell_; cell < x_end_; cell += x_step_ * Config::kTokenBytes) {
#pragma unroll
      for (int i = 0; i < 4; ++i) copy_async(stage + (cell ^ 64 * i), from + 32 * i, 32 * i < cols_left_ ? 16 : 0);
      from += x_step_ * params_.x.strides.row;
    }
  }

  __device__ __forceinline__ void advance() {
    move(ways_, ways_);
    wrap();
  }

 private:
  __device__ void move(int w_chunks, int x_chunks) {
    chunk_ += w_chunks;
    for (const uint8_t*& from : w_) from += int64_t{w_chunks} * atom_bytes_;
    x_ += x_chunks * kAtomCols;
    cols_left_ -= x_chunks * kAtomCols;
  }

  /// To the next term.
  __device__ void wrap() {
#pragma unroll 1
    while (chunk_ >= chunks_ && chunks_ > 0) [[unlikely]]
      move(-chunks_, params_.w.layout.chunks - chunks_);
  }

  const MmaParams& params_;
  int ways_;
  int chunk_;  ///< counts from the tile's first
  int chunks_;
  int turns_;
  int atom_bytes_;
  int64_t strip_;
  bool has_second_;
  bool has_scales_;
  const uint8_t* w_[kMmaWarpStrips];
  int w_cell_;
  const uint16_t* x_;
  int x_cell_;
  int x_end_;
  int x_step_;  ///< in tokens
  int cols_left_;
};

}  // namespace blockscale::gpu

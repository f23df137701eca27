// TMA and wgmma, for any number of tokens. The weights are the 64-row register operand, decoded on the way, and the
// tokens are the N side, read by the tensor cores from shared memory.
//
// Warp roles: each of up to four warpgroups multiplies 64 rows of w by all the tokens of the tile. After them, one
// warp loads atoms and one loads x, each into a ring of its own, so that weights can run further ahead and can start
// before the previous kernel has ended.
//
// A persistent block takes tiles in turn. Otherwise a cluster takes one tile and its blocks split K. Each stages its
// sums in its own shared memory, and then finishes some of the tokens by adding all the stagings in order.
//
// Shared memory: `WgmmaHeader` | x ring | w ring | staging, [group][token][68] floats. With one tile a block, the
// staging lies over the rings.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>

#include "cuda/epilogue.cuh"
#include "cuda/kernels.h"
#include "cuda/scheduler.cuh"
#include "cuda/sm90/wgmma_loops.cuh"

namespace blockscale::gpu {

struct WgmmaParams {
  CUtensorMap x_map;
  CUtensorMap w_map;
  Output output;
  Scheduler scheduler;
  WgmmaLaunch launch;
  PreparedLayout layout;
  const uint8_t* row_states;
  int batch_strips;  ///< zero if the batch shares one weight
  int groups;
  int split;
  int x_chunks;  ///< those of w, times the terms of x
  bool x_is_batched;
  bool reads_early;
  bool is_exact;
  int trigger;
  int prefetch;
  int stagger;
};

struct WgmmaHeader {
  RingBarriers x;
  RingBarriers w;
  Column columns[kMaxGroups * kGroupRows];
};
static_assert(sizeof(WgmmaHeader) <= kWgmmaHeaderBytes && kWgmmaHeaderBytes % 1024 == 0);

template <class Config>
class WgmmaBlock {
 public:
  using E = typename Config::E;

  __device__ WgmmaBlock(const WgmmaParams& params, uint8_t* shared)
      : params_(params),
        launch_(params.launch),
        header_(*reinterpret_cast<WgmmaHeader*>(shared)),
        x_ring_(shared + kWgmmaHeaderBytes),
        w_ring_(x_ring_ + launch_.x_stages * Config::kXStageBytes),
        rank_(cute::block_rank_in_cluster()),
        first_chunk_(params.x_chunks * rank_ / params.split),
        chunks_(params.x_chunks * (rank_ + 1) / params.split - first_chunk_) {}

  __device__ void initialize() const {
    if (threadIdx.x < 2 * kMaxStages) {
      RingBarriers& ring = threadIdx.x < kMaxStages ? header_.x : header_.w;
      ring.full[threadIdx.x % kMaxStages].init(1);
      ring.empty[threadIdx.x % kMaxStages].init(params_.groups * 4);
      cutlass::arch::fence_barrier_init();
    }
    __syncthreads();
  }

  /// Run by a warp, whose first lane does the copying. It also brings to L2 what each tile's epilogue will need.
  __device__ void load_weights(int lane) const {
    if (params_.trigger == 2) cudaTriggerProgrammaticLaunchCompletion();
    if (!params_.reads_early) cudaGridDependencySynchronize();
    const CacheHint hint = launch_.token_tiles == 1 ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    RingPosition position;
    bool first = true;
    for_each_tile([&](Tile tile) {
      for (int col = lane * 8;
           col < params_.groups * kGroupRows && tile.first_col + col < params_.output.out.shape.cols; col += 32 * 8) {
        Column::prefetch(params_.output, tile.batch, tile.first_col + col);
        if (!E::kIsNvfp4) prefetch_to_l2(params_.row_states + int64_t{first_strip(tile)} * kStripRows + col);
      }
      int chunk = first_chunk_ % params_.layout.chunks;
      if (cute::elect_one_sync())
        for (int i = 0; i < chunks_; ++i) {
          if (first && i == launch_.w_stages) {
            for (int j = 0; j < params_.prefetch && i + j < chunks_; ++j)
              prefetch_box(params_.w_map, AtomBoxes<E>::at(first_strip(tile), chunk + j));
            first = false;
          }
          FullBarrier& full = claim(header_.w, position, launch_.w_stage_bytes);
          copy_box(params_.w_map, AtomBoxes<E>::at(first_strip(tile), chunk),
                   w_ring_ + position.stage * launch_.w_stage_bytes, full, hint);
          position.advance(launch_.w_stages);
          if (++chunk == params_.layout.chunks) chunk = 0;
        }
      __syncwarp();
    });
    // From here on this block leaves the memory idle, so the next kernel may use it.
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();
  }

  /// Run by one thread.
  __device__ void load_activations() const {
    constexpr int kSlabs = Config::kXStageBytes / Config::kSlabBytes;
    cute::prefetch_tma_descriptor(&params_.x_map);
    RingPosition position;
    for_each_tile([&](Tile tile) {
      cudaGridDependencySynchronize();
      if (params_.trigger == 1) cudaTriggerProgrammaticLaunchCompletion();
      for (int col = first_chunk_ * kAtomCols; col < (first_chunk_ + chunks_) * kAtomCols;) {
        FullBarrier& full = claim(header_.x, position, Config::kXStageBytes);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab, col += Config::kSlabCols) {
          copy_box(params_.x_map, {col, tile.first_token, params_.x_is_batched ? tile.batch : 0},
                   x_ring_ + position.stage * Config::kXStageBytes + slab * Config::kSlabBytes, full,
                   CacheHint::EVICT_NORMAL);
        }
        position.advance(launch_.x_stages);
      }
    });
  }

  __device__ void multiply(int warp, int lane) const {
    RingReader w{header_.w, w_ring_ + warp * params_.layout.atom_bytes, launch_.w_stage_bytes, launch_.w_stages};
    RingReader x{header_.x, x_ring_, Config::kXStageBytes, launch_.x_stages};
    const int group = warp / 4;
    const int thread = threadIdx.x % kGroupThreads;
    bool first = true;
    for_each_tile([&](Tile tile) {
      cudaGridDependencySynchronize();
      const RowStates states = load_states(tile, warp);
      if (thread < kGroupRows) {
        const int col = group * kGroupRows + thread;
        header_.columns[col] = Column::load(params_.output, tile.batch, tile.first_col + col);
      }
      if (first && params_.stagger > 0) {
        x.acquire();
        w.acquire();
        const long long start = clock64();
        while (clock64() - start < group * params_.stagger) {
        }
        first = false;
      }

      WarpTile<Config> own;
      if (states.is_exact) [[unlikely]] {
        own.multiply_exactly(w, x, chunks_, params_.layout.scale_bytes, lane);
      } else {
        own.multiply(w, x, chunks_, params_.layout.scale_bytes, lane, states.tops);
      }
      if (states.top_is_broken) own.factor.x = __uint_as_float(kFloatNan);
      if (states.bottom_is_broken) own.factor.y = __uint_as_float(kFloatNan);

      const QuadWriter writer(params_.output, tile.batch, tile.first_col + group * kGroupRows + thread % 16 * 4,
                              header_.columns + group * kGroupRows + thread % 16 * 4);
      if (launch_.is_persistent) {
        finish_in_pieces(own, tile, warp, writer);
      } else {
        finish_whole(own, tile, warp, writer);
      }
    });
  }

 private:
  static constexpr int kPiece = Config::kPieceTokens;

  struct RowStates {
    uint32_t tops;
    bool is_exact;  ///< the same in the whole warpgroup
    bool top_is_broken;
    bool bottom_is_broken;
  };

  template <class Function>
  __device__ void for_each_tile(Function function) const {
    const Scheduler& scheduler = params_.scheduler;
    for (unsigned index = cute::cluster_id_in_grid().x; index < scheduler.tiles; index += cute::cluster_grid_dims().x) {
      function(scheduler.tile(index));
    }
  }

  __device__ int first_strip(Tile tile) const {
    return tile.batch * params_.batch_strips + tile.first_col / kStripRows;
  }

  __device__ static FullBarrier& claim(RingBarriers& ring, RingPosition position, int bytes) {
    ring.empty[position.stage].wait(position.phase ^ 1);
    ring.full[position.stage].arrive_and_expect_tx(bytes);
    return ring.full[position.stage];
  }

  /// Each lane reads two of the warpgroup's 64 rows: rows g and g + 8 of strip t.
  __device__ RowStates load_states(Tile tile, int warp) const {
    using Range = typename Config::Decode::Range;
    if constexpr (E::kIsNvfp4) return {both_halves(Range::kTop), params_.is_exact, false, false};
    const int lane = threadIdx.x % 32;
    const int strip = warp / 4 * 4 + lane % 4;
    uint32_t top = 127;
    uint32_t bottom = 127;
    if (tile.first_col / kStripRows + strip < params_.layout.strips) {
      const uint8_t* states = params_.row_states + int64_t{first_strip(tile) + strip} * kStripRows + lane / 4;
      top = states[0];
      bottom = states[8];
    }
    const auto is_wide = [](uint32_t state) {
      return state == kTooWideForBoth || (Range::kPerRow && state == kTooWideForFp16);
    };
    const bool is_exact = __any_sync(~0U, is_wide(top) || is_wide(bottom)) || params_.is_exact;
    const uint32_t own = __shfl_sync(~0U, top | bottom << 16, warp % 4, 4);
    return {Range::kPerRow ? own : both_halves(Range::kTop), is_exact, (own & 0xFFFF) == kNonFinite,
            own >> 16 == kNonFinite};
  }

  /// Writes piece `Piece` of a warp's sums, as the first tokens of `staging`.
  template <int Piece>
  __device__ static void stage(const WarpTile<Config>& own, int warp, float* staging) {
    const int lane = threadIdx.x % 32;
    float* to = staging + lane % 4 * 2 * kStagingPitch + warp % 4 * kStripRows + lane / 4;
#pragma unroll
    for (int i = 0; i < kPiece / 2; ++i) {
      to[(i / 4 * 8 + i % 2) * kStagingPitch + i / 2 % 2 * 8] =
          own.sums[Piece * kPiece / 2 + i] * (i / 2 % 2 == 0 ? own.factor.x : own.factor.y);
    }
  }

  template <class Function>
  __device__ static void for_each_piece(Function function) {
    [&]<int... Piece>(std::integer_sequence<int, Piece...>) {
      (function(std::integral_constant<int, Piece>()), ...);
    }(std::make_integer_sequence<int, Config::kTokens / kPiece>());
  }

  __device__ int end_token(Tile tile) const {
    return min(tile.first_token + Config::kTokens, static_cast<int>(params_.output.out.shape.rows));
  }

  __device__ void finish_in_pieces(const WarpTile<Config>& own, Tile tile, int warp, const QuadWriter& writer) const {
    const int thread = threadIdx.x % kGroupThreads;
    auto* staging = reinterpret_cast<float*>(w_ring_ + launch_.w_stages * launch_.w_stage_bytes) +
                    warp / 4 * kPiece * kStagingPitch;
    const float* from = staging + thread / 16 * kStagingPitch + thread % 16 * 4;
    const auto sync_group = [&] { cutlass::arch::NamedBarrier::sync(kGroupThreads, warp / 4); };
    const int end = end_token(tile);
#pragma unroll 1
    for (int piece = 0, token = tile.first_token; token < end; ++piece, token += kPiece) {
      for_each_piece([&](auto index) {
        if (index == piece) stage<index>(own, warp, staging);
      });
      sync_group();
      writer.write<kPiece / 8>(token + thread / 16, 8, end,
                               [&](int i) { return *reinterpret_cast<const float4*>(from + i * 8 * kStagingPitch); });
      sync_group();
    }
  }

  __device__ void finish_whole(const WarpTile<Config>& own, Tile tile, int warp, const QuadWriter& writer) const {
    const int thread = threadIdx.x % kGroupThreads;
    const int split = params_.split;
    auto* staging = reinterpret_cast<float*>(x_ring_) + warp / 4 * Config::kTokens * kStagingPitch;
    cutlass::arch::NamedBarrier::sync(params_.groups * kGroupThreads, kMaxGroups);
    for_each_piece([&](auto index) { stage<index>(own, warp, staging + index * kPiece * kStagingPitch); });

    const int end = end_token(tile);
    const float* from = staging + thread % 16 * 4;
    if (split == 1) {
      cutlass::arch::NamedBarrier::sync(kGroupThreads, warp / 4);
      for (int token = thread / 16; tile.first_token + token < end; token += kPiece) {
        writer.write<kPiece / 8>(tile.first_token + token, 8, end, [&](int i) {
          return *reinterpret_cast<const float4*>(from + (token + i * 8) * kStagingPitch);
        });
      }
      return;
    }

    cute::cluster_sync();
    for (int token = thread / 16 * split + rank_; tile.first_token + token < end; token += 8 * split) {
      float4 parts[kMaxSplit];
#pragma unroll
      for (int rank = 0; rank < kMaxSplit; ++rank) {
        const void* part = __cluster_map_shared_rank(from + token * kStagingPitch, rank);
        parts[rank] = rank < split ? *static_cast<const float4*>(part) : float4{};
      }
      float4 sum = parts[0];
#pragma unroll
      for (int rank = 1; rank < kMaxSplit; ++rank) {
        sum = {sum.x + parts[rank].x, sum.y + parts[rank].y, sum.z + parts[rank].z, sum.w + parts[rank].w};
      }
      writer.write<1>(tile.first_token + token, 1, end, [&](int) { return sum; });
    }
    // The others may still be reading this block's shared memory.
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  const WgmmaParams& params_;
  const WgmmaLaunch& launch_;
  WgmmaHeader& header_;
  uint8_t* x_ring_;
  uint8_t* w_ring_;
  int rank_;
  int first_chunk_;
  int chunks_;
};

template <class Config>
__global__ __launch_bounds__(Config::kMaxThreads, 1) void wgmma_kernel(const __grid_constant__ WgmmaParams params) {
  const Whereabouts self = Whereabouts::find();
  const WgmmaBlock<Config> block(params, self.shared);
  block.initialize();
  const int loader = self.warp - params.groups * 4;
  if (loader >= 0) {
    if constexpr (!Config::kIsLight) cutlass::arch::warpgroup_reg_dealloc<Config::kLoaderRegisters>();
    if (loader == 0) block.load_weights(self.lane);
    if (loader == 1 && cute::elect_one_sync()) block.load_activations();
  } else {
    if constexpr (!Config::kIsLight) cutlass::arch::warpgroup_reg_alloc<Config::kMathRegisters>();
    block.multiply(self.warp, self.lane);
  }
}

template <class Config>
void launch_wgmma(const Multiplication& job, Stream stream) {
  const auto& w = std::get<PreparedMatrix>(job.w);
  const Matrix& x = job.x;
  const Algorithm& algorithm = job.algorithm;
  const WgmmaLaunch shape = wgmma_launch(job.work, algorithm, *job.gpu);
  // A token is about four times the bytes of a row of w, so this band makes a wave of tiles about square in bytes.
  const int band = ceil_div(shape.token_tiles, ceil_div(job.work.m, algorithm.knob[1] ? algorithm.knob[1] : 1280));
  const WgmmaParams params{
      .x_map = encode({x.data,
                       2,
                       {x.shape.cols, x.shape.rows, x.shape.batch},
                       {x.strides.row * 2, x.strides.batch * 2},
                       {Config::kSlabCols, Config::kTokens, 1},
                       true}),
      .w_map = AtomBoxes<typename Config::E>::map(w, algorithm.groups * kGroupRows / kStripRows),
      .output = job.output,
      .scheduler = {static_cast<unsigned>(shape.tiles), static_cast<unsigned>(shape.token_tiles),
                    static_cast<unsigned>(shape.col_tiles), static_cast<unsigned>(band), Config::kTokens,
                    algorithm.groups * kGroupRows},
      .launch = shape,
      .layout = w.layout,
      .row_states = w.row_states,
      .batch_strips = w.shape.batch > 1 ? w.layout.strips : 0,
      .groups = algorithm.groups,
      .split = algorithm.split,
      .x_chunks = w.layout.chunks * job.work.terms,
      .x_is_batched = x.shape.batch > 1,
      .reads_early = job.work.is_prepared,
      .is_exact = algorithm.knob[0] == 9,
      .trigger = algorithm.knob[0],
      .prefetch = algorithm.knob[3],
      .stagger = algorithm.knob[2],
  };
  const dim3 threads(algorithm.groups * kGroupThreads + Config::kLoaderThreads);
  launch<wgmma_kernel<Config>>({dim3(shape.blocks), threads, shape.shared_bytes, algorithm.split}, params, stream);
}

}  // namespace blockscale::gpu

// What all the warps of a block of the wgmma kernel share.
//
// Shared memory: `WgmmaHeader` | x ring | w ring | for FP8, a `ScaleRecord` for each stage of x.
#pragma once

#include "cuda/epilogue.cuh"
#include "cuda/sm90/wgmma_params.cuh"
#include "cuda/sm90/wgmma_tile.cuh"

namespace blockscale::gpu {

struct WgmmaHeader {
  RingBarriers x;
  RingBarriers w;
  FullBarrier arrived[kMaxGroups * 4];
  EmptyBarrier other_is_ready[2];  ///< in a pair; they are used in turn, because the other may be one stage ahead
  Column columns[kMaxGroups * kGroupRows];
  float token_scales[kWgmmaTokens.back()];  ///< for an exchange; the loader of x writes them
  int3 output_boxes[kMaxStages];            ///< where each lent stage goes
  int previous_has_ended;  ///< read and written with atomics: as a barrier it makes the narrow tiles spill
};

/// With groups, the multiplying warps work out this many of the block's tiles at a time.
constexpr int kListedTiles = 128;

struct GroupedWgmmaHeader : WgmmaHeader {
  Tile tiles[kListedTiles];
  int output_rows[kMaxStages];  ///< of the group, in each lent stage
};

template <class Config>
using PlainParamsOf = std::conditional_t<Config::kIsGrouped, GroupedWgmmaParams, WgmmaParams>;
template <class Config>
using ParamsOf = std::conditional_t<Config::kIsFused, Fused<PlainParamsOf<Config>>, PlainParamsOf<Config>>;

/// One past the last of the output's rows that a tile may write.
template <class Config>
__device__ inline int token_end(const Output& output, Tile tile) {
  return Config::kRagged == Ragged::kTokens ? tile.first_token + tile.count : static_cast<int>(output.out.shape.rows);
}

template <class Config>
struct WgmmaBlock {
  using Header = std::conditional_t<Config::kIsGrouped, GroupedWgmmaHeader, WgmmaHeader>;
  static constexpr int kHeaderBytes = Config::kShape.header_bytes();
  static_assert(sizeof(Header) <= kHeaderBytes && kHeaderBytes % 1024 == 0);

  const ParamsOf<Config>& params;
  Header& header;
  Ring x;
  Ring w;
  uint8_t* records;
  int first_chunk;
  int chunks;

  __device__ WgmmaBlock(const ParamsOf<Config>& params, uint8_t* shared)
      : params(params),
        header(*reinterpret_cast<Header*>(shared)),
        x{header.x, shared + kHeaderBytes, Config::kXStageBytes, params.launch.x_stages},
        w{Config::kHasOneRing ? header.x : header.w, x.data + x.stages * x.stage_bytes, params.launch.w_stage_bytes,
          params.launch.w_stages},
        records(w.data + w.stages * w.stage_bytes) {
    const unsigned rank = is_pair() ? 0 : cute::block_rank_in_cluster();
    first_chunk = params.by_split.div(params.x_chunks * rank);
    chunks = params.by_split.div(params.x_chunks * (rank + 1)) - first_chunk;
  }

  /// Run by the multiplying warps, while the loaders work out their first tile.
  __device__ void initialize(int warp) {
    if (cute::elect_one_sync()) {
      const int warps = params.groups * params.ways * 4;
      header.arrived[warp].init(1);
      if (is_pair() && warp < 2) header.other_is_ready[warp].init(1);
      // Every lane of a loader that gathers scales arrives, and one of them once more.
      constexpr int kWWriters = Config::kGathersW ? 33 : 1;
      constexpr int kXWriters = (Config::kGatheredTokens > 0 ? 33 : 1) + (Config::kHasOneRing ? kWWriters : 0);
      const int readers = params.groups * 4 * Config::kWarpArrivals;
      if (!Config::kHasOneRing) header.w.initialize(warp, warps, w.stages, kWWriters, readers);
      header.x.initialize(warps - 1 - warp, warps, x.stages, kXWriters, readers);
      if (warp == 0) header.previous_has_ended = 0;
    }
  }

  /// Run once by every warp, before it uses a barrier.
  __device__ void join() const {
    __barrier_sync(kJoinBarrier);  // The form that warps may reach from different places.
    if (is_pair()) {
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
  }

  __device__ static int math_threads() { return blockDim.x - Config::kLoaderThreads; }
  __device__ bool is_pair() const {
    return Config::kIsFp8 && !Config::kIsLight && Config::kRagged != Ragged::kTokens && params.is_pair;
  }

  /// Run by a warp. `function` is also told whether a tile is the first, and the last. It must call `begin`.
  template <bool Multiplies, class Function>
  __device__ __forceinline__ void for_each_tile(Function function) const {
    if constexpr (Config::kIsGrouped) {
      for_each_listed_tile<Multiplies>(function);
    } else {
      for_each_dense_tile(function);
    }
  }

  /// Without groups a warp joins as late as it can, once it has worked out its first tile.
  __device__ void begin(bool is_first) const {
    if (!Config::kIsGrouped && is_first) join();
  }

  /// Zero unless the output is gated.
  __device__ int gate_rows() const {
    if constexpr (Config::kMayGate) return params.gate_rows;
    return 0;
  }

  /// The first row of w in a strip of a tile.
  __device__ int row_of(Tile tile, int strip) const {
    return gate_rows() == 0 ? tile.first_col + strip * kStripRows : gated_row(tile.first_col, strip, gate_rows());
  }
  __device__ int strip_of(Tile tile, int strip) const {
    return Config::kMayGate ? row_of(tile, strip) >> 4 : tile.first_col / kStripRows + strip;
  }
  __device__ bool has_strip(Tile tile, int strip) const { return strip_of(tile, strip) < params.layout.strips; }
  __device__ const uint8_t* states_of(Tile tile, int strip) const {
    return params.row_states + int64_t{tile.batch * params.w.batch_stride + strip_of(tile, strip)} * kStripRows;
  }

 private:
  template <class Function>
  __device__ __forceinline__ void for_each_dense_tile(Function function) const {
    const Scheduler& scheduler = params.scheduler;
#pragma unroll 1
    for (unsigned index = cute::cluster_id_in_grid().x; index < scheduler.tiles; index += cute::cluster_grid_dims().x) {
      const Tile tile = scheduler.tile(index);
      const int own = is_pair() ? cute::block_rank_in_cluster() * params.groups * kGroupRows : 0;
      function(Tile{uniform(tile.batch), uniform(tile.first_token), uniform(tile.first_col + own)},
               index < cute::cluster_grid_dims().x, index + cute::cluster_grid_dims().x >= scheduler.tiles);
    }
  }

  template <bool Multiplies, class Function>
  __device__ __forceinline__ void for_each_listed_tile(Function function) const {
    const auto meet = [] { __barrier_sync_count(kListBarrier, math_threads() + 64); };
#pragma unroll 1
    for (unsigned turn = 0;; ++turn) {
      const unsigned entry = turn % kListedTiles;
      if (entry == 0) [[unlikely]] {
        if (turn > 0) meet();
        if (Multiplies) list_tiles(turn);
        turn > 0 ? meet() : join();
      }
      const Tile tile = header.tiles[entry];
      if (uniform(tile.batch) < 0) return;
      function(Tile{uniform(tile.batch), uniform(tile.first_token), uniform(tile.first_col), uniform(tile.count),
                    uniform(tile.number), tile.is_only, tile.is_invalid},
               turn == 0, entry + 1 < kListedTiles && header.tiles[entry + 1].batch < 0);
    }
  }

  /// A pair deals a group's rows out evenly, so that it ends sooner if each block has only one warpgroup's.
  __device__ Tile own_half(Tile tile) const {
    const bool has_ragged_rows = Config::kRagged == Ragged::kRows;
    const int first =
        has_ragged_rows ? min(round_up(ceil_div(tile.count, 2), kGroupRows), tile.count) : params.groups * kGroupRows;
    const bool is_second = cute::block_rank_in_cluster() != 0;
    if (is_second) tile.first_col += first;
    if (has_ragged_rows) tile.count = is_second ? tile.count - first : first;
    return tile;
  }

  __device__ __forceinline__ void list_tiles(unsigned first_turn) const {
    const GroupScheduler& scheduler = params.group_scheduler;
    const Groups& groups = scheduler.tiling.groups;
    if (blockIdx.x == 0 && 8 * threadIdx.x < groups.count)
      prefetch_to_l2(groups.bounds.from(groups.first + 8 * threadIdx.x).data);
    fetch_constants(scheduler);
    // The fence drops what L1 may hold of older bounds.
    params.reads_bounds_early ? __threadfence() : wait_for_previous();
    GroupWalker walker(scheduler.tiling);
#pragma unroll 1
    for (unsigned entry = uniform(threadIdx.x / 32); entry < kListedTiles; entry += math_threads() / 32) {
      const unsigned index = cute::cluster_id_in_grid().x + (first_turn + entry) * cute::cluster_grid_dims().x;
      Tile tile = Config::kRagged == Ragged::kChunks ? scheduler.along_k(params.scheduler, index)
                                                     : scheduler.of_rows(walker, index);
      if (is_pair()) tile = own_half(tile);
      if (threadIdx.x % 32 == 0) header.tiles[entry] = tile;
      if (uniform(tile.batch) < 0) return;
    }
  }
};

}  // namespace blockscale::gpu

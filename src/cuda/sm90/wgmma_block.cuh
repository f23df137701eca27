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
static_assert(sizeof(WgmmaHeader) <= kWgmmaHeaderBytes && kWgmmaHeaderBytes % 1024 == 0);

template <class Config>
struct WgmmaBlock {
  const WgmmaParams& params;
  WgmmaHeader& header;
  Ring x;
  Ring w;
  uint8_t* records;
  int first_chunk;
  int chunks;

  __device__ WgmmaBlock(const WgmmaParams& params, uint8_t* shared)
      : params(params),
        header(*reinterpret_cast<WgmmaHeader*>(shared)),
        x{header.x, shared + kWgmmaHeaderBytes, Config::kXStageBytes, params.launch.x_stages},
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
  __device__ bool is_pair() const { return Config::kIsFp8 && !Config::kIsLight && params.is_pair; }

  /// Run by a warp. `function` is also told whether a tile is the first, and the last.
  template <class Function>
  __device__ void for_each_tile(Function function) const {
    const Scheduler& scheduler = params.scheduler;
#pragma unroll 1
    for (unsigned index = cute::cluster_id_in_grid().x; index < scheduler.tiles; index += cute::cluster_grid_dims().x) {
      const Tile tile = scheduler.tile(index);
      const int own = is_pair() ? cute::block_rank_in_cluster() * params.groups * kGroupRows : 0;
      function(Tile{uniform(tile.batch), uniform(tile.first_token), uniform(tile.first_col + own)},
               index < cute::cluster_grid_dims().x, index + cute::cluster_grid_dims().x >= scheduler.tiles);
    }
  }

  __device__ bool has_strip(Tile tile, int strip) const {
    return tile.first_col / kStripRows + strip < params.layout.strips;
  }
  __device__ const uint8_t* states_of(Tile tile, int strip) const {
    return params.row_states +
           int64_t{tile.batch * params.w.batch_stride + tile.first_col / kStripRows + strip} * kStripRows;
  }
};

}  // namespace blockscale::gpu

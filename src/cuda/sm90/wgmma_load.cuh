// What the two loading warps of the wgmma kernel share. Beside the multiplying warps an instruction takes them about
// six clocks, and takes time from those, so all that can be is worked out once for each tile.
#pragma once

#include "cuda/sm90/wgmma_block.cuh"

namespace blockscale::gpu {

/// Run by one loader at least.
template <class Config>
__device__ __forceinline__ void wait_for_previous_kernel(const WgmmaBlock<Config>& block, bool is_last_tile, int lane) {
  wait_for_previous();
  if (lane == 0) atomicExch(&block.header.previous_has_ended, 1);
  // The loader of w may already have made its last request.
  const bool has_one_tile =
      Config::kIsGrouped ? is_last_tile : cute::cluster_grid_dims().x >= block.params.scheduler.tiles;
  if (has_one_tile && block.chunks <= block.w.stages + block.params.launch.lead) let_next_start();
}

/// Run by a loader, for a stage that is lent for the output.
template <bool Gathers>
__device__ inline void arrive_with_nothing(FullBarrier& full) {
  if (cute::elect_one_sync()) full.arrive();
  if (Gathers) full.arrive();
}

}  // namespace blockscale::gpu

// Cuts each group into tiles and numbers them all in order, on the device. A whole warp must call these.
#pragma once

#include <cutlass/fast_math.h>

#include "core/groups.h"
#include "cuda/runtime.h"
#include "cuda/warp.cuh"

namespace blockscale::gpu {

struct GroupTiling {
  Groups groups;
  cutlass::FastDivmod by_size;
  unsigned most_tiles;
  bool needs_packed_tiles;

  static GroupTiling of(const Groups& groups, int size, GroupUse use = GroupUse::kView) {
    return {groups, cutlass::FastDivmod(size), static_cast<unsigned>(groups.most_tiles(size)),
            use == GroupUse::kPackedView};
  }

  /// For `for_each_group_tile`, with `across` blocks to a tile. Bounds may allow far more tiles than there are, so the
  /// blocks fill the GPU a few times and then loop.
  Grid grid(int64_t across, dim3 threads, int shared_bytes = 0) const {
    const bool is_masked = groups.arrangement == Arrangement::kCounts;
    const int64_t wanted = int64_t{current_gpu().sms} * (is_masked ? 4096 : 8192) / (threads.x * threads.y);
    return {dim3(across, std::min<int64_t>({most_tiles, ceil_div(wanted, across), 65535})), threads, shared_bytes};
  }
};

/// The tiles of 128 that the groups before `matrix` fill, those before a slice included.
__device__ inline int packed_tiles_before(const Groups& groups, int matrix) {
  unsigned tiles = 0;
#pragma unroll 4
  for (int other = threadIdx.x % 32 - groups.first; other < matrix; other += 32)
    tiles += ceil_div<unsigned>(groups.extent(other).count, kScaleTileRows);
  return static_cast<int>(__reduce_add_sync(~0U, tiles) & INT32_MAX);
}

struct GroupTile {
  Group group;
  int tile = 0;   ///< within the group
  int tiles = 0;  ///< of the group; zero if there is no such tile

  /// The tile's rows within the group, if those are dealt out evenly in runs of `granule`.
  __device__ Extent even_share(unsigned granule) const {
    const unsigned runs = ceil_div<unsigned>(group.extent.count, granule);
    const unsigned each = runs / tiles;
    const unsigned extra = runs - each * tiles;
    const int first = (tile * each + min(tile, extra)) * granule;
    return {first, min(static_cast<int>((each + (tile < extra ? 1 : 0)) * granule), group.extent.count - first)};
  }
};

/// Finds tiles by rising number. Bad bounds can make its sums wrap, but what it returns is always a part of a group.
class GroupWalker {
 public:
  __device__ explicit GroupWalker(const GroupTiling& tiling) : tiling_(tiling) {}

  __device__ GroupTile find(unsigned number) {
    const Groups& groups = tiling_.groups;
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (; first_ < groups.count && number < tiling_.most_tiles; first_ += 32 * kPerLane) {
      Extent extents[kPerLane];
#pragma unroll
      for (int i = 0; i < kPerLane; ++i)
        extents[i] = groups.extent(min(first_ + kPerLane * lane + i, groups.count - 1));
      unsigned tiles[kPerLane];
      unsigned own = 0;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const bool exists = first_ + kPerLane * lane + i < groups.count;
        own += tiles[i] = exists ? tiling_.by_size.div(extents[i].count + tiling_.by_size.divisor - 1) : 0;
      }
      const unsigned end = running_sum(own);

      GroupTile found;
      unsigned left = number - before_ - (end - own);
#pragma unroll
      for (int i = 0; i < kPerLane; left -= tiles[i++]) {
        if (left < tiles[i])
          found = {{.matrix = first_ + kPerLane * lane + i, .extent = extents[i]}, int(left), int(tiles[i])};
      }
      if (const unsigned holders = __ballot_sync(~0U, found.tiles != 0); holders != 0) {
        const auto shared = [holder = __ffs(holders) - 1](int value) { return __shfl_sync(~0U, value, holder); };
        const int matrix = shared(found.group.matrix);
        const Extent extent{shared(found.group.extent.first), shared(found.group.extent.count)};
        return {groups.group(matrix, extent, tiling_.needs_packed_tiles ? packed_tiles_before(groups, matrix) : 0),
                shared(found.tile), shared(found.tiles)};
      }
      before_ += __shfl_sync(~0U, end, 31);
    }
    return {};
  }

 private:
  static constexpr int kPerLane = 4;

  const GroupTiling& tiling_;
  int first_ = 0;        ///< of the groups in hand
  unsigned before_ = 0;  ///< the tiles before those
};

constexpr int kMostPassWarps = 16;

/// The body of a pass over groups: calls `function(tile, number)` for the block's tiles. It lets the next kernel start
/// only once the previous one has ended, so the next may read the bounds at once.
template <class Params, class Function>
__device__ __forceinline__ void for_each_group_tile(const Params& params, Function function) {
  const GroupTiling& tiling = params.groups;
  fetch_constants(params);
  wait_for_previous();
  let_next_start();
  __shared__ alignas(GroupTile) char storage[kMostPassWarps * sizeof(GroupTile)];
  auto* const list = reinterpret_cast<GroupTile*>(storage);
  const unsigned warps = blockDim.x * blockDim.y / 32;
  const unsigned warp = (threadIdx.y * blockDim.x + threadIdx.x) / 32;
  unsigned entry = warps;
#pragma unroll 1
  for (unsigned number = blockIdx.y;; number += gridDim.y, ++entry) {
    if (number != blockIdx.y) __syncthreads();
    if (entry == warps) {
      // Each warp finds one of the next tiles.
      const GroupTile found = GroupWalker(tiling).find(number + warp * gridDim.y);
      if (threadIdx.x % 32 == 0) list[warp] = found;
      __syncthreads();
      entry = 0;
    }
    const GroupTile tile = list[entry];
    if (tile.tiles == 0) return;
    function(tile, number);
  }
}

}  // namespace blockscale::gpu

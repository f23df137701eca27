// The kernel that the conversions share. A block copies a tile of the input into shared memory, which keeps many bytes
// in flight with few registers. Then it makes passes down the tile, in each of which a thread converts one segment.
//
// A `Source` turns the tile into an item for each segment, and a `Sink` stores the items. Each has a type `Shared` and
// a `begin`, which runs before the block waits for the tile. Threads past the edges get items too, made from zeros, so
// that both sides may shuffle. With groups, a tile lies in one group, and sees what `of_group` returns of each side.
#pragma once

#include <bit>

#include "core/segment.h"
#include "cuda/groups.cuh"
#include "cuda/warp.cuh"

namespace blockscale::gpu::convert {

constexpr int kThreads = 256;
constexpr int kMaxPasses = 4;
constexpr int kSquare = 128;  ///< the side of a square tile, and the most rows of any

/// What a source asks of its tiles.
struct TileNeeds {
  int segment_bytes;     ///< of shared memory
  bool is_square;        ///< else any shape will do
  bool has_fixed_bytes;  ///< whether a square tile takes all its memory, however few rows the matrix has
};

struct Tiling {
  int rows;  ///< of a matrix
  int cols;
  int width_shift;  ///< log2 of the segments across a tile
  int passes;
  int row_tiles;
  bool is_resident;  ///< whether all the blocks run at once, and leave room for the next kernel's
  int first_row_tile = 0;
  int first_batch = 0;
  Indices end{};  ///< if it has data, where the rows in use end

  BLOCKSCALE_HD int pass_rows() const { return kThreads >> width_shift; }
  BLOCKSCALE_HD int tile_rows() const { return pass_rows() * passes; }
  BLOCKSCALE_HD int tile_cols() const { return kSegment << width_shift; }
};

/// One segment of a tile.
struct Place {
  Position at;
  int row;    ///< within the tile
  int index;  ///< within the tile, counting along its rows
  bool is_inside;
};

/// A block's part of the matrix, and the column of segments that this thread has in it.
struct Tile {
  const Tiling& tiling;
  uint8_t* bytes;  ///< in shared memory
  unsigned batch = tiling.first_batch + blockIdx.z;
  unsigned row_tile = tiling.first_row_tile + blockIdx.y;
  unsigned col_tile = blockIdx.x;
  unsigned col_tiles = gridDim.x;
  unsigned first_row = row_tile * tiling.tile_rows();
  unsigned first_segment = col_tile << tiling.width_shift;
  int rows = min(tiling.tile_rows(), tiling.rows - static_cast<int>(first_row));  ///< that are inside the matrix
  unsigned col = pinned((first_segment + (threadIdx.x & ((1 << tiling.width_shift) - 1))) * kSegment);
  int own_rows = pinned(static_cast<int>(col) < tiling.cols ? rows : 0);  ///< the same, in this thread's column

  __device__ void end_at(int end) {
    const int left = max(end, 0) - static_cast<int>(first_row);
    rows = min(rows, left);
    own_rows = min(own_rows, left);
  }

  __device__ Place place(int pass) const {
    const int index = pass * kThreads + threadIdx.x;
    const int row = index >> tiling.width_shift;
    return {{batch, first_row + row, col}, row, index, row < own_rows};
  }

  template <class Function>
  __device__ void for_each_place(Function function) const {
    const int passes = uniform(ceil_div(static_cast<unsigned>(rows << tiling.width_shift), kThreads));
    int pass = 0;
#pragma unroll 1
    do {
      function(place(pass));
    } while (++pass < passes);
  }

  /// This thread's number among all that work on the matrix, and their count.
  __device__ int64_t worker() const { return (int64_t{row_tile} * col_tiles + col_tile) * kThreads + threadIdx.x; }
  __device__ int64_t workers() const { return int64_t{tiling.row_tiles} * col_tiles * kThreads; }
};

/// The largest `value` of a block's threads. `scratch` has a word for each warp, and serves one call.
__device__ inline uint32_t block_max(uint32_t value, uint32_t* scratch) {
  const unsigned lane = threadIdx.x % 32;
  value = __reduce_max_sync(~0U, value);
  if (lane == 0) scratch[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_max_sync(~0U, lane < blockDim.x / 32 ? scratch[lane] : 0);
}

/// Waits for the kernel before. A grid that is resident lets the next one start even sooner, to load its weights.
template <class Params>
__device__ inline void join_stream(const Params& params, bool is_resident) {
  if (is_resident) let_next_start();
  fetch_constants(params);
  wait_for_previous();
  if (!is_resident) let_next_start();
}

template <class Source, class Sink>
struct Params {
  Tiling tiling;
  Source source;
  Sink sink;
};

template <class Source, class Sink>
struct GroupedParams : Params<Source, Sink> {
  GroupTiling groups;
};

/// The tile follows it.
template <class Source, class Sink>
struct alignas(128) SharedStorage {
  Source::Shared source;
  Sink::Shared sink;
};

template <class Source, class Sink>
__device__ inline auto& shared_storage() {
  extern __shared__ __align__(128) uint8_t start[];
  return *static_cast<SharedStorage<Source, Sink>*>(__cvta_shared_to_generic(uniform(__cvta_generic_to_shared(start))));
}

template <class Source, class Sink>
__device__ __forceinline__ void convert_tile(const Source& source, const Sink& sink, const Tile& tile,
                                             SharedStorage<Source, Sink>& shared) {
  source.begin(tile, shared.source);
  sink.begin(tile, shared.sink);
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  sink.drain(tile, shared.sink, source.reader(tile, shared.source));
}

template <class Source, class Sink>
__global__ __launch_bounds__(kThreads,
                             Source::kBlocksPerSm) void kernel(const __grid_constant__ Params<Source, Sink> params) {
  auto& shared = shared_storage<Source, Sink>();
  Tile tile{params.tiling, reinterpret_cast<uint8_t*>(&shared + 1)};
  join_stream(params, params.tiling.is_resident);
  if (params.tiling.end.data != nullptr) {
    tile.end_at(params.tiling.end[0]);
    if (tile.rows <= 0) return;
  }
  convert_tile(params.source, params.sink, tile, shared);
}

template <class Source, class Sink>
__global__ __launch_bounds__(
    kThreads,
    Source::kBlocksPerSm > 4
        ? Source::kBlocksPerSm - 1
        : Source::kBlocksPerSm) void grouped_kernel(const __grid_constant__ GroupedParams<Source, Sink> params) {
  auto& shared = shared_storage<Source, Sink>();
  for_each_group_tile(params, [&](const GroupTile& found, unsigned /*number*/) {
    const Group& group = found.group;
    const bool along_k = group.is_along_k;
    const unsigned own = found.tile;
    Tiling tiling = params.tiling;
    tiling.rows = along_k ? tiling.rows : group.extent.count;
    tiling.cols = along_k ? group.extent.count : tiling.cols;
    tiling.row_tiles = along_k ? tiling.row_tiles : found.tiles;
    const Tile tile{tiling,
                    reinterpret_cast<uint8_t*>(&shared + 1),
                    0,
                    along_k ? blockIdx.x : own,
                    along_k ? own : blockIdx.x,
                    along_k ? found.tiles : gridDim.x};
    convert_tile(params.source.of_group(group), params.sink.of_group(group), tile, shared);
  });
}

/// Whether a grid of this many threads runs all at once, and leaves room for the next kernel.
inline bool is_resident(int64_t threads) { return threads <= 4 * kThreads * current_gpu().sms; }

/// `group_rows` is about how many rows a tile can have.
inline Tiling choose_tiling(Shape shape, TileNeeds needs, int64_t group_rows = kSquare) {
  constexpr int kTileBytes = 32 << 10;
  constexpr int kSquareShift = std::countr_zero(unsigned{kSquare / kSegment});
  // A line of a tile is at most one copy for each thread.
  const int longest_shift = std::countr_zero(16U * kThreads / needs.segment_bytes);
  const int widest_shift = std::min(group_rows <= 2 ? 7 : group_rows <= 4 ? 6 : 5, longest_shift);
  const int sms = current_gpu().sms;
  Tiling tiling{static_cast<int>(shape.rows), static_cast<int>(shape.cols), kSquareShift, kMaxPasses};
  const auto blocks = [&] {
    return shape.batch * ceil_div(shape.rows, tiling.tile_rows()) * ceil_div(shape.cols, tiling.tile_cols());
  };
  if (!needs.is_square) {
    // Wide, unless more than an eighth of the threads would be past the end of the rows.
    const auto wastes = [&] { return round_up(shape.cols, tiling.tile_cols()) * 7 > shape.cols * 8; };
    for (tiling.width_shift = widest_shift; tiling.width_shift > kSquareShift && wastes();) --tiling.width_shift;
    tiling.passes = std::clamp(kTileBytes / (kThreads * needs.segment_bytes), 1, kMaxPasses);
    // In less than one full wave, all the blocks would load and then all convert.
    while (tiling.passes > 1 && (blocks() < 5 * sms || tiling.tile_rows() > 2 * group_rows)) tiling.passes /= 2;
  }
  if (!needs.has_fixed_bytes) tiling.passes = std::min(tiling.passes, ceil_div(tiling.rows, tiling.pass_rows()));
  tiling.row_tiles = ceil_div(tiling.rows, tiling.tile_rows());
  tiling.is_resident = is_resident(blocks() * kThreads);
  return tiling;
}

template <class Source, class Sink>
int shared_bytes_of(const Params<Source, Sink>& params) {
  return sizeof(SharedStorage<Source, Sink>) + params.tiling.passes * kThreads * params.source.needs().segment_bytes;
}

template <class Source, class Sink>
void run_on_groups(Shape shape, const Groups& groups, const Source& source, const Sink& sink, Stream stream) {
  if (shape.empty()) return;
  const bool has_offsets = groups.arrangement == Arrangement::kOffsets && groups.whole == 0;
  const Tiling tiling =
      choose_tiling(shape, source.needs(), has_offsets ? ceil_div(groups.limit, groups.count) : kSquare);
  const bool along_k = groups.are_along_k();
  const GroupedParams<Source, Sink> params{{tiling, source, sink},
                                           GroupTiling::of(groups, along_k ? tiling.tile_cols() : tiling.tile_rows(),
                                                           std::max(source.group_use(), sink.group_use()))};
  const int across = along_k ? tiling.row_tiles : ceil_div(tiling.cols, tiling.tile_cols());
  launch<grouped_kernel<Source, Sink>>(params.groups.grid(across, kThreads, shared_bytes_of(params)), params, stream);
}

/// `shape` is what the sink covers. Where the source is smaller, it reads as zero.
template <class Source, class Sink>
void run(Shape shape, const Groups& groups, const Source& source, const Sink& sink, Stream stream) {
  constexpr int kMostBlocks = 65535;  // along y and z
  // Groups that nothing depends on are quicker as one matrix, which ends where they do.
  const bool are_alike = groups.arrangement == Arrangement::kOffsets && groups.first == 0 && groups.whole == 0 &&
                         groups.lengths.data == nullptr &&
                         std::max(source.group_use(), sink.group_use()) == GroupUse::kNone;
  if (groups.exist() && !are_alike) return run_on_groups(shape, groups, source, sink, stream);
  if (shape.empty()) return;
  Params<Source, Sink> params{choose_tiling(shape, source.needs()), source, sink};
  Tiling& tiling = params.tiling;
  if (groups.exist()) {
    tiling.end = groups.bounds.from(groups.count);
    tiling.is_resident = false;  // So it keeps the promise of `for_each_group_tile`.
  }
  const int shared_bytes = shared_bytes_of(params);
  for (tiling.first_batch = 0; tiling.first_batch < shape.batch; tiling.first_batch += kMostBlocks) {
    for (tiling.first_row_tile = 0; tiling.first_row_tile < tiling.row_tiles; tiling.first_row_tile += kMostBlocks) {
      const dim3 blocks(ceil_div(tiling.cols, tiling.tile_cols()),
                        std::min(tiling.row_tiles - tiling.first_row_tile, kMostBlocks),
                        std::min<int64_t>(shape.batch - tiling.first_batch, kMostBlocks));
      launch<kernel<Source, Sink>>({blocks, dim3(kThreads), shared_bytes}, params, stream);
    }
  }
}

}  // namespace blockscale::gpu::convert

// The kernel that the conversions share. A block copies a tile of the input into shared memory, which keeps many bytes
// in flight with few registers. Then it makes passes down the tile, in each of which a thread converts one segment.
//
// A `Source` turns the tile into an item for each segment, and a `Sink` stores the items. Each has a type `Shared` and
// a `begin`, which runs before the block waits for the tile. Threads past the edges get items too, made from zeros, so
// that both sides may shuffle.
#pragma once

#include <bit>

#include "core/segment.h"
#include "cuda/runtime.h"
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
  unsigned first_row = row_tile * tiling.tile_rows();
  unsigned first_segment = blockIdx.x << tiling.width_shift;
  int rows = min(tiling.tile_rows(), tiling.rows - static_cast<int>(first_row));  ///< that are inside the matrix
  unsigned col = pinned((first_segment + (threadIdx.x & ((1 << tiling.width_shift) - 1))) * kSegment);
  int own_rows = pinned(static_cast<int>(col) < tiling.cols ? rows : 0);  ///< the same, in this thread's column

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
  __device__ int64_t worker() const { return (int64_t{row_tile} * gridDim.x + blockIdx.x) * kThreads + threadIdx.x; }
  __device__ int64_t workers() const { return int64_t{tiling.row_tiles} * gridDim.x * kThreads; }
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
__device__ inline void join_stream(bool is_resident) {
  if (is_resident) cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
  if (!is_resident) cudaTriggerProgrammaticLaunchCompletion();
}

template <class Source, class Sink>
struct Params {
  Tiling tiling;
  Source source;
  Sink sink;
};

/// The tile follows it.
template <class Source, class Sink>
struct alignas(128) SharedStorage {
  Source::Shared source;
  Sink::Shared sink;
};

template <class Source, class Sink>
__global__ __launch_bounds__(kThreads,
                             Source::kBlocksPerSm) void kernel(const __grid_constant__ Params<Source, Sink> params) {
  extern __shared__ __align__(128) uint8_t start[];
  auto* memory = static_cast<uint8_t*>(__cvta_shared_to_generic(uniform(__cvta_generic_to_shared(start))));
  auto& shared = *reinterpret_cast<SharedStorage<Source, Sink>*>(memory);
  const Tile tile{params.tiling, memory + sizeof shared};
  join_stream(params.tiling.is_resident);
  params.source.begin(tile, shared.source);
  params.sink.begin(tile, shared.sink);
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  params.sink.drain(tile, shared.sink, params.source.reader(tile, shared.source));
}

inline int current_sms() {
  int device = 0;
  check(cudaGetDevice(&device), "find the current GPU");
  return describe(Device::cuda(device)).sms;
}

inline bool is_resident(int64_t blocks, int sms) { return blocks <= 4 * sms; }

inline Tiling choose_tiling(Shape shape, TileNeeds needs) {
  constexpr int kTileBytes = 32 << 10;
  constexpr int kSquareShift = std::countr_zero(unsigned{kSquare / kSegment});
  constexpr int kWidestShift = 5;
  const int sms = current_sms();
  Tiling tiling{static_cast<int>(shape.rows), static_cast<int>(shape.cols), kSquareShift, kMaxPasses};
  const auto blocks = [&] {
    return shape.batch * ceil_div(shape.rows, tiling.tile_rows()) * ceil_div(shape.cols, tiling.tile_cols());
  };
  if (!needs.is_square) {
    // Wide, unless more than an eighth of the threads would be past the end of the rows.
    const auto wastes = [&] { return round_up(shape.cols, tiling.tile_cols()) * 7 > shape.cols * 8; };
    for (tiling.width_shift = kWidestShift; tiling.width_shift > kSquareShift && wastes();) --tiling.width_shift;
    tiling.passes = std::clamp(kTileBytes / (kThreads * needs.segment_bytes), 1, kMaxPasses);
    while (tiling.passes > 1 && blocks() < 2 * sms) tiling.passes /= 2;
  }
  if (!needs.has_fixed_bytes) tiling.passes = std::min(tiling.passes, ceil_div(tiling.rows, tiling.pass_rows()));
  tiling.row_tiles = ceil_div(tiling.rows, tiling.tile_rows());
  tiling.is_resident = is_resident(blocks(), sms);
  return tiling;
}

/// `shape` is what the sink covers. Where the source is smaller, it reads as zero.
template <class Source, class Sink>
void run(Shape shape, const Source& source, const Sink& sink, Stream stream) {
  constexpr int kMostBlocks = 65535;  // along y and z
  if (shape.empty()) return;
  const TileNeeds needs = source.needs();
  Params<Source, Sink> params{choose_tiling(shape, needs), source, sink};
  Tiling& tiling = params.tiling;
  const int shared_bytes = sizeof(SharedStorage<Source, Sink>) + tiling.passes * kThreads * needs.segment_bytes;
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

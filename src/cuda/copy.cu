// Codes and scales from one standard layout to another.
#include "cuda/conversions.h"
#include "cuda/convert/sinks.cuh"
#include "cuda/convert/sources.cuh"

namespace blockscale::gpu {
namespace {

using namespace convert;

constexpr int kSide = 32;
constexpr int kWarps = kThreads / 32;

struct ScaleParams {
  QuantizedMatrix from;
  QuantizedMatrix to;
  unsigned col_tiles;
  unsigned tiles;  ///< of a matrix
  bool is_resident;
};

/// Calls `function(i, row, col)` for this thread's scales in a square of them. Lanes lie along the axis on which the
/// scales of `q` are closer together.
template <class Function>
__device__ void for_each_scale(const QuantizedMatrix& q, Function function) {
  const bool is_column_major = q.layout == ScaleLayout::kLinear && q.scale_strides.row < q.scale_strides.col;
  const unsigned lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kSide / kWarps; ++i) {
    const unsigned line = i * kWarps + threadIdx.x / 32;
    function(i, is_column_major ? lane : line, is_column_major ? line : lane);
  }
}

/// A block moves a square of scales through shared memory, so that both sides are coalesced.
template <class E>
__global__ __launch_bounds__(kThreads) void scale_kernel(const __grid_constant__ ScaleParams params) {
  __shared__ uint32_t square[kSide][kSide + 1];
  const Shape blocks = scale_grid<E>(params.to);
  const unsigned b = blockIdx.x / params.tiles;
  const unsigned tile = blockIdx.x % params.tiles;
  const unsigned top = tile / params.col_tiles * kSide;
  const unsigned left = tile % params.col_tiles * kSide;
  const auto is_inside = [&](unsigned row, unsigned col) {
    return top + row < blocks.rows && left + col < blocks.cols;
  };
  join_stream(params.is_resident);
  uint32_t loaded[kSide / kWarps];
  for_each_scale(params.from, [&](int i, unsigned row, unsigned col) {
    loaded[i] = is_inside(row, col) ? params.from.scale<E>(b, top + row, left + col) : 0;
  });
  zero_scale_padding<E>(params.to, b, int64_t{tile} * kThreads + threadIdx.x, int64_t{params.tiles} * kThreads);
  for_each_scale(params.from, [&](int i, unsigned row, unsigned col) { square[row][col] = loaded[i]; });
  __syncthreads();
  for_each_scale(params.to, [&](int, unsigned row, unsigned col) {
    if (is_inside(row, col)) params.to.scale<E>(b, top + row, left + col) = square[row][col];
  });
}

}  // namespace

void copy(const QuantizedMatrix& from, const QuantizedMatrix& to, Stream stream) {
  with_encoding(to.format, [&]<class E>(E) { run(to.shape, ReadCodes<E>(from), WriteCodes<E>(to), stream); });
}

void copy_scales(const QuantizedMatrix& from, const QuantizedMatrix& to, Stream stream) {
  with_encoding(to.format, [&]<class E>(E) {
    const Shape scales = scale_grid<E>(to);
    const auto col_tiles = static_cast<unsigned>(ceil_div(scales.cols, kSide));
    const auto tiles = static_cast<unsigned>(col_tiles * ceil_div(scales.rows, kSide));
    const int64_t blocks = scales.batch * tiles;
    const ScaleParams params{from, to, col_tiles, tiles, is_resident(blocks, current_sms())};
    if (blocks > 0) launch<scale_kernel<E>>({dim3(blocks), dim3(kThreads)}, params, stream);
  });
}

}  // namespace blockscale::gpu

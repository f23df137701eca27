// Floats to codes. A block's values stay in the registers of neighbouring threads.
#include "core/backend.h"
#include "core/recipe.h"
#include "cuda/kernels.h"
#include "cuda/segments.cuh"

namespace blockscale::gpu {
namespace {

template <class E, int BlockRows>
struct Quantize {
  static constexpr int kLanes = E::kBlock / kSegment;

  Matrix x;
  QuantizedMatrix q;
  Shape scales;
  Rounding rounding;

  __device__ static uint32_t block_peak(uint32_t peak) {
    if constexpr (BlockRows == 1) {
      for (int lane = 1; lane < kLanes; lane *= 2) peak = max(peak, __shfl_xor_sync(~0U, peak, lane));
      return peak;
    } else {
      __shared__ uint32_t peaks[32];
      const int thread = threadIdx.y * kLanes + threadIdx.x;
      __syncthreads();
      peak = __reduce_max_sync(~0U, peak);
      if (thread % 32 == 0) peaks[thread / 32] = peak;
      __syncthreads();
      return __reduce_max_sync(~0U, peaks[thread % 32]);
    }
  }

  __device__ void operator()(Position at) const {
    const bool inside = is_inside(at, x.shape);
    const Recipe<E> recipe(rounding, inside ? q.tensor_scale.at(at.batch, at.row) : 1);
    const Segment segment = inside ? recipe.load(x, at) : Segment{};
    const ScaleChoice choice = recipe.choose(block_peak(peak_of(segment)), [&](ScaleChoice trial) {
      const float error = Recipe<E>::squared_error(segment, trial);
      return kLanes == 1 ? error : error + __shfl_xor_sync(~0U, error, 1);
    });
    if (inside) store_codes(q, at, Recipe<E>::encode(segment, choice));

    const Position block{at.batch, at.row / BlockRows, at.col / E::kBlock};
    if (at.row % BlockRows == 0 && at.col % E::kBlock == 0 && is_inside(block, scales)) {
      q.scale<E>(block.batch, block.row, block.col) = inside ? choice.bits : 0;
    }
  }
};

struct FillScale {
  float* scales;
  int64_t count;

  __device__ void operator()(Position at) const {
    const int64_t index = at.row * 32 + at.col / kSegment;
    if (index < count) scales[index] = tensor_scale_for(0);
  }
};

/// Positive floats order as their bits do, and a maximum does not depend on order, so atomics give repeatable bits.
struct RaiseScale {
  Matrix x;
  Factor scale;

  __device__ void operator()(Position at) const {
    const float own = is_inside(at, x.shape) ? finite_peak_of(load_segment(x, at)) : 0;
    const uint32_t peak = __reduce_max_sync(~0U, __float_as_uint(own));
    if (threadIdx.x != 0 || peak == 0) return;
    auto* largest = reinterpret_cast<uint32_t*>(const_cast<float*>(scale.from(at.batch, at.row).data));
    const uint32_t wanted = __float_as_uint(tensor_scale_for(__uint_as_float(peak)));
    if (wanted > __ldca(largest)) atomicMax(largest, wanted);
  }
};

}  // namespace

void derive_tensor_scale(const Matrix& x, const Factor& scale, int64_t count, Stream stream) {
  for_each_segment({1, ceil_div(count, 32), 32 * kSegment}, FillScale{const_cast<float*>(scale.data), count}, stream);
  if (!x.shape.empty()) for_each_segment(x.shape, RaiseScale{x, scale}, stream);
}

void quantize(const Matrix& x, const QuantizedMatrix& q, Rounding rounding, Stream stream) {
  with_encoding(q.format, [&]<class E>(E) {
    const Shape scales = stored_scales<E>(q);
    const Shape covered{scales.batch, scales.rows * block_rows(q.format), scales.cols * E::kBlock};
    if constexpr (E::kIsBlockwise) {
      if (block_rows(q.format) > 1) {
        return for_each_segment<8, 128>(covered, Quantize<E, 128>{x, q, scales, rounding}, stream);
      }
    }
    for_each_segment(covered, Quantize<E, 1>{x, q, scales, rounding}, stream);
  });
}

}  // namespace blockscale::gpu

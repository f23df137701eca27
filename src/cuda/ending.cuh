// An `Ending` on the GPU. A thread takes a segment of the result at a time, and neighbouring lanes take those of a
// block.
#pragma once

#include "core/recipe.h"
#include "cuda/epilogue.cuh"

namespace blockscale::gpu {

struct DeviceEnding : Ending {
  /// An aux with 16 bits for each output, which is requested before the program starts; negative if there is none.
  int lead = -1;
  UsualEpilogue shortcut{};  ///< exists only if the segments are whole

  static DeviceEnding of(const Output& output) {
    DeviceEnding ending{output.own_ending()};
    for (int i = ending.aux_count - 1; i >= 0; --i) {
      const Matrix& aux = ending.aux[i];
      if (size_of(aux.dtype) == 2 && aux.has_aligned_rows(16) && (aux.strides.row != 0 || ending.lead < 0))
        ending.lead = i;
    }
    if (ending.out.shape.cols % kSegment == 0) ending.shortcut = ending.usual();
    return ending;
  }

  /// Run by `threads` threads, for some rows and columns of the sums. It is safe while the previous kernel runs.
  __device__ void prefetch(int batch, Extent rows, Extent cols, int thread, int threads) const {
    constexpr int kLanes = 4;
    if (rows.count <= 0) return;
    if (is_gated) cols = {cols.first / 2, cols.count / 2};
    const int end = min(cols.first + cols.count, static_cast<int>(out.shape.cols));
#pragma unroll 1
    for (int i = 0; i < aux_count; ++i) {
      const Matrix& own = aux[i];
      const int step = own.strides.col == 1 ? 64 / size_of(own.dtype) : cols.count;
#pragma unroll 1
      for (int row = thread / kLanes; row < (own.strides.row != 0 ? rows.count : 1); row += threads / kLanes) {
#pragma unroll 1
        for (int col = cols.first + thread % kLanes * step; col < end; col += kLanes * step)
          prefetch_to_l2(own.address(batch, rows.first + row, col));
      }
    }
  }

  /// Run by a whole warp. `load()` gives the segment, gated, and is called only where it `exists`.
  template <class Load>
  __device__ __forceinline__ void finish(Position at, bool exists, Load load) const {
    Segment segment{};
    const int cols_left = static_cast<int>(out.shape.cols - at.col);
    if (exists) {
      const int early = cols_left >= kSegment ? lead : -1;
      Codes<BFloat16> words;
      if (early >= 0) words = *reinterpret_cast<const Codes<BFloat16>*>(aux[early].address(at.batch, at.row, at.col));
      segment = load();
      program.run(segment.value, [&](int index, float (&to)[kSegment]) __attribute__((always_inline)) {
        const Matrix& own = aux[index];
        const Segment values = index != early                  ? load_aux(own, at)
                               : own.dtype == DType::kBFloat16 ? widen<BFloat16>(words)
                                                               : widen<Float16>(words);
#pragma unroll
        for (int i = 0; i < kSegment; ++i) to[i] = values.value[i];
      });
      if (!is_quantized) store(at, cols_left, segment);
    }
    if (is_quantized) quantize(at, exists, cols_left, segment);
  }

 private:
  /// Moves each value one place down. A loop over that needs no register to be chosen at run time.
  __device__ static void shift(Segment& segment, float last) {
#pragma unroll
    for (int i = 0; i < kSegment; ++i) segment.value[i] = i + 1 < kSegment ? segment.value[(i + 1) % kSegment] : last;
  }

  __device__ __forceinline__ static Segment load_aux(const Matrix& own, Position at) {
    if (is_whole_vector(own, at)) return load_vector(own, at);
    Segment segment;
    const float first = own.load(at.batch, at.row, at.col);
#pragma unroll
    for (float& value : segment.value) value = first;
#pragma unroll 1
    for (int i = 1; i < (own.strides.col != 0 ? kSegment : 0); ++i)
      shift(segment, at.col + i < own.shape.cols ? own.load(at.batch, at.row, at.col + i) : 0);
    return segment;
  }

  __device__ __forceinline__ void store(Position at, int cols_left, Segment segment) const {
    if (is_whole_vector(out, at)) return store_vector(out, at, segment);
    char* to = out.address(at.batch, at.row, at.col);
#pragma unroll 1
    for (int left = min(cols_left, kSegment); left > 0; --left, to += out.strides.col * size_of(out.dtype)) {
      store_as(out.dtype, to, segment.value[0]);
      shift(segment, 0);
    }
  }

  __device__ __forceinline__ void quantize(Position at, bool exists, int cols_left, Segment segment) const {
    if (cols_left < kSegment) {
#pragma unroll
      for (int i = 0; i < kSegment; ++i) segment.value[i] = i < cols_left ? segment.value[i] : 0;
    }
    switch (quantized.format) {
      case Format::kNvfp4: return quantize<Nvfp4, Format::kNvfp4>(at, exists, segment);
      case Format::kMxfp4: return quantize<Mxfp4, Format::kMxfp4>(at, exists, segment);
      case Format::kMxfp8: return quantize<Mxfp8, Format::kMxfp8>(at, exists, segment);
      case Format::kMxfp8E5m2: return quantize<Mxfp8E5m2, Format::kMxfp8E5m2>(at, exists, segment);
      case Format::kFp8_1x128:
      case Format::kFp8_128x128: return quantize<Blockwise, Format::kFp8_1x128>(at, exists, segment);
    }
  }

  template <class E, Format Own>
  __device__ __forceinline__ void quantize(Position at, bool exists, Segment segment) const {
    const float tensor_scale = E::kIsNvfp4 && exists ? quantized.tensor_scale.at(at.batch, at.row) : 1;
    const Recipe<E> recipe(default_rounding(Own), tensor_scale);
    segment = recipe.rescale(segment);
    uint32_t peak = peak_of(segment);
#pragma unroll
    for (int lanes = 1; lanes < E::kBlock / kSegment; lanes *= 2) peak = max(peak, __shfl_xor_sync(~0U, peak, lanes));
    if (!exists) return;
    const ScaleChoice choice = recipe.choose(peak);
    store_codes(quantized, at, Recipe<E>::encode(segment, choice));
    if (at.col % E::kBlock == 0) quantized.scale<E>(at.batch, at.row, at.col / E::kBlock) = choice.bits;
  }
};

}  // namespace blockscale::gpu

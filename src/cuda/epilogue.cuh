// From a finished sum to the output. Every kernel ends here.
#pragma once

#include "core/problem.h"
#include "cuda/warp.cuh"

namespace blockscale::gpu {

__device__ inline void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

__device__ inline void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

/// Adding it changes no bit, so a path that skips the addition agrees with one that does not.
constexpr float kNoBias = -0.0F;

/// What all the outputs of one column share, which includes a row scale that is the same for every row. Kernels load it
/// before their main loop, which hides the latency.
struct alignas(8) Column {
  float scale;
  float bias;

  /// Run by a warp. It is safe even while the previous kernel is writing these values. L2 serves the requests for one
  /// line in turn, so a scale that all the blocks share is asked for by one of them.
  __device__ static void prefetch(const Output& output, int batch, int first, int count, int lane) {
    const Factor& scale = output.column_scale;
    for (int n = first + 8 * lane; n < min(first + count, static_cast<int>(output.out.shape.cols)); n += 8 * 32) {
      if (scale.data != nullptr && (scale.row_stride != 0 || n == 0)) prefetch_to_l2(scale.from(batch, n).data);
      if (output.bias.data != nullptr && !output.has_row_bias()) prefetch_to_l2(output.bias.address(batch, 0, n));
    }
  }

  /// What `load` reads, once the previous kernel has ended.
  __device__ static void bring_near(const Output& output, int batch, int n) {
    if (n >= output.out.shape.cols) return;
    if (output.column_scale.data != nullptr) prefetch_to_l1(output.column_scale.from(batch, n).data);
    if (output.alpha.data != nullptr) prefetch_to_l1(output.alpha.from(batch, 0).data);
    if (output.bias.data != nullptr) prefetch_to_l1(output.bias.address(batch, 0, n));
  }

  __device__ static Column load(const Output& output, int batch, int n) {
    if (n >= output.out.shape.cols) return {0, 0};
    const float scale = output.column_scale.at(batch, n);
    const float alpha = output.alpha.at(batch, 0) * (output.scales_each_row() ? 1 : output.row_scale.at(batch, 0));
    const float bias = output.bias.data != nullptr && !output.has_row_bias() ? output.bias.load(batch, 0, n) : kNoBias;
    return {scale * alpha, bias};
  }

  __device__ float apply(float sum) const { return fmaf(sum, scale, bias); }
  /// With the same for the sum's token. At most one of the two has a bias.
  __device__ float apply(float sum, Column token) const { return fmaf(sum * token.scale, scale, bias + token.bias); }
};

__device__ inline float4 add(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

/// The scales of tokens `m` and `m + 1` that a `Column` does not hold. None is read from token `end` on.
__device__ inline float2 token_scales(const Output& output, int batch, int m, int end) {
  const Factor& scale = output.row_scale;
  if (!output.scales_each_row()) return {1, 1};
  return {scale.at(batch, min(m, end - 1)), scale.at(batch, min(m + 1, end - 1))};
}

/// `sums` holds two tokens of the first row, and then of the second.
__device__ inline float4 apply_scales(float4 sums, float2 tokens, const Column (&pair)[2]) {
  return {pair[0].apply(sums.x * tokens.x), pair[0].apply(sums.y * tokens.y), pair[1].apply(sums.z * tokens.x),
          pair[1].apply(sums.w * tokens.y)};
}

template <class T>
__device__ inline uint32_t narrow_pair(float even, float odd) {
  const float values[2] = {even, odd};
  return T::encode_word(values);
}

/// Replaces each pair of 16-bit `up` values by its activation.
template <int Count>
__device__ __forceinline__ void gate_words(Gating gating, DType dtype, const uint32_t (&gate)[Count],
                                           uint32_t (&up)[Count]) {
  float values[2][2 * Count];
  const auto widen = [&]<class T>(T) {
    for_each_index<Count>(
        [&](int i) { T::decode_word(gate[i], values[0] + 2 * i), T::decode_word(up[i], values[1] + 2 * i); });
  };
  const auto narrow = [&]<class T>(T) {
    for_each_index<Count>([&](int i) { up[i] = T::encode_word(values[1] + 2 * i); });
  };
  dtype == DType::kBFloat16 ? widen(BFloat16{}) : widen(Float16{});
  gating.apply(values[0], values[1]);
  dtype == DType::kBFloat16 ? narrow(BFloat16{}) : narrow(Float16{});
}

/// Writes the outputs of rows `n` and `n + 8` of w, as an MMA leaves them in a thread, to an output of any type and
/// strides. A whole warp must construct it.
class RowPairWriter {
 public:
  __device__ RowPairWriter(const Output& output, int batch, int n)
      : output_(output),
        first_(pinned_global(output.out.address(batch, 0, n))),
        batch_(batch),
        n_(n),
        cols_left_(static_cast<int>(output.out.shape.cols) - n) {}

  /// What `write` reads for an ending. It is safe while the previous kernel runs.
  __device__ void prefetch(const Ending& ending, int m, int end) const {
#pragma unroll 1
    for (int index = 0; index < ending.aux_count && cols_left_ > 0; ++index) {
      for (int row = m; row < min(m + 2, end); ++row) prefetch_to_l2(ending.aux[index].address(batch_, row, n_));
    }
  }

  /// `sums` holds tokens `m` and `m + 1` of the first row, and then of the second. Nothing is written past the last
  /// column, or from token `end` on. An `ending` neither gates nor quantizes.
  __device__ void write(int m, int end, float4 sums, const Column (&columns)[2], const Ending* ending = nullptr) const {
    const Matrix& out = output_.out;
    const int rows_left = end - m;
    float values[4] = {sums.x, sums.y, sums.z, sums.w};
    if (output_.varies_by_row()) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < 2 && i < rows_left; ++i) {
        const Column token{output_.scales_each_row() ? output_.row_scale.at(batch_, m + i) : 1,
                           output_.has_row_bias() ? output_.bias.load(batch_, m + i, 0) : kNoBias};
        for (int half = 0; half < 2; ++half) values[2 * half + i] = columns[half].apply(values[2 * half + i], token);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = columns[i / 2].apply(values[i]);
    }
    if (ending != nullptr) {
      ending->program.run(values, [&](int index, float (&to)[4]) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const bool exists = i % 2 < rows_left && i / 2 * 8 < cols_left_;
          to[i] = exists ? ending->aux[index].load(batch_, m + i % 2, n_ + i / 2 * 8) : 0;
        }
      });
    }
    const auto store = [&](DType dtype) {
      char* to = first_ + m * out.strides.row * size_of(dtype);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        char* own = to + (i % 2 * out.strides.row + i / 2 * 8 * out.strides.col) * size_of(dtype);
        if (i % 2 < rows_left && i / 2 * 8 < cols_left_) store_as(dtype, own, values[i]);
      }
    };
    if (out.dtype == DType::kBFloat16) return store(DType::kBFloat16);
    out.dtype == DType::kFloat16 ? store(DType::kFloat16) : store(DType::kFloat32);
  }

 private:
  const Output& output_;
  char* first_;
  int batch_;
  int n_;
  int cols_left_;
};

}  // namespace blockscale::gpu

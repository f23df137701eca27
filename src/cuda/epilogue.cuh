// From a finished sum to the output. Every kernel ends here.
#pragma once

#include "core/problem.h"

namespace blockscale::gpu {

__device__ inline void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// What all the outputs of one column share. Kernels load it before their main loop, which hides the latency.
struct alignas(8) Column {
  float scale;
  float bias;

  /// Safe even while the previous kernel is writing these values.
  __device__ static void prefetch(const Output& output, int batch, int n) {
    if (n >= output.out.shape.cols) return;
    if (output.column_scale.data != nullptr) prefetch_to_l2(output.column_scale.from(batch, n).data);
    if (output.bias.data != nullptr) prefetch_to_l2(output.bias.address(batch, 0, n));
  }

  __device__ static Column load(const Output& output, int batch, int n) {
    if (n >= output.out.shape.cols) return {0, 0};
    const float scale = output.column_scale.at(batch, n);
    const float alpha = output.alpha.at(0, 0);
    const float bias = output.bias.data != nullptr ? output.bias.load(batch, 0, n) : 0;
    return {scale * alpha, bias};
  }

  __device__ float apply(float sum) const { return fmaf(sum, scale, bias); }
};

__device__ inline void write_one(const Output& output, int batch, int m, int n, float sum, Column column) {
  output.out.store(batch, m, n, column.apply(sum * output.row_scale.at(batch, m)));
}

/// Writes four neighbouring columns of any number of rows, as one vector a row where the output allows it.
class QuadWriter {
 public:
  __device__ QuadWriter(const Output& output, int batch, int n, const Column* columns)
      : output_(output), batch_(batch), n_(n), columns_(columns) {}

  /// Writes `sums(i)` to row `first + i * step`, for each `i` below `Count` whose row is below `end`.
  template <int Count, class Sums>
  __device__ void write(int first, int step, int end, Sums sums) const {
    const Matrix& out = output_.out;
    const bool is_plain = output_.row_scale.data == nullptr && output_.row_scale.value == 1;
    if (is_plain && n_ + 4 <= out.shape.cols && out.has_aligned_rows(4 * size_of(out.dtype))) {
      if (out.dtype == DType::kBFloat16) return write_vectors<Count, uint2>(first, step, end, sums, narrow<BFloat16>);
      if (out.dtype == DType::kFloat16) return write_vectors<Count, uint2>(first, step, end, sums, narrow<Float16>);
      return write_vectors<Count, float4>(first, step, end, sums, [](float4 values) { return values; });
    }
#pragma unroll 1
    for (int i = 0; i < Count && first + i * step < end; ++i) {
      float4 quad = sums(i);
#pragma unroll 1
      for (int j = 0; j < 4 && n_ + j < out.shape.cols; ++j) {
        write_one(output_, batch_, first + i * step, n_ + j, quad.x, columns_[j]);
        quad = {quad.y, quad.z, quad.w, 0};
      }
    }
  }

 private:
  template <class T>
  __device__ static uint2 narrow(float4 v) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return {bits_as<uint32_t>(__floats2bfloat162_rn(v.x, v.y)), bits_as<uint32_t>(__floats2bfloat162_rn(v.z, v.w))};
    } else {
      return {bits_as<uint32_t>(__floats2half2_rn(v.x, v.y)), bits_as<uint32_t>(__floats2half2_rn(v.z, v.w))};
    }
  }

  template <int Count, class Vector, class Sums, class Convert>
  __device__ void write_vectors(int first, int step, int end, Sums sums, Convert convert) const {
    const Matrix& out = output_.out;
    Vector* to = static_cast<Vector*>(out.data) + ((batch_ * out.strides.batch + first * out.strides.row + n_) >> 2);
    const int64_t pitch = step * out.strides.row >> 2;
    const Column c[4] = {columns_[0], columns_[1], columns_[2], columns_[3]};
    float4 quads[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) quads[i] = sums(i);
#pragma unroll
    for (int i = 0; i < Count; ++i, to += pitch) {
      const float4 q = quads[i];
      if (first + i * step < end) *to = convert({c[0].apply(q.x), c[1].apply(q.y), c[2].apply(q.z), c[3].apply(q.w)});
    }
  }

  const Output& output_;
  int batch_;
  int n_;
  const Column* columns_;
};

}  // namespace blockscale::gpu

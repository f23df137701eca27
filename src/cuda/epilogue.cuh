// From a finished sum to the output. Every kernel ends here.
#pragma once

#include "core/problem.h"
#include "cuda/warp.cuh"

namespace blockscale::gpu {

__device__ inline void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// What all the outputs of one column share. Kernels load it before their main loop, which hides the latency.
struct alignas(8) Column {
  float scale;
  float bias;

  /// Run by a warp. It is safe even while the previous kernel is writing these values. L2 serves the requests for one
  /// line in turn, so a scale that all the blocks share is asked for by one of them.
  __device__ static void prefetch(const Output& output, int batch, int first, int count, int lane) {
    const Factor& scale = output.column_scale;
    for (int n = first + 8 * lane; n < min(first + count, static_cast<int>(output.out.shape.cols)); n += 8 * 32) {
      if (scale.data != nullptr && (scale.row_stride != 0 || n == 0)) prefetch_to_l2(scale.from(batch, n).data);
      if (output.bias.data != nullptr) prefetch_to_l2(output.bias.address(batch, 0, n));
    }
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

/// Writes outputs of one column of one matrix, one at a time. A whole warp must construct it.
class ColumnWriter {
 public:
  __device__ ColumnWriter(const Output& output, int batch, int n)
      : output_(output),
        first_(pinned_global(output.out.address(batch, 0, n))),
        pitch_(output.out.strides.row * size_of(output.out.dtype)),
        batch_(batch),
        rows_(pinned(n < output.out.shape.cols ? static_cast<int>(output.out.shape.rows) : 0)) {}

  /// Does nothing past the edges.
  __device__ void write(int m, float sum, Column column) const {
    if (m >= rows_) return;
    float row_scale = output_.row_scale.value;
    if (output_.row_scale.data != nullptr) [[unlikely]] {
      row_scale = output_.row_scale.at(batch_, m);
    }
    store_as(output_.out.dtype, first_ + m * pitch_, column.apply(sum * row_scale));
  }

 private:
  const Output& output_;
  char* first_;
  int64_t pitch_;
  int batch_;
  int rows_;
};

}  // namespace blockscale::gpu

// From a finished sum to the output. Every kernel ends here.
#pragma once

#include "core/problem.h"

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

/// Writes outputs of one column of one matrix, one at a time. `T` is the type of the output.
template <class T>
class ColumnWriter {
 public:
  __device__ ColumnWriter(const Output& output, int batch, int n, Column column)
      : first_(static_cast<Bits*>(output.out.data) + output.out.strides.offset(batch, 0, n)),
        pitch_(output.out.strides.row),
        row_scale_(output.row_scale.from(batch, 0)),
        rows_(n < output.out.shape.cols ? static_cast<int>(output.out.shape.rows) : 0),
        column_(column) {}

  /// Does nothing past the edges.
  __device__ void write(int m, float sum) const {
    const bool inside = m < rows_;
    const float row_scale = inside && row_scale_.data != nullptr ? row_scale_.data[m * row_scale_.row_stride] : row_scale_.value;
    const float value = column_.apply(sum * row_scale);
    Bits bits;
    if constexpr (T::kBits == 32) {
      bits = __float_as_uint(value);
    } else {
      bits = T::cast(value);
    }
    if (inside) first_[m * pitch_] = bits;
  }

 private:
  using Bits = std::conditional_t<T::kBits == 32, uint32_t, uint16_t>;

  Bits* first_;
  int64_t pitch_;
  Factor row_scale_;
  int rows_;
  Column column_;
};

/// Calls `function` with a value of the output's type, so that its loops do not branch on that.
template <class Function>
__device__ __forceinline__ void with_output_type(const Output& output, Function function) {
  if (output.out.dtype == DType::kBFloat16) return function(BFloat16{});
  return output.out.dtype == DType::kFloat16 ? function(Float16{}) : function(Float32{});
}

}  // namespace blockscale::gpu

// The launchers of the conversions between floats and the standard layouts. Each runs on the current device.
#pragma once

#include "core/floats.h"

namespace blockscale::gpu {

/// `scale` is `count` contiguous values. One for each row takes one launch, and any other takes two.
void derive_tensor_scale(const Floats& input, const Factor& scale, int64_t count, Stream stream);
inline void derive_tensor_scale(const Matrix& x, const Factor& scale, int64_t count, Stream stream) {
  derive_tensor_scale(Floats{x}, scale, count, stream);
}

void quantize(const Floats& input, const QuantizedMatrix& q, Rounding rounding, Stream stream);
inline void quantize(const Matrix& x, const QuantizedMatrix& q, Rounding rounding, Stream stream) {
  quantize(Floats{x}, q, rounding, stream);
}

void dequantize(const QuantizedMatrix& q, const Matrix& out, Stream stream);

/// Copies `x`, without its tensor scale, into the 16-bit matrix `staged`. Each row becomes `terms` runs of whole
/// chunks, the smallest term first, that add up to it. For more than one, `staged` is bf16 with aligned rows.
void stage(const std::variant<Matrix, QuantizedMatrix, Quantizing>& x, const Matrix& staged, int terms, Stream stream);

/// Between matrices of one format and shape, with any strides and scale layouts. `copy` takes the codes and the scales.
void copy(const QuantizedMatrix& from, const QuantizedMatrix& to, Stream stream);
void copy_scales(const QuantizedMatrix& from, const QuantizedMatrix& to, Stream stream);

}  // namespace blockscale::gpu

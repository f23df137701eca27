// Codes or floats to floats: `dequantize`, and the staging of activations that the kernels cannot read as they are.
#include "cuda/conversions.h"
#include "cuda/convert/sinks.cuh"
#include "cuda/convert/sources.cuh"

namespace blockscale::gpu {

using namespace convert;

void dequantize(const QuantizedMatrix& q, const Matrix& out, Stream stream) {
  const WriteFloats sink(out, q.tensor_scale, 1);
  with_encoding(q.format, [&]<class E>(E) { run(q.shape, ReadCodes<E>(q), sink, stream); });
}

void stage(const std::variant<Matrix, QuantizedMatrix, Quantizing>& x, const Matrix& staged, int terms, Stream stream) {
  const Shape shape{staged.shape.batch, staged.shape.rows, staged.shape.cols / terms};
  const auto write = [&](const auto& source) { run(shape, source, WriteFloats(staged, {}, terms), stream); };
  if (const auto* q = std::get_if<QuantizedMatrix>(&x)) {
    with_encoding(q->format, [&]<class E>(E) { write(ReadCodes<E>(*q)); });
  } else if (const auto* fused = std::get_if<Quantizing>(&x)) {
    const ReadFloats<false> floats(Floats{fused->x});
    with_encoding(fused->format, [&]<class E>(E) {
      with_quantizer<E>(floats, fused->format, fused->tensor_scale, default_rounding(fused->format), write);
    });
  } else {
    write(ReadFloats<false>(Floats{std::get<Matrix>(x)}));
  }
}

}  // namespace blockscale::gpu

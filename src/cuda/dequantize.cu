// Codes or floats to floats: `dequantize`, and the staging of activations that the kernels cannot read as they are.
#include "cuda/kernels.h"
#include "cuda/segments.cuh"

namespace blockscale::gpu {
namespace {

template <class E>
struct Dequantize {
  QuantizedMatrix q;
  Matrix out;

  __device__ void operator()(Position at) const {
    if (!is_inside(at, q.shape)) return;
    store_segment(out, at, dequantize_segment<E>(q, at, q.tensor_scale.at(at.batch, at.row)));
  }
};

struct ReadFloats {
  Matrix x;

  __device__ Segment operator()(Position at) const { return load_segment(x, at); }
};

template <class E>
struct ReadCodes {
  QuantizedMatrix q;

  __device__ Segment operator()(Position at) const { return dequantize_segment<E>(q, at, 1); }
};

template <class Read>
struct Stage {
  Read read;
  Matrix staged;
  Shape term_shape;
  int terms;

  __device__ void operator()(Position at) const {
    if (!is_inside(at, term_shape)) return;
    Segment rest = read(at);
    // Cutting off, and not rounding, cannot overflow. Three terms of 8 bits hold all 24 of an fp32.
    for (int term = terms - 1; term > 0; --term) {
      Segment top;
#pragma unroll
      for (int i = 0; i < kSegment; ++i) {
        top.value[i] = __uint_as_float(__float_as_uint(rest.value[i]) & 0xFFFF0000);
        rest.value[i] -= top.value[i];
      }
      store_segment(staged, {at.batch, at.row, at.col + term * term_shape.cols}, top);
    }
    store_segment(staged, at, rest);
  }
};

}  // namespace

void dequantize(const QuantizedMatrix& q, const Matrix& out, Stream stream) {
  with_encoding(q.format, [&]<class E>(E) { for_each_segment(q.shape, Dequantize<E>{q, out}, stream); });
}

void stage(const std::variant<Matrix, QuantizedMatrix>& x, const Matrix& staged, int terms, Stream stream) {
  const Shape shape{staged.shape.batch, staged.shape.rows, staged.shape.cols / terms};
  const auto run = [&]<class Read>(Read read) {
    for_each_segment(shape, Stage<Read>{read, staged, shape, terms}, stream);
  };
  if (const auto* q = std::get_if<QuantizedMatrix>(&x)) {
    with_encoding(q->format, [&]<class E>(E) { run(ReadCodes<E>{*q}); });
  } else {
    run(ReadFloats{std::get<Matrix>(x)});
  }
}

}  // namespace blockscale::gpu

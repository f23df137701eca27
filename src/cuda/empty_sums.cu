// The epilogue alone, for K = 0.
#include "cuda/epilogue.cuh"
#include "cuda/kernels.h"
#include "cuda/segments.cuh"

namespace blockscale::gpu {
namespace {

struct WriteEmptySums {
  Output output;

  __device__ void operator()(Position at) const {
    for (int n = at.col; n < at.col + kSegment; ++n) {
      ColumnWriter(output, at.batch, n).write(at.row, 0, Column::load(output, at.batch, n));
    }
  }
};

}  // namespace

void write_empty_sums(const Output& output, Stream stream) {
  for_each_segment(output.out.shape, WriteEmptySums{output}, stream);
}

}  // namespace blockscale::gpu

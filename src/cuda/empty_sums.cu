// The epilogue alone, for K = 0.
#include "cuda/epilogue.cuh"
#include "cuda/kernels.h"
#include "cuda/segments.cuh"

namespace blockscale::gpu {
namespace {

struct WriteEmptySums {
  Output output;

  __device__ void operator()(Position at) const {
    for (const int64_t end = at.col + kSegment; at.col < end && is_inside(at, output.out.shape); ++at.col) {
      const Column column = Column::load(output, at.batch, at.col);
      with_output_type(output, [&]<class T>(T) { ColumnWriter<T>(output, at.batch, at.col, column).write(at.row, 0); });
    }
  }
};

}  // namespace

void write_empty_sums(const Output& output, Stream stream) {
  for_each_segment(output.out.shape, WriteEmptySums{output}, stream);
}

}  // namespace blockscale::gpu

// All that follows the sums, as a pass of its own. A thread takes one segment of the result.
#include "cuda/ending.cuh"
#include "cuda/kernels.h"
#include "cuda/segments.cuh"

namespace blockscale::gpu {
namespace {

struct Finish {
  Matrix sums;
  Output output;
  DeviceEnding ending;
  Groups groups;

  __device__ void operator()(Position at) const {
    const Extent rows = groups.exist() ? groups.extent(at.batch) : Extent{0, static_cast<int>(output.out.shape.rows)};
    const int width = static_cast<int>(ending.out.shape.cols);
    // A warp has one row, and loops only where a group has more rows than the grid.
    for (int64_t row = at.row; row < rows.count; row += gridDim.x / ceil_div(width, 32 * kSegment) * blockDim.y) {
      const Position own{at.batch, rows.first + row, at.col};
      ending.finish(own, own.col < width, [&] {
        if (!ending.is_gated) return scaled(own);
        Segment up = scaled({own.batch, own.row, width + own.col});
        ending.gating.apply<Quick>(scaled(own).value, up.value);
        return up;
      });
    }
  }

  __device__ Segment scaled(Position at) const {
    Segment segment = sums.data != nullptr ? load_segment(sums, at) : Segment{};
    if (output.is_bare()) return segment;
    const float own = output.scales_each_row() ? output.row_scale.at(at.batch, at.row) : 1;
#pragma unroll
    for (int i = 0; i < kSegment; ++i)
      segment.value[i] = Column::load(output, at.batch, at.col + i).apply(segment.value[i] * own);
    return segment;
  }
};

}  // namespace

void finish(const Matrix& sums, const Output& output, const Groups& groups, Stream stream) {
  const Finish body{sums, output, DeviceEnding::of(output), groups};
  Shape shape = body.ending.out.shape;
  if (groups.arrangement == Arrangement::kOffsets)
    shape.rows = std::min(shape.rows, ceil_div(2 * shape.rows, shape.batch));
  for_each_segment<32, 4>(shape, body, stream);
}

}  // namespace blockscale::gpu

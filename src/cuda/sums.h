// The fp32 sums of a call, where they wait in the workspace for `finish`.
#pragma once

#include "core/problem.h"

namespace blockscale::gpu {

/// Its rows are whole lines of the cache.
inline Matrix sums_of(const Problem& problem, void* storage) {
  const Shape shape = problem.output.out.shape;
  Matrix sums = Matrix::scratch(storage, DType::kFloat32, shape, round_up(shape.cols, 32));
  if (problem.groups.arrangement == Arrangement::kOffsets) sums.strides.batch = 0;
  return sums;
}

inline int64_t sum_bytes(const Problem& problem) {
  const Matrix sums = sums_of(problem, nullptr);
  return sums.strides.offset(sums.shape.batch - 1, sums.shape.rows, 0) * 4;
}

}  // namespace blockscale::gpu

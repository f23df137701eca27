// A call to `linear`, validated.
#pragma once

#include "core/prepared.h"

namespace blockscale {

/// Everything that happens to a sum on its way out: `sum * alpha * row_scale * column_scale + bias`.
struct Output {
  Matrix out;           ///< batch x M x N
  Matrix bias;          ///< batch x 1 x N; has no data if there is none
  Factor alpha;         ///< one value
  Factor row_scale;     ///< the tensor scale of x
  Factor column_scale;  ///< the tensor scale of w

  Output slice(Range batches, Range rows, Range cols) const {
    return {out.slice(batches, rows, cols), bias.slice(batches, {0, 1}, cols), alpha,
            row_scale.from(batches.first, rows.first), column_scale.from(batches.first, cols.first)};
  }
};

/// `x` and `w` each have the batch of the output, or a batch of one that all its matrices share. Their tensor scales
/// are in `output`.
struct Problem {
  std::variant<Matrix, QuantizedMatrix> x;
  std::variant<QuantizedMatrix, PreparedMatrix> w;
  Output output;
  Device device;

  Shape x_shape() const {
    return std::visit([](const auto& operand) { return operand.shape; }, x);
  }
  Shape w_shape() const {
    return std::visit([](const auto& operand) { return operand.shape; }, w);
  }
  Format format() const {
    return std::visit([](const auto& operand) { return operand.format; }, w);
  }
};

}  // namespace blockscale

// A call to `linear`, validated.
#pragma once

#include "core/prepared.h"

namespace blockscale {

/// Everything that happens to a sum on its way out: `sum * alpha * row_scale * column_scale + bias`.
struct Output {
  Matrix out;           ///< batch x M x N
  Matrix bias;          ///< batch x 1 x N, until it is transposed; has no data if there is none
  Factor alpha;         ///< one value
  Factor row_scale;     ///< the tensor scale of x
  Factor column_scale;  ///< the tensor scale of w

  BLOCKSCALE_HD bool has_row_bias() const { return bias.strides.row != 0; }
  /// Whether anything is applied that is not the same down a column.
  BLOCKSCALE_HD bool varies_by_row() const { return row_scale.varies_by_row() || has_row_bias(); }

  Output transposed() const { return {out.transposed(), bias.transposed(), alpha, column_scale, row_scale}; }

  Output slice(Range batches, Range rows, Range cols) const {
    return {out.slice(batches, rows, cols), bias.slice(batches, {0, 1}, cols), alpha,
            row_scale.from(batches.first, rows.first), column_scale.from(batches.first, cols.first)};
  }
};

using WeightMatrix = std::variant<QuantizedMatrix, PreparedMatrix>;

/// `x` and `w` each have the batch of the output, or a batch of one that all its matrices share. Their tensor scales
/// are in `output`.
struct Problem {
  std::variant<Matrix, QuantizedMatrix> x;
  WeightMatrix w;
  Output output;
  Device device;
  std::optional<Format> activations;  ///< that a float x is quantized to first, with the tensor scale in `output`
  bool derives_row_scale = false;     ///< that tensor scale comes from each row of x instead
  bool approximate = false;

  std::optional<Format> x_format() const {
    const auto* q = std::get_if<QuantizedMatrix>(&x);
    return q != nullptr ? q->format : activations;
  }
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

// A call that multiplies, validated.
#pragma once

#include <memory>

#include "core/ending.h"
#include "core/floats.h"
#include "core/prepared.h"

namespace blockscale {

/// Everything that happens to a sum on its way out: `sum * alpha * row_scale * column_scale + bias`, and any ending.
struct Output {
  Matrix out;                      ///< batch x M x N; has no data if the ending gates or quantizes
  Matrix bias{};                   ///< batch x 1 x N, until it is transposed; has no data if there is none
  Factor alpha{};                  ///< one value for each matrix
  Factor row_scale{};              ///< the tensor scale of x
  Factor column_scale{};           ///< the tensor scale of w
  const Ending* ending = nullptr;  ///< on the host, and for the whole output
  Position origin{};               ///< of a slice
  /// Rounds a `row_scale` that all the rows share as it would one for each, so that a row alone gets the same bits.
  bool keeps_row_scale_apart = false;

  /// Whether the sums are neither scaled nor shifted.
  BLOCKSCALE_HD bool is_bare() const {
    return bias.data == nullptr && alpha.is_one() && row_scale.is_one() && column_scale.is_one();
  }
  bool has_epilogue() const { return ending != nullptr; }
  /// For this slice, which has all the columns if it is gated.
  Ending own_ending() const {
    if (ending == nullptr) return {out};
    return ending->slice({origin.batch, out.shape.batch}, {origin.row, out.shape.rows},
                         {origin.col, out.shape.cols / (ending->is_gated ? 2 : 1)});
  }

  BLOCKSCALE_HD bool has_row_bias() const { return bias.strides.row != 0; }
  /// Whether `row_scale` is applied to each sum, and not multiplied into the scale of its column.
  BLOCKSCALE_HD bool scales_each_row() const { return row_scale.varies_by_row() || keeps_row_scale_apart; }
  /// Whether anything is applied that is not the same down a column.
  BLOCKSCALE_HD bool varies_by_row() const { return scales_each_row() || has_row_bias(); }

  Output transposed() const { return {out.transposed(), bias.transposed(), alpha, column_scale, row_scale}; }

  Output slice(Range batches, Range rows, Range cols) const {
    return {out.slice(batches, rows, cols),
            bias.slice(batches, {0, 1}, cols),
            alpha.from(batches.first, 0),
            row_scale.from(batches.first, rows.first),
            column_scale.from(batches.first, cols.first),
            ending,
            {origin.batch + batches.first, origin.row + rows.first, origin.col + cols.first},
            keeps_row_scale_apart};
  }
};

using WeightMatrix = std::variant<QuantizedMatrix, PreparedMatrix>;

/// `x` and `w` each have the batch of the output, or a batch of one that all its matrices share. Their tensor scales
/// are in `output`. Each group counts as a matrix of the output; with offsets they all lie in one place.
struct Problem {
  std::variant<Matrix, QuantizedMatrix> x;
  WeightMatrix w;
  Output output;
  Device device;
  std::optional<Format> activations;  ///< that a float x is quantized to first, with the tensor scale in `output`
  bool derives_row_scale = false;     ///< that tensor scale comes from each row of x instead
  bool approximate = false;
  bool is_batch_invariant = false;

  Groups groups;
  int64_t expected_rows = 0;    ///< in all the groups together
  std::optional<Floats> fused;  ///< with groups, an x that is never stored. `x` then has only its shape and dtype
  /// Where `Backend::can_gate`: the first half of the columns is gated with the second, and only that half is written.
  std::optional<Gating> gating;
  bool has_settled_bounds = false;  ///< it follows a multiplication with the same groups
  std::shared_ptr<Ending> ending;   ///< owns that of `output`

  bool transforms_output() const { return gating || (ending && (ending->is_gated || ending->is_quantized)); }
  const char* call() const {
    return !groups.exist() ? "linear" : groups.are_along_k() ? "grouped_wgrad" : "grouped_linear";
  }
  Floats floats() const { return fused ? *fused : Floats{std::get<Matrix>(x)}; }

  std::optional<Format> x_format() const {
    const auto* q = std::get_if<QuantizedMatrix>(&x);
    return q != nullptr ? q->format : activations;
  }
  /// For a call whose x is quantized, or will be.
  Format quantized_x_format() const { return x_format().value_or(format()); }
  /// Such an x is converted as one group.
  bool has_blocks_across_groups() const {
    return groups.arrangement == Arrangement::kOffsets && x_format() == Format::kFp8_128x128;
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

/// Which experts each token goes to, and the tables that sort those pairs by expert and then in their own order.
struct Routing {
  Indices ids;           ///< of the first token
  int64_t token_stride;  ///< in words
  Matrix weights;        ///< tokens x top_k
  int experts;

  int32_t* offsets = nullptr;
  int32_t* sources = nullptr;    ///< the token of each sorted row
  int32_t* positions = nullptr;  ///< the sorted row of each pair, or -1

  BLOCKSCALE_HD int top_k() const { return static_cast<int>(weights.shape.cols); }
  BLOCKSCALE_HD int pairs() const { return static_cast<int>(weights.shape.rows) * top_k(); }
  BLOCKSCALE_HD int id(int token, int k) const {
    return Indices{ids.data + token * token_stride, ids.stride, ids.is_wide}[k];
  }
};

}  // namespace blockscale

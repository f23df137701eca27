// How a fold reads each kind of source, and a group of one.
#pragma once

#include <concepts>

#include "core/atom.h"
#include "core/floats.h"
#include "core/recipe.h"

namespace blockscale::gpu {

/// With groups the floats may be gated, which would cost the others registers.
struct GatedQuantizing : Quantizing {};

/// A lane's row of floats. It is the same for every chunk, and takes few registers.
template <bool IsGated>
struct FloatRow {
  Quantizing source;  ///< a reference would turn the reads of constants into generic loads
  int batch;
  int row;  ///< negative if there is none. Unless it is gated, it has been gathered
  float tensor_scale;
};

/// The rows that a lane takes. One halves the time of a small pass, but atoms mix the bits of two.
template <class Source>
constexpr int kLaneRows = std::is_same_v<Source, PreparedMatrix> ? 2 : 1;

/// `at` is where the lane's block starts. Its second row is 8 further down.
template <class E>
__device__ void load_blocks(const PreparedMatrix& w, Position at, Quarter<E> (&rows)[2]) {
  const AtomShare share{at.batch, static_cast<int>(at.row / kStripRows), static_cast<int>(at.col / kAtomCols),
                        static_cast<int>(threadIdx.x)};
  load_share(w, share, rows);
}

template <class E>
__device__ void load_blocks(const QuantizedMatrix& q, Position at, Quarter<E> (&rows)[1]) {
  if (at.row >= q.shape.rows) return;
  const bool is_whole = at.col + Quarter<E>::kCols <= q.shape.cols && q.code_strides.has_aligned_rows(q.codes, 1, 16);
  rows[0] = is_whole ? Quarter<E>::template load<true>(q, at) : Quarter<E>::template load<false>(q, at);
}

template <class E, bool IsGated>
__device__ void load_blocks(const FloatRow<IsGated>& own, Position at, Quarter<E> (&rows)[1]) {
  const Floats& input = own.source.input;
  const Matrix& x = input.x;
  if (own.row < 0) return;
  Segment segments[2] = {};
  if (!IsGated && size_of(x.dtype) == 2 && x.has_aligned_rows(16) && at.col + Quarter<E>::kCols <= x.shape.cols) {
    // With no branch between them, all the loads are in flight at once.
    const auto* from = reinterpret_cast<const Codes<BFloat16>*>(x.address(own.batch, own.row, at.col));
    const Codes<BFloat16> packed[2] = {from[0], from[1]};
    for_each_index<2>([&](int i) {
      segments[i] = x.dtype == DType::kBFloat16 ? widen<BFloat16>(packed[i]) : widen<Float16>(packed[i]);
    });
  } else {
    // The gates are too long to repeat.
#pragma unroll 1
    for (Position next{own.batch, own.row, at.col}; next.col < at.col + Quarter<E>::kCols; next.col += kSegment) {
      segments[0] = segments[1];
      segments[1] = IsGated ? load_segment(input, next) : load_segment(x, next);
    }
  }
  const Recipe<E> recipe(default_rounding(own.source.format), own.tensor_scale);
  for_each_index<2>([&](int i) { segments[i] = recipe.rescale(segments[i]); });
  const ScaleChoice choice = recipe.choose(max(peak_of(segments[0]), peak_of(segments[1])));
  const Codes<E> codes[2] = {Recipe<E>::encode(segments[0], choice), Recipe<E>::encode(segments[1], choice)};
  rows[0] = {bits_as<decltype(rows[0].codes)>(codes), choice.bits};
}

/// What a lane reads of a source, given its `row` in a `group`. A dense matrix is a group of all its rows.
template <class E, bool IsGrouped, class Source>
__device__ decltype(auto) view_of(const Source& source, const Group& group, int row) {
  if constexpr (std::derived_from<Source, Quantizing>) {
    constexpr bool kIsGated = std::is_same_v<Source, GatedQuantizing>;
    const Floats& input = source.input;
    if (row >= group.extent.count) return FloatRow<kIsGated>{source, 0, -1, 1};
    row += group.extent.first;
    return FloatRow<kIsGated>{source, IsGrouped && input.is_gathered() ? 0 : group.matrix,
                              IsGrouped && !kIsGated ? static_cast<int>(input.source_row(row)) : row,
                              source.tensor_scale.at(group.matrix, row)};
  } else if constexpr (IsGrouped) {
    return source.template of_group<E>(group);
  } else {
    return source;
  }
}

}  // namespace blockscale::gpu

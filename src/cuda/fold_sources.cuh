// How a fold reads each kind of source, and a group of one.
#pragma once

#include <concepts>

#include "core/atom.h"
#include "core/floats.h"
#include "core/recipe.h"

namespace blockscale::gpu {

/// With groups, the floats may be gated or gathered.
struct FusedQuantizing : Quantizing {};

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

template <class E, std::derived_from<Quantizing> Source>
__device__ void load_blocks(const Source& source, Position at, Quarter<E> (&rows)[1]) {
  constexpr bool kIsFused = std::is_same_v<Source, FusedQuantizing>;
  const Floats& input = source.input;
  const Matrix& x = input.x;
  if (at.row >= (kIsFused ? input.shape().rows : x.shape.rows)) return;
  const float tensor_scale = source.tensor_scale.at(at.batch, at.row);
  Segment segments[2] = {};
  if (size_of(x.dtype) == 2 && x.has_aligned_rows(16) && !(kIsFused && input.is_gated) &&
      at.col + Quarter<E>::kCols <= x.shape.cols) {
    const int64_t row = kIsFused ? input.source_row(at.row) : at.row;
    // With no branch between them, all the loads are in flight at once.
    Codes<BFloat16> packed[2] = {};
    for_each_index<2>([&](int i) {
      if (row >= 0) packed[i] = reinterpret_cast<const Codes<BFloat16>*>(x.address(at.batch, row, at.col))[i];
    });
    for_each_index<2>([&](int i) {
      segments[i] = x.dtype == DType::kBFloat16 ? widen<BFloat16>(packed[i]) : widen<Float16>(packed[i]);
    });
  } else {
    // The gates are too long to repeat.
#pragma unroll 1
    for (Position own = at; own.col < at.col + Quarter<E>::kCols; own.col += kSegment) {
      segments[0] = segments[1];
      segments[1] = kIsFused ? load_segment(input, own) : load_segment(x, own);
    }
  }
  const Recipe<E> recipe(default_rounding(source.format), tensor_scale);
  for_each_index<2>([&](int i) { segments[i] = recipe.rescale(segments[i]); });
  const ScaleChoice choice = recipe.choose(max(peak_of(segments[0]), peak_of(segments[1])));
  const Codes<E> codes[2] = {Recipe<E>::encode(segments[0], choice), Recipe<E>::encode(segments[1], choice)};
  rows[0] = {bits_as<decltype(rows[0].codes)>(codes), choice.bits};
}

template <class E>
__device__ QuantizedMatrix view_of(const QuantizedMatrix& q, const Group& group) {
  return q.of_group<E>(group);
}

template <class E>
__device__ FusedQuantizing view_of(const Quantizing& source, const Group& group) {
  return {{source.input.of_group(group), source.format, source.tensor_scale.of_group(group)}};
}

}  // namespace blockscale::gpu

// Moves runs of 16 values between a matrix and registers: whole vectors where the layout allows, else one by one.
#pragma once

#include "core/matrix.h"

namespace blockscale {

/// The least block, and so the unit in which one thread converts.
constexpr int kSegment = 16;

struct Position {
  int64_t batch;
  int64_t row;
  int64_t col;  ///< a multiple of `kSegment`
};

template <int Count>
struct alignas(Count * 4 < 16 ? Count * 4 : 16) PackedWords {
  uint32_t word[Count];
};

/// `Count` values as they lie in memory, the first in the lowest bits.
template <class E, int Count = kSegment>
struct Codes : PackedWords<Count * E::kBits / 32> {
  static constexpr int kPerWord = 32 / E::kBits;
  static constexpr int kWords = Count / kPerWord;

  BLOCKSCALE_HD uint32_t get(int i) const {
    return this->word[i / kPerWord] >> (i % kPerWord * E::kBits) & (~0U >> (32 - E::kBits));
  }
  /// The place must be clear.
  BLOCKSCALE_HD void put(int i, uint32_t code) { this->word[i / kPerWord] |= code << (i % kPerWord * E::kBits); }
};

/// Codes past the end of the row read as zero.
template <class E, int Count = kSegment>
BLOCKSCALE_HD Codes<E, Count> load_codes(const QuantizedMatrix& q, Position at) {
  using Result = Codes<E, Count>;
  const uint8_t* from = q.codes + q.code_strides.offset(at.batch, at.row, at.col * E::kBits / 8);
  const int64_t bytes = (q.shape.cols - at.col) * E::kBits / 8;
  if (bytes >= Result::kWords * 4 && q.code_strides.col == 1 && is_aligned(from, alignof(Result))) {
    return *reinterpret_cast<const Result*>(from);
  }
  Result codes{};
  BLOCKSCALE_UNROLL
  for (int i = 0; i < Result::kWords * 4; ++i) {
    if (i < bytes) codes.word[i / 4] |= uint32_t{from[i * q.code_strides.col]} << (i % 4 * 8);
  }
  return codes;
}

/// Codes past the end of the row are dropped.
template <class E, int Count>
BLOCKSCALE_HD void store_codes(const QuantizedMatrix& q, Position at, const Codes<E, Count>& codes) {
  using Source = Codes<E, Count>;
  uint8_t* to = q.codes + q.code_strides.offset(at.batch, at.row, at.col * E::kBits / 8);
  const int64_t bytes = (q.shape.cols - at.col) * E::kBits / 8;
  if (bytes >= Source::kWords * 4 && q.code_strides.col == 1 && is_aligned(to, alignof(Source))) {
    *reinterpret_cast<Source*>(to) = codes;
    return;
  }
  BLOCKSCALE_UNROLL
  for (int i = 0; i < Source::kWords * 4; ++i) {
    if (i < bytes) to[i * q.code_strides.col] = codes.word[i / 4] >> (i % 4 * 8);
  }
}

struct Segment {
  float value[kSegment];
};

/// Calls `function` with a value of the type that holds the arithmetic of `dtype`.
template <class Function>
BLOCKSCALE_HD auto with_float_type(DType dtype, Function function) {
  if (dtype == DType::kBFloat16) return function(BFloat16{});
  return dtype == DType::kFloat16 ? function(Float16{}) : function(Float32{});
}

/// The values of `packed`, whose elements are of type `T`.
template <class T, class Packed>
BLOCKSCALE_HD Segment widen(const Packed& packed) {
  Segment segment;
  BLOCKSCALE_UNROLL
  for (int i = 0; i < Packed::kWords; ++i) T::decode_word(packed.word[i], segment.value + i * Packed::kPerWord);
  return segment;
}

template <class T, class Packed = Codes<T>>
BLOCKSCALE_HD Packed narrow(const Segment& segment) {
  Packed packed;
  BLOCKSCALE_UNROLL
  for (int i = 0; i < Packed::kWords; ++i) packed.word[i] = T::encode_word(segment.value + i * Packed::kPerWord);
  return packed;
}

BLOCKSCALE_HD bool is_whole_vector(const Matrix& x, Position at) {
  return at.col + kSegment <= x.shape.cols && x.strides.col == 1 && is_aligned(x.address(at.batch, at.row, at.col), 16);
}

/// These two are for a segment that `is_whole_vector`.
BLOCKSCALE_HD Segment load_vector(const Matrix& x, Position at) {
  const void* from = x.address(at.batch, at.row, at.col);
  return with_float_type(x.dtype, [&]<class T>(T) { return widen<T>(Codes<T>(*static_cast<const Codes<T>*>(from))); });
}

BLOCKSCALE_HD void store_vector(const Matrix& x, Position at, const Segment& segment) {
  void* to = x.address(at.batch, at.row, at.col);
  with_float_type(x.dtype, [&]<class T>(T) { *static_cast<Codes<T>*>(to) = narrow<T>(segment); });
}

/// Values past the end of the row read as zero.
BLOCKSCALE_HD Segment load_segment(const Matrix& x, Position at) {
  if (is_whole_vector(x, at)) return load_vector(x, at);
  Segment segment;
  BLOCKSCALE_UNROLL
  for (int i = 0; i < kSegment; ++i) {
    segment.value[i] = at.col + i < x.shape.cols ? x.load(at.batch, at.row, at.col + i) : 0;
  }
  return segment;
}

/// Values past the end of the row are dropped.
BLOCKSCALE_HD void store_segment(const Matrix& x, Position at, const Segment& segment) {
  if (is_whole_vector(x, at)) return store_vector(x, at, segment);
  BLOCKSCALE_UNROLL
  for (int i = 0; i < kSegment; ++i) {
    if (at.col + i < x.shape.cols) x.store(at.batch, at.row, at.col + i, segment.value[i]);
  }
}

/// A segment's codes, and the bits of its block's scale.
template <class E>
struct ScaledCodes {
  Codes<E> codes;
  uint32_t scale;
};

/// The values of `scaled`, times `factor`.
template <class E>
BLOCKSCALE_HD Segment expand(const ScaledCodes<E>& scaled, float factor) {
  float scale = E::BlockScale::decode(scaled.scale);
  // A huge block scale with a small tensor scale must not overflow on the way to a finite value.
  if (!E::kIsNvfp4 && fabsf(scale) > 0x1p64F) {
    scale *= factor;
    factor = 1;
  }
  Segment segment = widen<typename E::Element>(scaled.codes);
  BLOCKSCALE_UNROLL
  for (float& value : segment.value) value = value * scale * factor;
  return segment;
}

}  // namespace blockscale

// The one description of each format: as a type for kernels, and as a table for everything else.
#pragma once

#include <type_traits>

#include "blockscale/types.h"
#include "core/minifloat.h"

namespace blockscale {

/// What a kernel must know of a format. The two blockwise FP8 formats differ only in how rows find their scales.
template <class ElementType, class ScaleType, int Block>
struct Encoding {
  using Element = ElementType;
  using BlockScale = ScaleType;
  static constexpr int kBlock = Block;
  static constexpr int kBits = Element::kBits;
  static constexpr bool kIsNvfp4 = std::is_same_v<ScaleType, E4M3>;
  static constexpr bool kIsMx = std::is_same_v<ScaleType, E8M0>;
  static constexpr bool kIsBlockwise = std::is_same_v<ScaleType, Float32>;

  /// Nonzero if any of the codes packed in `word` is NaN or infinite.
  BLOCKSCALE_HD static uint32_t nonfinite_codes(uint32_t word) {
    if constexpr (kBits == 4) return 0;
    return ((word & 0x7F7F7F7F) + (0x7F - Element::kMaxCode) * 0x01010101) & 0x80808080;
  }

  /// Nonzero if any of the codes packed in `word` is not a zero.
  BLOCKSCALE_HD static uint32_t nonzero_codes(uint32_t word) { return word & (kBits == 4 ? 0x77777777 : 0x7F7F7F7F); }
};

using Nvfp4 = Encoding<E2M1, E4M3, 16>;
using Mxfp4 = Encoding<E2M1, E8M0, 32>;
using Mxfp8 = Encoding<E4M3, E8M0, 32>;
using Mxfp8E5m2 = Encoding<E5M2, E8M0, 32>;
using Blockwise = Encoding<E4M3, Float32, 128>;

/// Calls `function` with a value of the format's `Encoding`.
template <class Function>
constexpr decltype(auto) with_encoding(Format format, Function&& function) {
  switch (format) {
    case Format::kNvfp4: return function(Nvfp4{});
    case Format::kMxfp4: return function(Mxfp4{});
    case Format::kMxfp8: return function(Mxfp8{});
    case Format::kMxfp8E5m2: return function(Mxfp8E5m2{});
    case Format::kFp8_1x128:
    case Format::kFp8_128x128: break;
  }
  return function(Blockwise{});
}

inline constexpr std::array<std::string_view, 6> kFormatNames = {"nvfp4",      "mxfp4",     "mxfp8",
                                                                 "mxfp8_e5m2", "fp8_1x128", "fp8_128x128"};

inline constexpr std::array<std::string_view, 7> kRoundingNames = {"default", "floor",  "ceil",   "even",
                                                                   "rceil",   "search", "torchao"};

inline constexpr std::array<std::string_view, 5> kScaleLayoutNames = {"linear", "swizzled", "swizzled_packed",
                                                                      "swizzled_spaced", "swizzled_spaced_k"};

struct FormatInfo {
  std::string_view name;
  int codes_per_byte;
  int block_rows;
  int block_cols;
  int scale_bytes;

  constexpr bool is_blockwise() const { return scale_bytes == 4; }
  constexpr DType scale_dtype() const { return is_blockwise() ? DType::kFloat32 : DType::kUInt8; }
};

BLOCKSCALE_HD constexpr int block_rows(Format format) { return format == Format::kFp8_128x128 ? 128 : 1; }

constexpr FormatInfo info(Format format) {
  return with_encoding(format, [format]<class E>(E) {
    return FormatInfo{kFormatNames[static_cast<int>(format)], 8 / E::kBits, block_rows(format), E::kBlock,
                      E::BlockScale::kBits / 8};
  });
}

}  // namespace blockscale

// How codes and scales become the MMA's A fragments, in the 16-bit type `T`.
//
// A code's bits are moved into a `T` with integer instructions, which leaves it a power of two too small. One packed
// multiplication then corrects that and applies the block scale, exactly. `Window` says which scales allow this.
// Lane (g, t) holds rows g and g + 8 of a strip, "top" and "bottom"; a packed pair of scales has the top one low.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "core/atom.h"

namespace blockscale::gpu {

/// Registers 0 and 2 are of the top row, 1 and 3 of the bottom row.
struct Fragment {
  uint32_t reg[4];
};

/// The stored scales of one quarter of an atom's two rows.
struct RawScales {
  uint32_t top;
  uint32_t bottom;
};

/// Like `pick_bytes`, but a selector with bit 3 set gives its byte's sign, repeated.
__device__ inline uint32_t pick_bytes_or_signs(uint32_t word, uint32_t selectors) {
  uint32_t result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(word), "r"(selectors));
  return result;
}

__device__ constexpr uint32_t both_halves(uint32_t half) { return half * 0x10001; }

/// The two codes in the low half of a word.
__device__ inline __half2 widen_e4m3(uint32_t codes) {
#ifdef BLOCKSCALE_CONVERTS_FP8
  return __nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3);
#else
  const uint32_t shifted = pick_bytes_or_signs(codes, 0x9180) << 7 & 0xBF80BF80;
  // Only a NaN's magnitude carries into the free bit, which then completes the exponent of a NaN.
  const uint32_t nans = (shifted & 0x3F803F80) + 0x00800080 & 0x40004000;
  return __hmul2(bits_as<__half2>(shifted | nans), __float2half2_rn(256));
#endif
}

template <class E, class T>
struct Codec {
  using Element = typename E::Element;
  using Range = Window<E, T>;
  static constexpr bool kIsBf16 = std::is_same_v<T, BFloat16>;
  using Pair = std::conditional_t<kIsBf16, __nv_bfloat162, __half2>;

  /// Where a code's lowest bit goes in a `T`, and the bits that it then covers.
  static constexpr int kShift = T::kMantissa - Element::kMantissa;
  static constexpr uint32_t kMask = (0x8000 | (Element::kSign - 1) << kShift) * 0x10001;

  /// The multiplier that gives the bare codes.
  static constexpr uint32_t kUnit = ((Range::kShortfall + T::kBias) << T::kMantissa) * 0x10001;

  /// From a word of a prepared FP4 cell.
  __device__ static Fragment from_fp4(uint32_t word) {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = Atom<E>::fp4_pair(word, i);
      fragment.reg[i] = kIsBf16 ? pair : pair * 9 & kMask;  // fp16 wants the magnitudes three bits higher
    }
    return fragment;
  }

  /// From words of eight standard FP4 codes: codes 2s and 2s + 4 in one register, 2s + 1 and 2s + 5 in the other.
  __device__ static Fragment from_nibbles(uint32_t top, uint32_t bottom, int s) {
    static_assert(kIsBf16);
    const auto even = [&](uint32_t word) { return (word >> 8 * s & 0x000F000F) * 0x1040 & kMask; };
    const auto odd = [&](uint32_t word) { return (word >> 8 * s & 0x00F000F0) * 0x0104 & kMask; };
    return {even(top), even(bottom), odd(top), odd(bottom)};
  }

  /// From words of four FP8 codes. NaN and infinity come out finite.
  __device__ static Fragment from_fp8(uint32_t top, uint32_t bottom) {
    const auto widen = [](uint32_t word, uint32_t selectors) {
      return pick_bytes_or_signs(word, selectors) << kShift & kMask;
    };
    return {widen(top, 0x9180), widen(bottom, 0x9180), widen(top, 0xB3A2), widen(bottom, 0xB3A2)};
  }

  __device__ static Fragment scaled(Fragment fragment, uint32_t multipliers) {
    const auto pair = bits_as<Pair>(multipliers);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pair multiplier = i % 2 == 0 ? Pair(pair.x, pair.x) : Pair(pair.y, pair.y);
      fragment.reg[i] = bits_as<uint32_t>(__hmul2(bits_as<Pair>(fragment.reg[i]), multiplier));
    }
    return fragment;
  }

  /// For block `s` of an NVFP4 quarter. Zero, subnormal, negative and NaN scales all carry over.
  __device__ static uint32_t nvfp4_multipliers(RawScales scales, int s) {
    const __half2 halves = widen_e4m3(pick_bytes(scales.top, scales.bottom, 0x40 + 0x11 * s));
    const auto lift = bits_as<Pair>(kUnit - both_halves(Range::kHeadroom << T::kMantissa));
    if constexpr (kIsBf16) {
      return bits_as<uint32_t>(__hmul2(__float22bfloat162_rn(__half22float2(halves)), lift));
    } else {
      return bits_as<uint32_t>(__hmul2(halves, lift));
    }
  }

  /// For MX and fp32 scales; of the latter it holds the sign and exponent. `tops` is the block exponent that gets the
  /// largest multiplier, for each row. A scale outside the window gives some finite multiplier.
  __device__ static uint32_t exponent_multipliers(RawScales scales, uint32_t tops) {
    constexpr uint32_t kLargest = both_halves(Range::kMaxMultiplier + T::kBias);
    const uint32_t stored = pick_bytes(scales.top, scales.bottom, E::kIsMx ? 0x5410 : 0x7632);
    const uint32_t exponents = E::kIsMx ? stored : stored >> 7 & 0x00FF00FF;
    const uint32_t fields = __viaddmin_s16x2_relu(exponents, __vsub2(kLargest, tops), kLargest);
    if constexpr (E::kIsMx) return fields << T::kMantissa;
    return __vminu2(fields, exponents * 255) << T::kMantissa | (stored & 0x80008000);  // a zero scale gives zero
  }

  /// What the sums of a row must be multiplied by, given its top exponent.
  __device__ static float restoring_factor(int top) {
    return power_of_two(top - 127 + Range::kShortfall - Range::kMaxMultiplier);
  }

  __device__ static void mma(float (&sums)[4], const Fragment& a, uint32_t b0, uint32_t b1) {
    using Mma = std::conditional_t<kIsBf16, cute::SM80_16x8x16_F32BF16BF16F32_TN, cute::SM80_16x8x16_F32F16F16F32_TN>;
    Mma::fma(sums[0], sums[1], sums[2], sums[3], a.reg[0], a.reg[1], a.reg[2], a.reg[3], b0, b1, sums[0], sums[1],
             sums[2], sums[3]);
  }
};

template <class V>
__device__ inline V load_as(const uint8_t* from) {
  return *reinterpret_cast<const V*>(from);
}

__device__ inline Words load_matrices(const uint8_t* row) {
  Words words;
  uint32_t (&w)[4] = words.word;
  cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(row), w[0], w[1], w[2], w[3]);
  return words;
}

/// The scales of a prepared atom, given the address of those of the top row.
template <class E>
__device__ inline RawScales prepared_scales(const uint8_t* top, int scale_bytes) {
  using Bits = typename Atom<E>::ScaleBits;
  const int to_bottom = Atom<E>::scale_offset(8, 0, scale_bytes) - Atom<E>::scale_offset(0, 0, scale_bytes);
  return {load_as<Bits>(top), load_as<Bits>(top + to_bottom)};
}

}  // namespace blockscale::gpu

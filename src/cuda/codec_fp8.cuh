// How codes and scales become the A fragments of the FP8 tensor cores.
//
// One MMA takes a block of 32 columns. A codec moves the four blocks of an atom's row under one scale, which the kernel
// applies to their sum; `bare` gives a block as it is, for when that would lose too much. Each codec is made from
// the scales of the lane's two rows, and from `tops`, their packed `RowState`s.
#pragma once

#include "cuda/codec.cuh"

namespace blockscale::gpu {

/// What lane (g, t) reads for one block: the four registers of FP8, or the words of two FP4 cells.
template <int Bits>
struct BlockBits {
  uint32_t word[Bits / 2];
};
template <class E>
using BlockWords = BlockBits<E::kBits>;

struct ScaledFragment {
  Fragment fragment;
  float2 scale;  ///< of the top and the bottom row
};

/// Rounds two pairs of halves to E4M3, and keeps NaN.
__device__ inline uint32_t to_e4m3(__half2 low, __half2 high) {
  uint32_t codes;
  asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f16x2 a, %1; cvt.rn.satfinite.e4m3x2.f16x2 b, %2; mov.b32 %0, {a, b}; "
      "}"
      : "=r"(codes)
      : "r"(bits_as<uint32_t>(low)), "r"(bits_as<uint32_t>(high)));
  return codes;
}

/// Looks the four E2M1 magnitudes in the low half of `selectors` up in `table`, and takes the bytes' signs from
/// `signs`.
__device__ inline uint32_t look_up(uint2 table, uint32_t selectors, uint32_t signs) {
  uint32_t magnitudes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(magnitudes) : "r"(table.x), "r"(table.y), "r"(selectors));
  return magnitudes | (signs & 0x80808080);
}

/// The magnitudes of E2M1 times 2^(exponent + lift), as normal values of `T`. Each byte of `exponents` holds that
/// exponent. The first magnitude is zero whatever they are.
template <class T>
__device__ inline uint2 fp4_table(uint32_t exponents, int lift) {
  constexpr uint32_t kHalfStep = 1U << (T::kMantissa - 1);
  const uint32_t from_two =
      (exponents << T::kMantissa) + ((lift + 1 + T::kBias) * 2 * 0x01010101 + 0x03020100) * kHalfStep;
  return {(from_two << 8) - 0x03030400 * kHalfStep, from_two};
}

__device__ inline float2 block_scales(RawScales scales, int block) {
  return {E8M0::decode(scales.top >> 8 * block & 255), E8M0::decode(scales.bottom >> 8 * block & 255)};
}

template <class E>
struct Fp8Codec;

template <>
struct Fp8Codec<Blockwise> {
  using Operand = E4M3;
  float2 scale;

  __device__ Fp8Codec(RawScales scales, uint32_t /*tops*/) : scale(bits_as<float2>(scales)) {}

  __device__ Fragment folded(BlockWords<Blockwise> words, int /*block*/) const { return bits_as<Fragment>(words); }
  __device__ ScaledFragment bare(BlockWords<Blockwise> words, int block) const { return {folded(words, block), scale}; }
};

/// The encoding of a `FoldedMatrix`, whose rows are like blockwise ones unless a record says otherwise.
struct Folded : Blockwise {};

template <>
struct Fp8Codec<Folded> : Fp8Codec<Blockwise> {
  using Fp8Codec<Blockwise>::Fp8Codec;
};

/// The encoding of `fp8_128x128`, where a lane's two rows have one scale.
struct Square : Blockwise {};

template <>
struct Fp8Codec<Square> : Fp8Codec<Blockwise> {
  using Fp8Codec<Blockwise>::Fp8Codec;
};

/// The codes were lowered when they were prepared; see lowering.h.
template <>
struct Fp8Codec<Mxfp8> {
  using Operand = E4M3;

  RawScales scales;
  uint32_t largest;  ///< scale byte, twice for each row
  float2 scale;

  __device__ Fp8Codec(RawScales scales, uint32_t /*tops*/) : scales(scales) {
    const auto of_block = [&](int block) { return pick_bytes(scales.top, scales.bottom, 0x4400 + 0x1111 * block); };
    largest = __vmaxu2(__vmaxu2(of_block(0), of_block(1)), __vmaxu2(of_block(2), of_block(3)));
    // An infinity in place of the NaN scale does as well.
    scale = {__uint_as_float(max(largest << 23 & kFloatInfinity, 1U << 22)),
             __uint_as_float(max(largest << 7 & kFloatInfinity, 1U << 22))};
  }

  __device__ Fragment folded(BlockWords<Mxfp8> words, int /*block*/) const { return bits_as<Fragment>(words); }
  __device__ ScaledFragment bare(BlockWords<Mxfp8> words, int block) const {
    return {bits_as<Fragment>(words), block_scales(scales, block)};
  }

  /// Adding the drop back overflows a wrapped magnitude into its sign. The carry from a neighbour does that only to
  /// NaN.
  __device__ void clear_wrapped(Fragment& fragment, int block) const {
    const uint32_t drops[2] = {(pick_bytes(largest, 0, 0x0000) - scales.top) << 3 & 0x78787878,
                               (pick_bytes(largest, 0, 0x2222) - scales.bottom) << 3 & 0x78787878};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t& codes = fragment.reg[i];
      codes &= ~pick_bytes_or_signs((codes + pick_bytes(drops[i % 2], 0, 0x1111 * block)) ^ codes, 0xBA98);
    }
  }
};

/// E2M1 fits E5M2 over more exponents than the `RowState` lets a row span, so a table for each block folds it exactly.
template <>
struct Fp8Codec<Mxfp4> {
  using Operand = E5M2;
  /// The least that leaves every value normal.
  static constexpr int kTopExponent = 1 - E5M2::kBias - E2M1::kMinExponent + Window<Mxfp4, Float16>::kSpan;
  static_assert(kTopExponent + E2M1::kMaxExponent <= E5M2::kMaxExponent);

  RawScales scales;
  int lifts[2];  ///< from a block's stored exponent to that of its table
  float2 scale;

  __device__ Fp8Codec(RawScales scales, uint32_t tops)
      : scales(scales),
        lifts{kTopExponent - static_cast<int>(tops & 0xFFFF), kTopExponent - static_cast<int>(tops >> 16)},
        scale{power_of_two(-127 - lifts[0]), power_of_two(-127 - lifts[1])} {}

  __device__ Fragment folded(BlockWords<Mxfp4> words, int block) const {
    return decode(words, fp4_table<E5M2>(pick_bytes(scales.top, 0, 0x1111 * block), lifts[0]),
                  fp4_table<E5M2>(pick_bytes(scales.bottom, 0, 0x1111 * block), lifts[1]));
  }

  __device__ ScaledFragment bare(BlockWords<Mxfp4> words, int block) const {
    return {decode(words, fp4_table<E5M2>(0, 0), fp4_table<E5M2>(0, 0)), block_scales(scales, block)};
  }

 private:
  __device__ static Fragment decode(BlockWords<Mxfp4> words, uint2 top, uint2 bottom) {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t selectors = words.word[i] & 0x77777777;
      fragment.reg[2 * i] = look_up(top, selectors, words.word[i] << 4);
      fragment.reg[2 * i + 1] = look_up(bottom, selectors >> 16, words.word[i]);
    }
    return fragment;
  }
};

/// Approximate: rounds each weight to E4M3, with the row's largest scale brought to between 2 and 4. It reads the
/// 16-bit order, so that one prepared copy also serves the exact kernels. x must have its columns in that order too.
template <>
struct Fp8Codec<Nvfp4> {
  using Operand = E4M3;
  using Halves = Codec<Nvfp4, Float16>;

  uint32_t multipliers[2];  ///< for the two steps of the lane's quarter
  float2 scale;

  __device__ Fp8Codec(RawScales scales, uint32_t tops)
      : scale{power_of_two(static_cast<int>(tops & 0xFFFF) - 8), power_of_two(static_cast<int>(tops >> 16) - 8)} {
    const auto lifts = bits_as<__half2>((both_halves(30) - tops) << Float16::kMantissa);
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      multipliers[s] = bits_as<uint32_t>(__hmul2(bits_as<__half2>(Halves::nvfp4_multipliers(scales, s)), lifts));
    }
  }

  __device__ Fragment folded(BlockWords<Nvfp4> words, int block) const {
    Fragment fragment;
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      const Fragment halves =
          Halves::scaled(Halves::from_fp4(words.word[s]), __shfl_sync(~0U, multipliers[s], block, 4));
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        fragment.reg[2 * s + row] = to_e4m3(bits_as<__half2>(halves.reg[row]), bits_as<__half2>(halves.reg[row + 2]));
      }
    }
    return fragment;
  }

  __device__ ScaledFragment bare(BlockWords<Nvfp4> words, int block) const { return {folded(words, block), scale}; }
};

}  // namespace blockscale::gpu

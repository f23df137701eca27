// The arithmetic of the streaming kernel: one warp, one atom, mma.sync.
#pragma once

#include "cuda/sm90/stream_sources.cuh"

namespace blockscale::gpu {

/// A lane's 32 columns of one token in each tile, as the MMAs take them.
template <class Config>
struct Tokens {
  uint2 b[Config::kTiles][2][4][Config::kTerms];

  /// A lane's columns are four parts of 16 bytes. If all lanes read them in the same order, the eight that share a
  /// cycle meet in two groups of banks. With two tiles that costs more than to read part `i ^ twist` and swap back.
  __device__ static int twist(int g, int t) {
    return Config::kTiles == 1 ? 0 : (t >> 1 ^ Config::Source::first_step(t)) * 2 + g % 2;
  }

  /// `offsets` lead to the part that the lane reads first in each tile. `cols` of the lane's columns are inside x, and
  /// if the atom is ragged the rest must read as zero. Returns a word that depends on every load.
  __device__ uint32_t load(const uint8_t* stage, const int (&offsets)[Config::kTiles], bool is_ragged, int cols, int t,
                           int twist) {
    Words parts[Config::kTiles][4];
#pragma unroll
    for (int i = 0; i < Config::kTiles * 4; ++i) {
      parts[i / 4][i % 4] = load_as<Words>(
          stage + (Config::kTiles == 1 ? (offsets[0] ^ (i & 2) * 16) + i % 2 * 16 : offsets[i / 4] ^ i % 4 * 16));
    }
    uint32_t loaded = 0;
#pragma unroll
    for (int i = 0; i < Config::kTiles * 4; ++i) loaded |= parts[i / 4][i % 4].word[0];
    if constexpr (Config::kTiles > 1) {
#pragma unroll
      for (Words(&tile)[4] : parts) {
        swap_if(twist & 1, tile[0], tile[1]);
        swap_if(twist & 1, tile[2], tile[3]);
        if constexpr (!Config::Source::kIsPrepared) {
          swap_if(twist & 2, tile[0], tile[2]);
          swap_if(twist & 2, tile[1], tile[3]);
        }
      }
    }
    if (is_ragged) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < Config::kTiles * 4; ++i) {
        if (kStepCols * (i / 2 % 2 ^ Config::Source::first_step(t)) + i % 2 * 8 >= cols) parts[i / 4][i % 4] = {};
      }
    }
#pragma unroll
    for (int tile = 0; tile < Config::kTiles; ++tile) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        uint32_t words[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) words[i] = parts[tile][2 * h + i / 4].word[i % 4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          uint2(&terms)[Config::kTerms] = b[tile][h][i];
          terms[0] = Config::Source::activations(words, i);
          if constexpr (Config::kTerms == 2) {
            split(terms[0].x, terms[1].x);
            split(terms[0].y, terms[1].y);
          }
        }
      }
    }
    return loaded;
  }

  __device__ static void swap_if(bool wanted, Words& a, Words& b) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t first = a.word[i];
      a.word[i] = wanted ? b.word[i] : first;
      b.word[i] = wanted ? first : b.word[i];
    }
  }

  /// `high` comes as two fp16 values and leaves as their first 8 bits; `low` gets the other 3.
  __device__ static void split(uint32_t& high, uint32_t& low) {
    const auto whole = bits_as<__half2>(high);
    const auto top = bits_as<__half2>(high & 0xFFF8FFF8);
    const auto to_bf16 = [](__half2 pair) {
      return pick_bytes(__float_as_uint(__low2float(pair)), __float_as_uint(__high2float(pair)), 0x7632);
    };
    high = to_bf16(top);
    low = to_bf16(__hsub2(whole, top));
  }
};

/// Adds the product of an atom and x, with each row times its `factor`, to `totals`.
template <class Config>
__device__ __forceinline__ void add_product(const Share<typename Config::E>& share, const Tokens<Config>& x,
                                            uint2 multipliers, float2 factor, float4 (&totals)[Config::kTiles]) {
  using Decode = typename Config::Source::Decode;
  const uint32_t poison = Config::Source::poison(share);
  float sums[2][Config::kTiles][4] = {};
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const int h = j % 2;
    const int i = j / 2;
    const Fragment a =
        Decode::scaled(Config::Source::weights(share, h, i), (h == 0 ? multipliers.x : multipliers.y) | poison);
#pragma unroll
    for (int tile = 0; tile < Config::kTiles; ++tile) {
#pragma unroll
      for (const uint2 b : x.b[tile][h][i]) Decode::mma(sums[Config::kTiles == 1 ? h : 0][tile], a, b.x, b.y);
    }
  }
#pragma unroll
  for (int tile = 0; tile < Config::kTiles; ++tile) {
    const auto sum = [&](int c) {
      return Config::kTiles == 1 ? sums[0][tile][c] + sums[1][tile][c] : sums[0][tile][c];
    };
    float4& total = totals[tile];
    total = {fmaf(sum(0), factor.x, total.x), fmaf(sum(1), factor.x, total.y), fmaf(sum(2), factor.y, total.z),
             fmaf(sum(3), factor.y, total.w)};
  }
}

/// Whether an MX scale cannot be folded into its weights.
template <class Config>
__device__ inline bool is_outside_window(uint32_t scale) {
  using Range = typename Config::Source::Decode::Range;
  return scale - Range::kBottom > Range::kTop - Range::kBottom;
}

template <class Config>
__device__ __forceinline__ void add_folded(const Share<typename Config::E>& share, const Tokens<Config>& x, int t,
                                           float4 (&totals)[Config::kTiles]) {
  using E = typename Config::E;
  using Decode = typename Config::Source::Decode;
  const RawScales scales = share.scales;
  const float restore = Decode::restoring_factor(Decode::Range::kTop);
  if constexpr (E::kIsNvfp4) {
    const int first = Config::Source::first_step(t);
    const uint2 multipliers{Decode::nvfp4_multipliers(scales, first), Decode::nvfp4_multipliers(scales, first ^ 1)};
    add_product(share, x, multipliers, {restore, restore}, totals);
  } else if constexpr (E::kIsBlockwise) {
    add_product(share, x, {Decode::kUnit, Decode::kUnit}, bits_as<float2>(scales), totals);
  } else {
    const uint32_t multipliers = Decode::exponent_multipliers(scales, both_halves(Decode::Range::kTop));
    add_product(share, x, {multipliers, multipliers}, {restore, restore}, totals);
  }
}

/// For MX scales of any size: multiplies the bare codes of one block at a time, and scales their sums in fp32.
template <class Config>
__device__ __forceinline__ void add_exactly(const Share<typename Config::E>& share, const Tokens<Config>& x, int t,
                                            float4 (&totals)[Config::kTiles]) {
#pragma unroll 1
  for (int block = 0; block < 4; ++block) {
    // Masking the multiplier would do too, but then all the decoding moves out of this loop and spills.
    Share<typename Config::E> only = share;
#pragma unroll
    for (int j = 0; j < 2 * Config::E::kBits; ++j) only.codes[j % 2][j / 8].word[j / 2 % 4] &= block == t ? ~0U : 0;
    constexpr uint32_t kUnit = Config::Source::Decode::kUnit;
    const auto scale_of = [&](uint32_t own) { return E8M0::decode(__shfl_sync(~0U, own, block, 4)); };
    add_product(only, x, {kUnit, kUnit}, {scale_of(share.scales.top), scale_of(share.scales.bottom)}, totals);
  }
}

/// Applies the scales in the quickest way that is exact for them.
template <class Config, int Atoms>
__device__ __forceinline__ void add_atoms(const Share<typename Config::E> (&shares)[Atoms],
                                          const Tokens<Config> (&x)[Atoms], bool needs_care, int t,
                                          float4 (&totals)[Config::kTiles]) {
  if constexpr (Config::E::kIsMx)
    if (needs_care) {
      bool outside = false;
#pragma unroll
      for (const auto& share : shares)
        outside |= is_outside_window<Config>(share.scales.top) | is_outside_window<Config>(share.scales.bottom);
      if (__any_sync(~0U, outside)) [[unlikely]] {
        // Zero blocks usually have the least scale, and any finite multiplier suits them.
        const auto matters = [](uint32_t scale, uint32_t nonzero) {
          return is_outside_window<Config>(scale) && (nonzero != 0 || scale == E8M0::kNan);
        };
        outside = false;
#pragma unroll
        for (const auto& share : shares) {
          const uint2 nonzero = Config::Source::nonzero(share);
          outside |= matters(share.scales.top, nonzero.x) | matters(share.scales.bottom, nonzero.y);
        }
        if (__any_sync(~0U, outside)) {
#pragma unroll
          for (int i = 0; i < Atoms; ++i) add_exactly(shares[i], x[i], t, totals);
          return;
        }
      }
    }
#pragma unroll
  for (int i = 0; i < Atoms; ++i) add_folded(shares[i], x[i], t, totals);
}

}  // namespace blockscale::gpu

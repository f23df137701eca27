// The arithmetic of the portable kernel: a warp's two strips of w times all the tokens of a tile, with mma.sync.
//
// Where it is exact, the scales are folded into the weights and the tensor cores keep the totals. Otherwise a span of
// columns is summed afresh, then scaled and added to the totals in fp32. No scale has to fit a 16-bit weight then, and
// K may have any length.
#pragma once

#include "core/algorithm.h"
#include "cuda/codec.cuh"

namespace blockscale::gpu {

template <class Encoding, class XType, int Tokens>
struct MmaConfig {
  using E = Encoding;
  using Decode = Codec<E, XType>;
  static constexpr int kTokens = Tokens;
  static constexpr bool kFolds = !E::kIsBlockwise;
  static constexpr int kSpanSteps = E::kIsMx ? 2 : 4;
  static constexpr int kTokenBytes = 2 * kAtomCols;
  static constexpr int kRunTokens = mma_run(Tokens);

  /// Where 16 bytes of a token lie in a stage.
  __device__ static int x_cell(int token, int index) { return token * kTokenBytes + (index ^ token % 8) * 16; }
};

template <class Config>
class MmaSums {
 public:
  using E = typename Config::E;
  using Decode = typename Config::Decode;

  /// For each strip and each 8 tokens, as an MMA leaves them.
  float totals[kMmaWarpStrips][Config::kTokens / 8][4] = {};

  __device__ MmaSums(int x_bytes, int warp, const PreparedLayout& layout) {
    const int lane = threadIdx.x % 32;
    const int atoms = x_bytes + warp * kMmaWarpStrips * layout.atom_bytes;
    x_cell_ = pinned(Config::x_cell(lane % 8, lane / 8));
    word_ = pinned(Atom<E>::cell_offset(0, 0, lane / 4) + 4 * (lane % 4));
    atoms_ = uniform(atoms);
    scales_ = pinned(atoms + Atom<E>::scale_offset(lane / 4, lane % 4, layout.scale_bytes));
    scale_bytes_ = E::kIsBlockwise ? uniform(layout.scale_bytes) : 0;
  }

  /// Lane i has the `RowState` of the warp's row i.
  __device__ bool try_to_fold(uint32_t state) {
    constexpr bool kPerRow = Decode::Range::kPerRow;
    const int g = threadIdx.x % 32 / 4;
#pragma unroll
    for (int strip = 0; strip < kMmaWarpStrips; ++strip) {
      const auto top = [&](int row) { return kPerRow ? __shfl_sync(~0U, state, strip * kStripRows + row) : kFixedTop; };
      tops_[strip] = top(g) | top(g + 8) << 16;
    }
    return __all_sync(~0U, state < (kPerRow ? kTooWideForFp16 : kTooWideForBoth));
  }

  /// After the last folded chunk.
  __device__ __forceinline__ void unfold() {
#pragma unroll
    for (int i = 0; i < 2 * kMmaWarpStrips; ++i) {
      const float factor = Decode::restoring_factor(tops_[i / 2] >> i % 2 * 16 & 0xFFFF);
#pragma unroll
      for (float (&quad)[4] : totals[i / 2]) quad[i % 2 * 2] *= factor, quad[i % 2 * 2 + 1] *= factor;
    }
  }

  /// Adds the `steps` of the chunk in a stage, which are whole spans. `may_be_broken` says that some code may not be
  /// finite. `IsQuick` promises all the steps and no such code, and either that the scales fold or, for a format whose
  /// never do, all the tokens. `meanwhile` runs once the tensor cores have work.
  template <bool IsQuick, class Meanwhile>
  __device__ __forceinline__ void add(const uint8_t* stage, int tokens, Extent steps, bool may_be_broken,
                                      Meanwhile meanwhile) {
    const int atom_bytes = Atom<E>::kCodeBytes + (E::kIsBlockwise ? scale_bytes_ : kStripRows * kAtomCols / E::kBlock);
    constexpr bool kIsFolded = IsQuick && Config::kFolds;
    Quarters scales[kMmaWarpStrips];
#pragma unroll
    for (int strip = 0; strip < kMmaWarpStrips; ++strip)
      scales[strip] = decode<kIsFolded>(prepared_scales<E>(stage + scales_ + strip * atom_bytes, scale_bytes_), strip);
    constexpr bool kIsUnrolled = Config::kTokens <= 32;
    if (kIsUnrolled) meanwhile();
#pragma unroll(kIsUnrolled ? kAtomSteps / kSpanSteps : 1)
    for (int first = 0; first < kAtomSteps; first += kSpanSteps) {
      if (IsQuick || static_cast<unsigned>(first - steps.first) < steps.count) {
        Span spans[kMmaWarpStrips];
#pragma unroll
        for (int strip = 0; strip < kMmaWarpStrips; ++strip)
          spans[strip] =
              load<kIsFolded>(stage + atoms_ + strip * atom_bytes, scales[strip], first, !IsQuick && may_be_broken);
        const uint8_t* cells[kSpanSteps / 2];
#pragma unroll
        for (int i = 0; i < kSpanSteps / 2; ++i) cells[i] = stage + (x_cell_ ^ (2 * first + 4 * i) * 16);
        kIsFolded ? multiply_folded(spans, cells, tokens) : multiply<IsQuick>(spans, cells, tokens);
      }
      if (!kIsUnrolled && first == 0) meanwhile();
    }
  }

 private:
  static constexpr int kSpanSteps = Config::kSpanSteps;
  static constexpr uint32_t kFixedTop = Decode::Range::kTop;

  /// What a lane makes of the scales of its quarter of an atom: multipliers if they are folded, which those of NVFP4
  /// always are, and else the scales in fp32.
  using Quarters = uint2;

  struct Span {
    Fragment a[kSpanSteps];
    float scale[2];  ///< of the top and the bottom row, unless they are folded
  };

  template <bool IsFolded>
  __device__ Quarters decode(RawScales raw, int strip) const {
    if constexpr (E::kIsNvfp4) {
      return {Decode::nvfp4_multipliers(raw, 0), Decode::nvfp4_multipliers(raw, 1)};
    } else if constexpr (IsFolded) {
      return {Decode::exponent_multipliers(raw, tops_[strip]), 0};
    } else {
      return {__float_as_uint(E::BlockScale::decode(raw.top)), __float_as_uint(E::BlockScale::decode(raw.bottom))};
    }
  }

  template <bool IsFolded>
  __device__ __forceinline__ Span load(const uint8_t* atom, Quarters scales, int first, bool may_be_broken) const {
    const int lane = threadIdx.x % 32;
    const auto from_quarter = [&](uint32_t own, int step) { return __shfl_sync(~0U, own, step / 2, 4); };
    Span span;
    uint32_t words[kSpanSteps][2];
    uint32_t multipliers = IsFolded && E::kIsMx ? from_quarter(scales.x, first) : Decode::kUnit;
#pragma unroll
    for (int i = 0; i < kSpanSteps; ++i) {
#pragma unroll
      for (int half = 0; half < Atom<E>::kCellsPerStep; ++half) {
        const int cell = Atom<E>::cell_offset(first + i, half, 0);
        words[i][half] = load_as<uint32_t>(atom + (cell & -128) + (word_ ^ cell % 128));
      }
      if (E::kIsNvfp4) multipliers = from_quarter(i % 2 == 0 ? scales.x : scales.y, first + i);
      if constexpr (E::kBits == 4) {
        span.a[i] = Decode::scaled(Decode::from_fp4(words[i][0]), multipliers);
      } else {
        span.a[i] = Decode::scaled(Decode::from_fp8(words[i][0], words[i][1]), multipliers);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t own = half == 0 ? scales.x : scales.y;
      span.scale[half] = E::kIsNvfp4 || IsFolded ? Decode::restoring_factor(kFixedTop)
                                                 : __uint_as_float(E::kIsMx ? from_quarter(own, first) : own);
    }
    if constexpr (E::kBits == 8) {
      if (may_be_broken) [[unlikely]] {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          uint32_t broken = 0;
#pragma unroll
          for (const auto& step : words) broken |= E::nonfinite_codes(step[half]);
          if ((__ballot_sync(~0U, broken != 0) >> (lane & -4) & 15) != 0) span.scale[half] = __uint_as_float(kFloatNan);
        }
      }
    }
    return span;
  }

  /// `cells` has the lane's cell of x for each two steps. The x of a run is loaded under the MMAs of the one before.
  __device__ __forceinline__ void multiply_folded(const Span (&spans)[kMmaWarpStrips],
                                                  const uint8_t* const (&cells)[kSpanSteps / 2], int tokens) {
    constexpr int kGroups = Config::kRunTokens / 8;
    constexpr int kRuns = Config::kTokens / Config::kRunTokens;
    const auto load_run = [&](int run, int pair, Words(&to)[kGroups]) {
      for_each_index<kGroups>(
          [&](int i) { to[i] = load_matrices(cells[pair] + (run * kGroups + i) * 8 * Config::kTokenBytes); });
    };
    Words next[kGroups];
    load_run(0, 0, next);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const bool is_last = run + 1 == kRuns || (run + 1) * Config::kRunTokens >= tokens;
#pragma unroll
      for (int pair = 0; pair < kSpanSteps / 2; ++pair) {
        Words b[kGroups];
        for_each_index<kGroups>([&](int i) { b[i] = next[i]; });
        if (pair + 1 < kSpanSteps / 2) {
          load_run(run, pair + 1, next);
        } else if (run + 1 < kRuns) {
          load_run(is_last ? run : run + 1, 0, next);
        }
        for_each_index<2 * kGroups * kMmaWarpStrips>([&](int i) {
          const int strip = i % kMmaWarpStrips;
          const int group = i / kMmaWarpStrips % kGroups;
          const int step = i / kMmaWarpStrips / kGroups;
          Decode::mma(totals[strip][run * kGroups + group], spans[strip].a[2 * pair + step], b[group].word[2 * step],
                      b[group].word[2 * step + 1]);
        });
      }
      if (is_last) break;
    }
  }

  template <bool IsFull>
  __device__ __forceinline__ void multiply(const Span (&spans)[kMmaWarpStrips],
                                           const uint8_t* const (&cells)[kSpanSteps / 2], int tokens) {
#pragma unroll
    for (int group = 0; group < Config::kTokens / 8; ++group) {
      if (!IsFull && group > 0 && 8 * group % Config::kRunTokens == 0 && 8 * group >= tokens) break;
      float sums[kMmaWarpStrips][4] = {};
#pragma unroll
      for (int i = 0; i < kSpanSteps; i += 2) {
        const Words b = load_matrices(cells[i / 2] + 8 * group * Config::kTokenBytes);
#pragma unroll
        for (int j = 0; j < 2 * kMmaWarpStrips; ++j) {
          const int step = j / kMmaWarpStrips;
          Decode::mma(sums[j % kMmaWarpStrips], spans[j % kMmaWarpStrips].a[i + step], b.word[2 * step],
                      b.word[2 * step + 1]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kMmaWarpStrips; ++i) {
        float& total = totals[i / 4][group][i % 4];
        total = fmaf(sums[i / 4][i % 4], spans[i / 4].scale[i / 2 % 2], total);
      }
    }
  }

  uint32_t tops_[kMmaWarpStrips] = {};  ///< the exponents that the lane's rows are folded under, packed

  // Where the lane reads in a stage.
  int x_cell_;
  int atoms_;
  int word_;  ///< in an atom
  int scales_;
  int scale_bytes_;
};

}  // namespace blockscale::gpu

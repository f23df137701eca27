// The FP8 main loop of the wgmma kernel.
//
// The FP8 tensor cores keep only about 13 bits of a sum, so each chunk is summed afresh, then scaled and added to the
// totals in fp32. Wide tiles do that for half their tokens at a time, with the same fragments. Meanwhile the other
// warpgroups have the tensor cores.
//
// While those run, a warp issues only about one instruction in three clocks, so the additions alone take most of the
// other group's turn. So the waits and the scales of the next chunk are dealt with under the warp's own MMAs, and each
// way of scaling has a loop of its own.
#pragma once

#include <numeric>

#include "cuda/sm90/wgmma_fp8_cursor.cuh"

namespace blockscale::gpu {

template <class Config>
class Fp8WarpTile;

template <class Encoding, Scaling XScaling, WgmmaShape Shape, int Tokens = Shape.tokens>
struct Fp8Config : TileConfig<Encoding, Shape, Tokens> {
  template <int Width>
  using Narrowed = Fp8Config<Encoding, XScaling, Shape, Width>;
  using Tile = Fp8WarpTile<Fp8Config>;
  using Decode = Fp8Codec<Encoding>;
  static constexpr Scaling kScaling = XScaling;
  static constexpr bool kTakesTurns = false;
  static constexpr bool kEndsSwapped = Shape.is_fused && XScaling == Scaling::kByGroup;

  /// Blockwise and folded codes need no decoding, so the tensor cores read them from shared memory too.
  static constexpr bool kDecodes = !Encoding::kIsBlockwise;
  /// Whether the loop turns while its last MMAs run, so that its first turn adds zeros. That gains 3% at these widths
  /// and loses at the others. With a second loop beside it, ptxas would serialise the MMAs.
  static constexpr bool kRotates =
      !kDecodes && XScaling != Scaling::kAsRecorded && Tokens % 128 == 0 && Shape.ragged != Ragged::kTokens;
  static constexpr int kParts = Tokens == Shape.tokens ? Shape.parts(kDecodes) : 1;
  static constexpr int kPartTokens = Tokens / kParts;
  /// Tokens that share a scale, when they are scaled by group. A swapped tile need not start at a block of w.
  static constexpr int kGroupTokens =
      XScaling == Scaling::kAsRecorded ? ScaleRecord::group_tokens(Shape.tokens) : std::gcd(kPartTokens, 128);

  /// Whether the loader copies the scales of w one by one, and how many tokens share each that it copies of x.
  static constexpr bool kGathersW = Encoding::kIsBlockwise && !std::is_same_v<Encoding, Folded>;
  static constexpr int kGatheredTokens = XScaling == Scaling::kAsRecorded ? 0
                                         : XScaling == Scaling::kByToken  ? 1
                                                                          : kGroupTokens;

  static constexpr bool kHasRowTops = Encoding::kBits == 4;
  static constexpr int kFixedTop = 0;
  static constexpr bool kReadsStates = kDecodes;
  static constexpr bool kHasWideRows = std::is_same_v<Encoding, Mxfp4>;

  using Operand =
      std::conditional_t<std::is_same_v<typename Decode::Operand, E4M3>, cute::float_e4m3_t, cute::float_e5m2_t>;
  using Mma = std::conditional_t<kDecodes, RegisterMma<Operand, cute::float_e4m3_t, kPartTokens, 32>,
                                 SharedMma<Operand, cute::float_e4m3_t, kPartTokens, 32>>;
};

template <class Config>
class Fp8WarpTile : public TileSums<Config::kTokens> {
 public:
  using E = typename Config::E;
  using Decode = typename Config::Decode;

  /// `records` has one for each stage of x. `is_wide` says that some row of the warpgroup cannot be folded.
  __device__ __forceinline__ void multiply(Ring& w, Ring& x, int chunks, const uint8_t* records, RowScales w_scales,
                                           uint32_t tops, bool is_wide, bool has_guards) {
    Cursor at(w, x, chunks, records, w_scales, tops, has_guards);
    at.open();
    if (kDefersRows && !is_wide) this->factor = at.decode.scale;
    if constexpr (!kIsRecorded && !E::kIsMx) {
      run<Config::kScaling>(at);
    } else {
      do {
        if (kIsRecorded && __all_sync(~0U, !is_wide && at.template is_scaled<Scaling::kByGroup>())) {
          run<Scaling::kByGroup>(at);
        } else if (__all_sync(~0U, !is_wide && at.template is_scaled<Scaling::kByToken>())) {
          run<Scaling::kByToken>(at);
        } else {
          if (kDefersRows && kIsRecorded && __any_sync(~0U, at.least_group() == ScaleRecord::kHuge)) {
            this->apply_factor();
            is_wide = true;
          }
          add_by_block(at, kDefersRows && !is_wide);
        }
      } while (at.left > 0);
    }
  }

 private:
  using Cursor = Fp8Cursor<Config>;
  static constexpr int kBlocks = Cursor::kBlocks;
  static constexpr int kParts = Config::kParts;
  static constexpr int kPartSums = Config::kPartTokens / 2;
  static constexpr int kPartRuns = Config::kPartTokens / 16;  ///< of 16 tokens, four of which a lane holds

  static constexpr int kPartGroups = ceil_div(Config::kPartTokens, Config::kGroupTokens);

  static constexpr bool kIsRecorded = Cursor::kIsRecorded;

  /// Runs whose scales are loaded under the MMAs, as far as the registers go.
  static constexpr int kEarlyRuns = [] {
    if (kIsRecorded) return 1;
    if (Config::kIsLight) return std::min(kPartRuns, 2);
    return Config::kTokens == 128 || Config::kTokens == 160 ? 8 : std::min(kPartRuns, 4);
  }();

  /// A folded FP4 row has one scale, which waits in `factor` unless the sums could overflow without it.
  static constexpr bool kDefersRows = E::kBits == 4;

  /// Where the rows share a scale, it is multiplied into those of the tokens: half the products, and most under the
  /// MMAs.
  static constexpr bool kScalesTokens = std::is_same_v<E, Square>;

  /// The sums of one part of a chunk, and what they are to be multiplied by.
  struct Partial {
    float sums[kPartSums];
    float2 of_group[kPartGroups];
    float2 rows;
    float4 of_run[kEarlyRuns];
    const uint8_t* tokens;
  };

  /// Takes chunks for as long as they are scaled in this way.
  template <Scaling Way>
  __device__ __forceinline__ void run(Cursor& at) {
    constexpr bool kRotates = Config::kRotates;
    Partial partial{.tokens = at.record() + at.token_offset};
    typename Cursor::Stages held{-1, -1};
    const auto finish_chunk = [&] {
      finish_mmas(partial.sums);
      if (Way == Scaling::kByGroup) at.release(held, 0);
      const uint32_t loaded = add<Way>(kParts - 1, partial);
      if (Way == Scaling::kByToken) at.release(held, loaded);
    };

    bool goes_on;
#pragma unroll 1
    do {
      if (kRotates) finish_chunk();
      Fragment a[kBlocks];
      if (Config::kDecodes) at.decode_blocks(a);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        cute::warpgroup_arrive();
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) at.slabs.multiply(a[block], part, block, partial.sums, block > 0);
        cute::warpgroup_commit_batch();
        load_scales<Way>(at, part, partial);
        if (part == kParts - 1) break;
        finish_mmas(partial.sums);
        add<Way>(part, partial);
      }
      held = at.advance();
      goes_on = at.left > 0;
      if (goes_on) {
        at.open();
        if (kIsRecorded || Cursor::kIsLowered) goes_on = __all_sync(~0U, at.template is_scaled<Way>());
      }
      if (!kRotates) finish_chunk();
    } while (goes_on);
    if (kRotates) finish_chunk();
  }

  template <Scaling Way>
  __device__ __forceinline__ static void load_scales(const Cursor& at, int part, Partial& partial) {
    partial.rows = at.decode.scale;
    if constexpr (Way == Scaling::kByToken) {
      partial.tokens = at.record() + at.token_offset;

#pragma unroll
      for (int i = 0; i < kEarlyRuns; ++i) partial.of_run[i] = load_run(partial, part * kPartRuns + i);
    } else {
#pragma unroll
      for (int i = 0; i < kPartGroups; ++i) {
        const int group = part * Config::kPartTokens / Config::kGroupTokens + i;
        const float own = !kIsRecorded ? load_now<float>(at.record() + 4 * group)
                          : group == 0 ? at.groups.x
                                       : at.groups.y;
        // An addition is quicker with one of its operands in a uniform register.
        const float shared = __int_as_float(__reduce_max_sync(~0U, __float_as_int(own)));
        partial.of_group[i] =
            kDefersRows ? float2{shared, shared} : float2{product(own, partial.rows.x), product(own, partial.rows.y)};
      }
    }
  }

  __device__ __forceinline__ static float4 load_run(const Partial& partial, int run) {
    float4 four = load_now<float4>(partial.tokens + 64 * run);
    if constexpr (kScalesTokens) {
      for (float* scale : {&four.x, &four.y, &four.z, &four.w}) {
        *scale = product(*scale, partial.rows.x);
        cute::warpgroup_fence_operand(*scale);
      }
    }
    return four;
  }

  /// Returns a word of the last scales that it read.
  template <Scaling Way>
  __device__ __forceinline__ uint32_t add(int part, const Partial& partial) {
    if constexpr (Way == Scaling::kByGroup) {
#pragma unroll
      for (int i = 0; i < kPartSums; ++i) {
        const float2 scale = partial.of_group[2 * (i & -8) / Config::kGroupTokens];
        float& sum = this->sums[part * kPartSums + i];
        sum = fmaf(partial.sums[i], i / 2 % 2 == 0 ? scale.x : scale.y, sum);
      }
      return 0;
    } else {
      float4 four;
      add_by_token<!kDefersRows && !kScalesTokens>(part, partial.sums, partial.rows, [&](int run) {
        const int in_part = run - part * kPartRuns;
        four = in_part < kEarlyRuns ? partial.of_run[in_part] : load_run(partial, run);
        return four;
      });
      return __float_as_uint(four.x);
    }
  }

  /// Takes one chunk whose scales may have any span: multiplies one block at a time, `folded` or as bare codes.
  __device__ __forceinline__ void add_by_block(Cursor& at, bool folded) {
    const Decode decode = at.load_scales();
    const auto slabs = at.slabs;
#pragma unroll 1
    for (int block = 0; block < kBlocks; ++block) {
      const BlockWords<E> words = Config::kDecodes ? at.load_block(block) : BlockWords<E>{};
      ScaledFragment own = folded ? ScaledFragment{decode.folded(words, block), {1, 1}} : decode.bare(words, block);
      if constexpr (Cursor::kIsLowered) {
        if ((at.atoms()[Atom<E>::kGuardOffset] & lowering::kBare) == 0) {
          decode.clear_wrapped(own.fragment, block);
          own.scale = decode.scale;
        }
      }
      if (Config::kDecodes) own.fragment = in_registers(own.fragment);
      const bool is_packed = kIsRecorded && block > 0;
      const uint8_t* tokens =
          at.record() + at.token_offset +
          (is_packed ? ScaleRecord::other_blocks(Config::kShape.tokens) - ScaleRecord::kFirstBlock : 0);
      const int shift = is_packed ? ScaleRecord::shift(block) : 0;
      const uint32_t mask = is_packed ? ScaleRecord::kPowerBits : ~0U;
      if constexpr (Cursor::kIsFolded) {
        const auto rows = bits_as<uint2>(
            at.load_scales(is_packed ? ScaleRecord::other_blocks(at.w_scales.rows) - ScaleRecord::kFirstBlock : 0)
                .scale);
        own.scale = bits_as<float2>(uint2{rows.x << shift & mask, rows.y << shift & mask});
      }
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        float partial[kPartSums];
        cute::warpgroup_arrive();
        slabs.multiply(own.fragment, part, block, partial, false);
        cute::warpgroup_commit_batch();
        finish_mmas(partial);
        add_by_token<true>(part, partial, own.scale, [&](int run) {
          Words four = load_as<Words>(tokens + 64 * run);
#pragma unroll
          for (uint32_t& word : four.word) word = word << shift & mask;
          return bits_as<float4>(four);
        });
      }
    }
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
    at.release(at.advance(), 0);
    if (at.left > 0) at.open();
  }

  /// `scales_of(run)` gives those of the lane's four tokens in a run of 16.
  template <bool ScalesRows, class ScalesOf>
  __device__ __forceinline__ void add_by_token(int part, const float (&partial)[kPartSums], float2 rows,
                                               ScalesOf scales_of) {
#pragma unroll
    for (int run = 0; run < kPartRuns; ++run) {
      const float4 four = scales_of(part * kPartRuns + run);
      const float tokens[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = this->sums[part * kPartSums + 8 * run + i];
        const float token = tokens[i / 4 * 2 + i % 2];
        sum = fmaf(partial[8 * run + i], ScalesRows ? product(token, i / 2 % 2 == 0 ? rows.x : rows.y) : token, sum);
      }
    }
  }

  /// Of two scales. Rounding towards zero keeps it finite, so that a block of zeros adds zero whatever its scale.
  __device__ static float product(float a, float b) { return __fmul_rz(a, b); }

  /// Keeps the compiler from moving the load to its use.
  template <class V>
  __device__ static V load_now(const uint8_t* from) {
    const uint32_t address = cute::cast_smem_ptr_to_uint(from);
    V v;
    if constexpr (sizeof v == 4) {
      asm volatile("ld.volatile.shared.f32 %0, [%1];" : "=f"(v) : "r"(address));
    } else {
      asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
                   : "r"(address));
    }
    return v;
  }
};

}  // namespace blockscale::gpu

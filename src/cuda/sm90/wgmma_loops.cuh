// The two main loops of the wgmma kernel. Both take a warp's 16 rows of w through a range of chunks, from the same
// rings into the same accumulators.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm90.hpp>

#include "cuda/codec.cuh"
#include "cuda/sm90/async.cuh"

namespace blockscale::gpu {

template <class Encoding, class XType, int Tokens>
struct WgmmaConfig {
  using E = Encoding;
  using X = XType;
  using Decode = Codec<E, X>;
  static constexpr WgmmaShape kShape{Tokens};
  static constexpr int kTokens = Tokens;
  static constexpr int kSums = Tokens / 2;
  static constexpr bool kIsLight = kShape.is_light();
  static constexpr int kLoaderThreads = kShape.loader_threads();
  static constexpr int kMaxThreads = kShape.max_groups() * kGroupThreads + kLoaderThreads;
  static constexpr int kPieceTokens = kShape.piece_tokens();

  /// What the loading warpgroup gives up, the others share.
  static constexpr int kLoaderRegisters = kShape.max_groups() == 2 ? 40 : 32;
  static constexpr int kMathRegisters = kShape.max_groups() == 2 ? 232 : kShape.max_groups() == 3 ? 160 : 112;

  static constexpr int kSlabCols = 64;
  static constexpr int kSlabBytes = Tokens * kSlabCols * 2;
  static constexpr int kXStageBytes = kShape.x_stage_bytes();
  static constexpr int kXStageSteps = kShape.x_stage_cols() / kStepCols;

  /// Steps decoded and issued together. Two such batches of 4 registers a step are alive at a time.
  static constexpr int kBatchSteps = Tokens <= 64 || Tokens > 192 ? 4 : 2;

  using Operand = std::conditional_t<Decode::kIsBf16, cute::bfloat16_t, cute::half_t>;
  using Mma = decltype(cute::SM90::GMMA::rs_op_selector<Operand, Operand, float,
                                                        cute::Shape<cute::_64, cute::Int<Tokens>, cute::_16>>());
  static_assert(sizeof(typename Mma::CRegisters) == kSums * sizeof(float));
};

/// A ring's barriers. The loader completes `full`; one lane of each multiplying warp arrives on `empty`.
struct RingBarriers {
  FullBarrier full[kMaxStages];
  EmptyBarrier empty[kMaxStages];
};

/// A multiplying warp's end of a ring.
struct RingReader {
  RingBarriers& barriers;
  const uint8_t* data;
  int stage_bytes;
  int stages;
  RingPosition position{};

  __device__ const uint8_t* acquire() const {
    barriers.full[position.stage].wait(position.phase);
    return data + position.stage * stage_bytes;
  }

  /// Moves on, and returns the stage to release once it has been read.
  __device__ int advance() {
    const int stage = position.stage;
    position.advance(stages);
    return stage;
  }

  __device__ void release(int stage) const {
    if (cute::elect_one_sync()) barriers.empty[stage].arrive();
  }
};

template <class Config>
class WarpTile {
 public:
  using E = typename Config::E;
  using Decode = typename Config::Decode;

  /// Sum 4i + 2h + j is of token 8i + 2t + j and row g + 8h.
  float sums[Config::kSums] = {};
  /// What the sums of the top and the bottom row must still be multiplied by.
  float2 factor{1, 1};

  /// Folds the scales' exponents into the weights. `tops` is the top exponent of each row, packed.
  ///
  /// While the tensor cores run one batch of steps, the warp decodes the next. An fp32 scale leaves a significand
  /// that no 16-bit weight can hold, so the sums are kept in units of the current one, and converted at each chunk.
  __device__ void multiply(RingReader& w, RingReader& x, int chunks, int scale_bytes, int lane, uint32_t tops) {
    constexpr int kBatch = Config::kBatchSteps;
    int x_in_use = -1;
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const uint8_t* atom = w.acquire();
      const RawScales scales = prepared_scales<E>(atom, scale_bytes, lane / 4, lane % 4);
      uint32_t multipliers[2];
      if constexpr (E::kIsNvfp4) {
        multipliers[0] = Decode::nvfp4_multipliers(scales, 0);
        multipliers[1] = Decode::nvfp4_multipliers(scales, 1);
      } else {
        multipliers[0] = multipliers[1] = Decode::exponent_multipliers(scales, tops);
      }

      uint32_t words[4];
      uint32_t multiplier = multipliers[0];
      uint32_t x_address = 0;
#pragma unroll
      for (int first = 0; first < kAtomSteps; first += kBatch) {
        Fragment a[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int step = first + i;
          if (step % kStepsPerLoad == 0) load_words(atom, step, lane, words);
          if (E::kIsNvfp4 || (E::kIsMx && step % 2 == 0))
            multiplier = __shfl_sync(~0U, multipliers[step % 2], step / 2, 4);
          a[i] = Decode::scaled(fragment(words, step % kStepsPerLoad), multiplier);
#pragma unroll
          for (uint32_t& reg : a[i].reg) cute::warpgroup_fence_operand(reg);
        }
        if (first + kBatch == kAtomSteps) w.release(w.advance());
        if (E::kIsBlockwise && first == 0) rescale(scales);

        const bool starts_stage = first % Config::kXStageSteps == 0;
        if (starts_stage) x_address = cute::cast_smem_ptr_to_uint(x.acquire());
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          issue(a[i], x_descriptor(x_address, (first + i) % Config::kXStageSteps),
                std::make_index_sequence<Config::kSums>());
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (starts_stage) {
          if (first > 0 || chunk > 0) x.release(x_in_use);
          x_in_use = x.advance();
        }
      }
    }
    finish_mmas();
    x.release(x_in_use);
    factor.x *= Decode::restoring_factor(tops & 0xFFFF);
    factor.y *= Decode::restoring_factor(tops >> 16);
  }

  /// For scales of any span and K of any length: multiplies the bare codes of each 32 columns with mma.sync, and
  /// scales and adds their sums in fp32.
  __device__ void multiply_exactly(RingReader& w, RingReader& x, int chunks, int scale_bytes, int lane) {
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const uint8_t* atom = w.acquire();
#pragma unroll 1
      for (int step = 0; step < kAtomSteps; step += 2) {
        const RawScales scales = prepared_scales<E>(atom, scale_bytes, lane / 4, step / 2);
        Fragment a[2];
#pragma unroll
        for (int s = 0; s < 2; ++s) {
          uint32_t words[4] = {};
#pragma unroll
          for (int half = 0; half < Atom<E>::kCellsPerStep; ++half) {
            words[half] = load_as<uint32_t>(atom + Atom<E>::cell_offset(step + s, half, lane / 4) + 4 * (lane % 4));
          }
          a[s] = Decode::scaled(fragment(words, 0), E::kIsNvfp4 ? Decode::nvfp4_multipliers(scales, s) : Decode::kUnit);
        }
        const auto scale_of = [](uint32_t bits) {
          return E::kIsNvfp4 ? Decode::restoring_factor(Decode::Range::kTop) : E::BlockScale::decode(bits);
        };
        const float scale[2] = {scale_of(scales.top), scale_of(scales.bottom)};

        const uint8_t* slab = x.acquire() + step % Config::kXStageSteps / 4 * Config::kSlabBytes;
        const uint8_t* cell = slab + lane % 8 * 128 + ((step % 4 * 2 + lane / 8) ^ lane % 8) * 16;
#pragma unroll
        for (int i = 0; i < Config::kTokens / 8; ++i) {
          uint32_t b[4];
          load_matrices(cell + i * 1024, b);
          float block[4] = {};
          Decode::mma(block, a[0], b[0], b[1]);
          Decode::mma(block, a[1], b[2], b[3]);
#pragma unroll
          for (int c = 0; c < 4; ++c) sums[4 * i + c] = fmaf(block[c], scale[c / 2], sums[4 * i + c]);
        }
        if ((step + 2) % Config::kXStageSteps == 0) x.release(x.advance());
      }
      w.release(w.advance());
    }
  }

 private:
  static constexpr int kStepsPerLoad = 4 / Atom<E>::kCellsPerStep;

  __device__ static void load_matrices(const uint8_t* row, uint32_t (&words)[4]) {
    cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(row), words[0], words[1], words[2],
                                  words[3]);
  }

  __device__ static void load_words(const uint8_t* atom, int step, int lane, uint32_t (&words)[4]) {
    constexpr int kCells = Atom<E>::kCellsPerStep;
    load_matrices(atom + Atom<E>::cell_offset(step + lane / 8 / kCells, lane / 8 % kCells, lane % 8), words);
  }

  __device__ static Fragment fragment(const uint32_t (&words)[4], int step) {
    if constexpr (E::kBits == 4) {
      return Decode::from_fp4(words[step]);
    } else {
      return Decode::from_fp8(words[2 * step], words[2 * step + 1]);
    }
  }

  /// K-major with the 128-byte swizzle: 1024 bytes from eight tokens to the next eight.
  __device__ static uint64_t x_descriptor(uint32_t stage, int step) {
    constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32;
    return kLayout | ((stage & 0x3FFFF) / 16 + (step / 4 * Config::kSlabBytes + step % 4 * kStepCols * 2) / 16);
  }

  template <size_t... I>
  __device__ void issue(const Fragment& a, uint64_t b, std::index_sequence<I...>) {
    Config::Mma::fma(a.reg[0], a.reg[1], a.reg[2], a.reg[3], b, sums[I]...);
  }

  __device__ void finish_mmas() {
    cute::warpgroup_wait<0>();
#pragma unroll
    for (float& sum : sums) cute::warpgroup_fence_operand(sum);
  }

  __device__ void rescale(RawScales scales) {
    const auto ratio = [](float& unit, uint32_t scale) {
      const float from = unit;
      unit = __uint_as_float((scale & 0x007FFFFF) | 0x3F800000);
      // One Newton step rounds the quotient correctly, so that equal scales change nothing.
      const float reciprocal = __fdividef(1, unit);
      const float quotient = from * reciprocal;
      return fmaf(fmaf(-quotient, unit, from), reciprocal, quotient);
    };
    const float ratios[2] = {ratio(factor.x, scales.top), ratio(factor.y, scales.bottom)};
    finish_mmas();
#pragma unroll
    for (int i = 0; i < Config::kSums; ++i) {
      sums[i] *= ratios[i / 2 % 2];
      cute::warpgroup_fence_operand(sums[i]);
    }
  }
};

}  // namespace blockscale::gpu

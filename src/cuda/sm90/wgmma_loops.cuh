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

  static constexpr int kBlocksPerSm = kShape.max_groups_in_half_sm() == kShape.max_groups() ? 2 : 1;

  /// What the loading warpgroup gives up, the others share.
  static constexpr int kLoaderRegisters = kShape.max_groups() == 2 ? 40 : 32;
  static constexpr int kMathRegisters = kShape.max_groups() == 2 ? 232 : kShape.max_groups() == 3 ? 160 : 112;

  static constexpr int kSlabCols = 64;
  static constexpr int kSlabBytes = Tokens * kSlabCols * 2;
  static constexpr int kXStageBytes = kShape.x_stage_bytes();
  static constexpr int kXStageSteps = kShape.x_stage_cols() / kStepCols;

  /// Steps decoded and issued together. Two such batches of 4 registers a step are alive at a time.
  static constexpr int kBatchSteps = Tokens == 32 || (Tokens > 128 && Tokens != 192) ? 4 : 2;

  using Operand = std::conditional_t<Decode::kIsBf16, cute::bfloat16_t, cute::half_t>;
  using Mma = decltype(cute::SM90::GMMA::rs_op_selector<Operand, Operand, float,
                                                        cute::Shape<cute::_64, cute::Int<Tokens>, cute::_16>>());
  static_assert(sizeof(typename Mma::CRegisters) == kSums * sizeof(float));
};

template <class Config>
class WarpTile {
 public:
  using E = typename Config::E;
  using Decode = typename Config::Decode;

  /// Two groups that share the tensor cores evenly reach the end of a chunk together, and leave them idle while both
  /// rescale. Issuing whole chunks in turn hides the rescaling of one under the MMAs of the other.
  struct Turns {
    static constexpr bool kPays = E::kIsBlockwise && WgmmaShape{Config::kTokens}.takes_turns();
    int group;
    bool are_taken;

    /// Once for each kernel. The first turn is the first group's.
    __device__ void start() const {
      if (group == 1) pass();
    }
    __device__ void wait() const {
      if (kPays && are_taken) cutlass::arch::NamedBarrier::sync(2 * kGroupThreads, group);
    }
    __device__ void pass() const {
      if (kPays && are_taken) cutlass::arch::NamedBarrier::arrive(2 * kGroupThreads, group ^ 1);
    }
  };

  /// Sum 4i + 2h + j is of token 8i + 2t + j and row g + 8h.
  float sums[Config::kSums] = {};
  /// What the sums of the top and the bottom row must still be multiplied by.
  float2 factor{1, 1};

  /// Folds the scales' exponents into the weights. `tops` is the top exponent of each row, packed.
  ///
  /// While the tensor cores run one batch of steps, the warp decodes the next. An fp32 scale leaves a significand
  /// that no 16-bit weight can hold, so the sums are kept in units of the current one, and converted at each chunk.
  __device__ void multiply(Ring& w, Ring& x, int chunks, int scale_bytes, uint32_t tops, Turns turns) {
    constexpr int kBatch = Config::kBatchSteps;
    constexpr int kCells = Atom<E>::kCellsPerStep;
    // ldmatrix takes the address of one cell from each lane. The pattern of a load repeats every four steps.
    const int lane = threadIdx.x % 32;
    const int scale_offset = pinned(Atom<E>::scale_offset(lane / 4, lane % 4, scale_bytes));
    int cell_offsets[kCells];
#pragma unroll
    for (int i = 0; i < kCells; ++i) {
      cell_offsets[i] = pinned(Atom<E>::cell_offset(2 * i + lane / 8 / kCells, lane / 8 % kCells, lane % 8));
    }
    const uint8_t* atom = w.stage();
    const auto load_words = [&](int step) {
      return load_matrices(atom + cell_offsets[step % 4 / kStepsPerLoad] + Atom<E>::cell_offset(step & 4, 0, 0));
    };

    // Each load is made one load's worth of steps before it is decoded.
    w.wait_until_full();
    RawScales next_scales = prepared_scales<E>(atom + scale_offset, scale_bytes);
    Multipliers next_multipliers = multipliers_of(next_scales, tops);
    Words next_words = load_words(0);
    int x_in_use = -1;
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const RawScales scales = next_scales;
      const Multipliers multipliers = next_multipliers;
      uint32_t multiplier = multipliers.of_step[0];
      Words words;
      int w_in_use = 0;
      uint32_t x_address = 0;
#pragma unroll
      for (int first = 0; first < kAtomSteps; first += kBatch) {
        const bool starts_stage = first % Config::kXStageSteps == 0;
        Fragment a[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int step = first + i;
          if (step % kStepsPerLoad == 0) {
            words = next_words;
            if (step + kStepsPerLoad == kAtomSteps) {
              w_in_use = w.advance();
              // The last chunk reads its own atom again, which spares the loads a branch.
              if (chunk + 1 < chunks) {
                w.wait_until_full();
                atom = w.stage();
              }
              next_scales = prepared_scales<E>(atom + scale_offset, scale_bytes);
              next_multipliers = multipliers_of(next_scales, tops);
            }
            next_words = load_words((step + kStepsPerLoad) % kAtomSteps);
          }
          if (E::kIsNvfp4 || (E::kIsMx && step % 2 == 0)) {
            multiplier = __shfl_sync(~0U, multipliers.of_step[step % 2], step / 2, 4);
          }
          a[i] = Decode::scaled(fragment(words, step % kStepsPerLoad), multiplier);
        }
        if (starts_stage) {
          x.wait_until_full();
          x_address = cute::cast_smem_ptr_to_uint(x.stage());
        }
#pragma unroll
        for (int i = 0; i < kBatch * 4; ++i) cute::warpgroup_fence_operand(a[i / 4].reg[i % 4]);
        if (E::kIsBlockwise && first == 0) rescale(scales);

        if (first == 0) turns.wait();
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          issue(a[i], x_descriptor(x_address, (first + i) % Config::kXStageSteps),
                std::make_index_sequence<Config::kSums>());
        }
        cute::warpgroup_commit_batch();
        if (first + kBatch == kAtomSteps) turns.pass();
        cute::warpgroup_wait<1>();
        if (first + kBatch == kAtomSteps) w.release(w_in_use);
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
  __device__ void multiply_exactly(Ring& w, Ring& x, int chunks, int scale_bytes, Turns turns) {
    const int lane = threadIdx.x % 32;
    for (int chunk = 0; chunk < chunks; ++chunk) {
      turns.wait();
      turns.pass();
      w.wait_until_full();
      const uint8_t* atom = w.stage();
#pragma unroll 1
      for (int step = 0; step < kAtomSteps; step += 2) {
        const RawScales scales =
            prepared_scales<E>(atom + Atom<E>::scale_offset(lane / 4, step / 2, scale_bytes), scale_bytes);
        Fragment a[2];
#pragma unroll
        for (int s = 0; s < 2; ++s) {
          Words words{};
#pragma unroll
          for (int half = 0; half < Atom<E>::kCellsPerStep; ++half) {
            words.word[half] =
                load_as<uint32_t>(atom + Atom<E>::cell_offset(step + s, half, lane / 4) + 4 * (lane % 4));
          }
          a[s] = Decode::scaled(fragment(words, 0), E::kIsNvfp4 ? Decode::nvfp4_multipliers(scales, s) : Decode::kUnit);
        }
        const auto scale_of = [](uint32_t bits) {
          return E::kIsNvfp4 ? Decode::restoring_factor(Decode::Range::kTop) : E::BlockScale::decode(bits);
        };
        const float scale[2] = {scale_of(scales.top), scale_of(scales.bottom)};

        x.wait_until_full();
        const uint8_t* slab = x.stage() + step % Config::kXStageSteps / 4 * Config::kSlabBytes;
        const uint8_t* cell = slab + lane % 8 * 128 + ((step % 4 * 2 + lane / 8) ^ lane % 8) * 16;
#pragma unroll
        for (int i = 0; i < Config::kTokens / 8; ++i) {
          const Words b = load_matrices(cell + i * 1024);
          float block[4] = {};
          Decode::mma(block, a[0], b.word[0], b.word[1]);
          Decode::mma(block, a[1], b.word[2], b.word[3]);
#pragma unroll
          for (int c = 0; c < 4; ++c) sums[4 * i + c] = fmaf(block[c], scale[c / 2], sums[4 * i + c]);
        }
        if ((step + 2) % Config::kXStageSteps == 0) x.finish_reading();
      }
      w.finish_reading();
    }
  }

 private:
  static constexpr int kStepsPerLoad = 4 / Atom<E>::kCellsPerStep;

  /// For the two steps of the lane's quarter. The other lanes of its row get them by shuffle.
  struct Multipliers {
    uint32_t of_step[2];
  };

  __device__ static Multipliers multipliers_of(RawScales scales, uint32_t tops) {
    if constexpr (E::kIsNvfp4) {
      return {Decode::nvfp4_multipliers(scales, 0), Decode::nvfp4_multipliers(scales, 1)};
    } else {
      return {Decode::exponent_multipliers(scales, tops), 0};
    }
  }

  __device__ static Words load_matrices(const uint8_t* row) {
    Words words;
    uint32_t (&w)[4] = words.word;
    cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(row), w[0], w[1], w[2], w[3]);
    return words;
  }

  __device__ static Fragment fragment(const Words& words, int step) {
    if constexpr (E::kBits == 4) {
      return Decode::from_fp4(words.word[step]);
    } else {
      return Decode::from_fp8(words.word[2 * step], words.word[2 * step + 1]);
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
      float reciprocal;
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(unit));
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

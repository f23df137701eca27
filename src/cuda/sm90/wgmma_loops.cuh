// The two 16-bit main loops of the wgmma kernel. Both take a warp's 16 rows of w through a range of chunks, from the
// same rings into the same accumulators.
#pragma once

#include "cuda/sm90/wgmma_tile.cuh"

namespace blockscale::gpu {

template <class Config>
class WarpTile;

template <class Encoding, class XType, WgmmaShape Shape, int Tokens = Shape.tokens>
struct WgmmaConfig : TileConfig<Encoding, Shape, Tokens> {
  template <int Width>
  using Narrowed = WgmmaConfig<Encoding, XType, Shape, Width>;
  using Tile = WarpTile<WgmmaConfig>;
  using Decode = Codec<Encoding, XType>;
  static constexpr bool kTakesTurns = Encoding::kIsBlockwise && Shape.takes_turns();
  static constexpr int kXStageSteps = Shape.x_stage_cols() / kStepCols;

  /// Whether a row's scales are folded under its own largest, or else under `kFixedTop`.
  static constexpr bool kHasRowTops = Decode::Range::kPerRow;
  static constexpr int kFixedTop = Decode::Range::kTop;
  static constexpr bool kReadsStates = !Encoding::kIsNvfp4;
  static constexpr bool kHasWideRows = kReadsStates;
  static constexpr bool kGathersW = false;
  static constexpr int kGatheredTokens = 0;

  /// Steps decoded and issued together. Two such batches of 4 registers a step are alive at a time.
  static constexpr int kBatchSteps =
      Tokens == 32 || 2 * Tokens <= Shape.tokens || (Shape.tokens > 128 && Tokens != 192) ? 4 : 2;

  /// ptxas keeps the fragments that are in flight when a loop turns in registers of their own throughout the kernel.
  /// With several loops there is no room for that, so they wait for their MMAs at the end of each chunk.
  static constexpr bool kDrains = Shape.ragged == Ragged::kTokens && Tokens < 192;

  using Operand = std::conditional_t<Decode::kIsBf16, cute::bfloat16_t, cute::half_t>;
  using Mma = RegisterMma<Operand, Operand, Tokens, kStepCols>;
};

template <class Config>
class WarpTile : public TileSums<Config::kTokens> {
 public:
  using E = typename Config::E;
  using Decode = typename Config::Decode;
  using Turns = GroupTurns<Config::kTakesTurns>;
  using TileSums<Config::kTokens>::sums;
  using TileSums<Config::kTokens>::factor;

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
          x_address = slab_start(x.stage());
        }
#pragma unroll
        for (int i = 0; i < kBatch * 4; ++i) cute::warpgroup_fence_operand(a[i / 4].reg[i % 4]);
        if (E::kIsBlockwise && first == 0) rescale(scales);

        if (first == 0) turns.wait();
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int step = (first + i) % Config::kXStageSteps;
          issue<typename Config::Mma>(a[i], slab_descriptor(x_address, step / 4 * Config::kSlabBytes + step % 4 * 32),
                                      sums);
        }
        cute::warpgroup_commit_batch();
        if (first + kBatch == kAtomSteps) turns.pass();
        Config::kDrains&& first + kBatch == kAtomSteps ? cute::warpgroup_wait<0>() : cute::warpgroup_wait<1>();
        if (first + kBatch == kAtomSteps) w.release(w_in_use);
        if (starts_stage) {
          if (first > 0 || chunk > 0) x.release(x_in_use);
          x_in_use = x.advance();
        }
      }
    }
    finish_mmas(sums);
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

  __device__ static Fragment fragment(const Words& words, int step) {
    if constexpr (E::kBits == 4) {
      return Decode::from_fp4(words.word[step]);
    } else {
      return Decode::from_fp8(words.word[2 * step], words.word[2 * step + 1]);
    }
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
    finish_mmas(sums);
#pragma unroll
    for (int i = 0; i < Config::kSums; ++i) {
      sums[i] *= ratios[i / 2 % 2];
      cute::warpgroup_fence_operand(sums[i]);
    }
  }
};

}  // namespace blockscale::gpu

// Instantiates the Hopper kernels for the FP8 tensor cores. The build compiles this file once for each encoding,
// with groups and without, and with an ending and without.
#include "cuda/sm90/wgmma.cuh"
#include "cuda/sm90/wgmma_fp8.cuh"

namespace blockscale::gpu {
namespace {

template <Scaling XScaling, Ragged kRagged, bool IsFused>
constexpr const auto& tokens_for() {
  if constexpr (IsFused && XScaling == Scaling::kByGroup) {
    return kSwappedFusedTokens;
  } else if constexpr (kRagged == Ragged::kNothing) {
    return either<IsFused, kFusedTokens, kWgmma8Tokens>();
  } else if constexpr (kRagged == Ragged::kTokens) {
    return kGroupedTokens;
  } else {
    return kWholeGroupedTokens;
  }
}

template <class E, Scaling XScaling, Ragged kRagged, bool IsFused = false>
void launch_tile(const Multiplication& job, Stream stream) {
  with_tokens<tokens_for<XScaling, kRagged, IsFused>()>(job.algorithm.tokens, [&](auto n) {
    constexpr WgmmaShape kShape{n, true, kRagged, IsFused};
    // Light tiles wait for memory, and would gain nothing.
    using Own = std::conditional_t<std::is_same_v<E, Square> && kShape.is_light(), Blockwise, E>;
    if constexpr (n >= kLeastTokensToFoldWeights || !std::is_same_v<E, Folded>)
      launch_wgmma<Fp8Config<Own, XScaling, kShape>>(job, stream);
  });
}

}  // namespace

template <class E, bool IsGrouped, bool IsFused>
void multiply_fp8(const Multiplication& job, Stream stream) {
  constexpr Ragged kTokens = IsGrouped ? Ragged::kTokens : Ragged::kNothing;
  constexpr Ragged kRows = IsGrouped ? Ragged::kRows : Ragged::kNothing;
  constexpr Ragged kChunks = IsGrouped ? Ragged::kChunks : Ragged::kNothing;
  const bool is_recorded = std::holds_alternative<FoldedMatrix>(job.algorithm.is_swapped ? job.w : job.x);
  if constexpr (E::kIsBlockwise && !(IsFused && IsGrouped)) {
    if (job.algorithm.folds_w && !job.algorithm.is_swapped)
      return launch_tile<Folded, Scaling::kAsRecorded, kChunks, IsFused>(job, stream);
    if (job.algorithm.is_swapped && !is_recorded) return launch_tile<E, Scaling::kByGroup, kRows, IsFused>(job, stream);
  }
  if constexpr (E::kIsBlockwise && !IsFused) {
    if (job.groups.are_along_k()) return launch_tile<E, Scaling::kByToken, kChunks>(job, stream);
    if (!is_recorded && job.work.format == Format::kFp8_128x128)
      return launch_tile<Square, Scaling::kByToken, kTokens>(job, stream);
  }
  if constexpr (!E::kIsNvfp4) {
    if (!is_recorded) return launch_tile<E, Scaling::kByToken, kTokens, IsFused>(job, stream);
  }
  launch_tile<E, Scaling::kAsRecorded, kTokens, IsFused>(job, stream);
}

template void multiply_fp8<BLOCKSCALE_ENCODING, BLOCKSCALE_GROUPED, BLOCKSCALE_FUSED>(const Multiplication&, Stream);

}  // namespace blockscale::gpu

// Instantiates the Hopper kernels for the FP8 tensor cores. The build compiles this file once for each encoding.
#include "cuda/sm90/wgmma.cuh"
#include "cuda/sm90/wgmma_fp8.cuh"

namespace blockscale::gpu {
namespace {

template <class E, Scaling XScaling>
void launch_tile(const Multiplication& job, Stream stream) {
  with_tokens<kWgmma8Tokens>(job.algorithm.tokens, [&](auto n) {
    if constexpr (n >= kLeastTokensToFoldWeights || !std::is_same_v<E, Folded>)
      launch_wgmma<Fp8Config<E, XScaling, n>>(job, stream);
  });
}

}  // namespace

template <class E>
void multiply_fp8(const Multiplication& job, Stream stream) {
  const bool is_recorded = std::holds_alternative<FoldedMatrix>(job.algorithm.is_swapped ? job.w : job.x);
  if constexpr (E::kIsBlockwise) {
    if (job.algorithm.folds_w && !job.algorithm.is_swapped)
      return launch_tile<Folded, Scaling::kAsRecorded>(job, stream);
    if (job.algorithm.is_swapped && !is_recorded) return launch_tile<E, Scaling::kByGroup>(job, stream);
  }
  if constexpr (!E::kIsNvfp4) {
    if (!is_recorded) return launch_tile<E, Scaling::kByToken>(job, stream);
  }
  launch_tile<E, Scaling::kAsRecorded>(job, stream);
}

template void multiply_fp8<BLOCKSCALE_ENCODING>(const Multiplication&, Stream);

}  // namespace blockscale::gpu

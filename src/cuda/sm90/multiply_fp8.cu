// Instantiates the Hopper kernels for the FP8 tensor cores. The build compiles this file once for each encoding.
#include "cuda/sm90/wgmma.cuh"

namespace blockscale::gpu {

template <class E>
void multiply_fp8(const Multiplication& job, Stream stream) {
  with_tokens<kWgmma8Tokens>(job.algorithm.tokens, [&](auto n) { launch_wgmma<Fp8Config<E, n>>(job, stream); });
}

template void multiply_fp8<BLOCKSCALE_ENCODING>(const Multiplication&, Stream);

}  // namespace blockscale::gpu

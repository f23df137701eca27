// Between the standard layouts and the prepared one. A block takes a strip, and its warps take the atoms in turn.
#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace blockscale::gpu {
namespace {

constexpr int kMaxWarps = 16;

struct Params {
  QuantizedMatrix q;
  PreparedMatrix w;

  __device__ AtomShare first_share() const {
    const unsigned strips = w.layout.strips;
    return {blockIdx.x / strips, static_cast<int>(blockIdx.x % strips), static_cast<int>(threadIdx.y),
            static_cast<int>(threadIdx.x)};
  }

  Grid grid() const { return {dim3(w.shape.batch * w.layout.strips), dim3(32, std::min(w.layout.chunks, kMaxWarps))}; }
};

template <class E>
__global__ __launch_bounds__(kMaxWarps * 32) void pack_kernel(const __grid_constant__ Params params) {
  __shared__ int lowest[kStripRows];
  __shared__ int highest[kStripRows];
  const bool owns_row = threadIdx.y == 0 && threadIdx.x < kStripRows;
  if (owns_row) {
    lowest[threadIdx.x] = RowSummary{}.lowest;
    highest[threadIdx.x] = RowSummary{}.highest;
  }
  __syncthreads();
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();

  RowSummary summaries[2];
  AtomShare share = params.first_share();
  for (; share.chunk < params.w.layout.chunks; share.chunk += blockDim.y) {
    pack_share<E>(params.q, params.w, share, summaries);
  }
  if constexpr (!E::kIsNvfp4) {
    for (int half = 0; half < 2; ++half) {
      atomicMin(&lowest[share.g() + 8 * half], summaries[half].lowest);
      atomicMax(&highest[share.g() + 8 * half], summaries[half].highest);
    }
    __syncthreads();
  }
  if (owns_row) {
    params.w.row_states[int64_t{blockIdx.x} * kStripRows + threadIdx.x] =
        RowSummary{lowest[threadIdx.x], highest[threadIdx.x]}.state<E>();
  }
}

template <class E>
__global__ __launch_bounds__(kMaxWarps * 32) void unpack_kernel(const __grid_constant__ Params params) {
  cudaGridDependencySynchronize();
  for (AtomShare share = params.first_share(); share.chunk < params.w.layout.chunks; share.chunk += blockDim.y) {
    unpack_share<E>(params.w, params.q, share);
  }
}

__global__ void do_nothing(int /*unused*/) {}

}  // namespace

void pack(const QuantizedMatrix& q, const PreparedMatrix& w, Stream stream) {
  const Params params{q, w};
  with_encoding(q.format, [&]<class E>(E) { launch<pack_kernel<E>>(params.grid(), params, stream); });
}

void unpack(const PreparedMatrix& w, const QuantizedMatrix& q, Stream stream) {
  const Params params{q, w};
  with_encoding(q.format, [&]<class E>(E) { launch<unpack_kernel<E>>(params.grid(), params, stream); });
}

void fence(Stream stream) { launch<do_nothing>({.overlaps = false}, 0, stream); }

const void* empty_kernel() { return reinterpret_cast<const void*>(do_nothing); }

}  // namespace blockscale::gpu

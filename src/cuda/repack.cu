// Between the standard layouts and the prepared one. A block takes a strip, and its warps take the atoms in turn.
#include "cuda/codec_fp8.cuh"
#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace blockscale::gpu {
namespace {

constexpr int kMaxWarps = 16;

/// `Other` is the matrix that `w` is packed from, or unpacked to.
template <class Other>
struct Params {
  Other other;
  PreparedMatrix w;

  __device__ AtomShare first_share() const {
    const unsigned strips = w.layout.strips;
    return {blockIdx.x / strips, static_cast<int>(blockIdx.x % strips), static_cast<int>(threadIdx.y),
            static_cast<int>(threadIdx.x)};
  }

  Grid grid() const { return {dim3(w.shape.batch * w.layout.strips), dim3(32, std::min(w.layout.chunks, kMaxWarps))}; }
};

template <class E, class Source>
__global__ __launch_bounds__(kMaxWarps * 32) void pack_kernel(const __grid_constant__ Params<Source> params) {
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

  const PreparedMatrix& w = params.w;
  RowSummary summaries[2];
  AtomShare share = params.first_share();
  for (; share.chunk < w.layout.chunks; share.chunk += blockDim.y) {
    Quarter<E> rows[2];
    load_share(params.other, share, rows);
    pack_share(rows, w, share, summaries);
    if constexpr (std::is_same_v<E, Mxfp8>) {
      if (w.layout.order == Order::k8Bit) Fp8Codec<E>::write_guard(share.atom(w), share.lane, rows);
    }
  }
  for (int half = 0; half < 2; ++half) {
    atomicMin(&lowest[share.g() + 8 * half], summaries[half].lowest);
    atomicMax(&highest[share.g() + 8 * half], summaries[half].highest);
  }
  __syncthreads();
  if (owns_row) {
    w.row_states[int64_t{blockIdx.x} * kStripRows + threadIdx.x] =
        RowSummary{lowest[threadIdx.x], highest[threadIdx.x]}.state<E>();
  }
}

template <class E>
__global__ __launch_bounds__(kMaxWarps *
                             32) void unpack_kernel(const __grid_constant__ Params<QuantizedMatrix> params) {
  cudaGridDependencySynchronize();
  for (AtomShare share = params.first_share(); share.chunk < params.w.layout.chunks; share.chunk += blockDim.y) {
    unpack_share<E>(params.w, params.other, share);
  }
}

__global__ void do_nothing(int /*unused*/) {}

}  // namespace

void pack(const WeightMatrix& source, const PreparedMatrix& w, Stream stream) {
  const auto run = [&]<class Source>(const Source& from) {
    const Params<Source> params{from, w};
    with_encoding(w.format, [&]<class E>(E) { launch<pack_kernel<E, Source>>(params.grid(), params, stream); });
  };
  std::visit(run, source);
}

void unpack(const PreparedMatrix& w, const QuantizedMatrix& q, Stream stream) {
  const Params<QuantizedMatrix> params{q, w};
  with_encoding(q.format, [&]<class E>(E) { launch<unpack_kernel<E>>(params.grid(), params, stream); });
}

void fence(Stream stream) { launch<do_nothing>({.overlaps = false}, 0, stream); }

const void* empty_kernel() { return reinterpret_cast<const void*>(do_nothing); }

}  // namespace blockscale::gpu

// Rings of shared-memory stages, and the copies that fill them.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "core/prepared.h"
#include "cuda/runtime.h"

namespace blockscale::gpu {

using FullBarrier = cutlass::arch::ClusterTransactionBarrier;
using EmptyBarrier = cutlass::arch::ClusterBarrier;
using CacheHint = cute::TMA::CacheHintSm90;

/// A stage of a ring, and the parity of the lap.
struct RingPosition {
  int stage = 0;
  uint32_t phase = 0;

  __device__ void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

/// Where a thread is. The shuffles tell the compiler what is the same in a whole warp, and stop it from reading these
/// again from the slow special registers inside the main loops.
struct Whereabouts {
  int warp;
  int lane;
  uint8_t* shared;

  __device__ static Whereabouts find() {
    extern __shared__ __align__(1024) uint8_t dynamic_shared[];
    const int lane = threadIdx.x % 32;
    const uint32_t base = __shfl_sync(~0U, cute::cast_smem_ptr_to_uint(dynamic_shared), 0);
    return {__shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0), __shfl_sync(~0U, lane, lane) & 31,
            static_cast<uint8_t*>(__cvta_shared_to_generic(base))};
  }
};

__device__ inline void copy_box(const CUtensorMap& map, int3 at, void* to, FullBarrier& full, CacheHint hint) {
  cute::SM90_TMA_LOAD_3D::copy(&map, reinterpret_cast<uint64_t*>(&full), static_cast<uint64_t>(hint), to, at.x, at.y,
                               at.z);
}

__device__ inline void prefetch_box(const CUtensorMap& map, int3 at) {
  cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, at.x, at.y, at.z);
}

/// A prepared weight as a tensor whose boxes are the atoms of one chunk of some strips.
template <class E>
struct AtomBoxes {
  /// A box is at most 256 elements of 8 bytes wide, so an FP8 atom is two rows of one.
  static constexpr int kParts = E::kBits / 4;

  static CUtensorMap map(const PreparedMatrix& w, int strips) {
    const PreparedLayout& layout = w.layout;
    const int part_bytes = layout.atom_bytes / kParts;
    return encode({w.atoms,
                   8,
                   {part_bytes / 8, layout.chunks * kParts, w.shape.batch * layout.strips},
                   {part_bytes, layout.strip_bytes()},
                   {part_bytes / 8, kParts, strips}});
  }

  __device__ static int3 at(int strip, int chunk) { return {0, chunk * kParts, strip}; }
};

}  // namespace blockscale::gpu

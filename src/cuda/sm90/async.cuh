// Rings of shared-memory stages, and the copies that fill them.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/runtime.h"
#include "cuda/warp.cuh"

namespace blockscale::gpu {

using FullBarrier = cutlass::arch::ClusterTransactionBarrier;
using EmptyBarrier = cutlass::arch::ClusterBarrier;
using CacheHint = cute::TMA::CacheHintSm90;

__device__ inline void trace(unsigned long long* t, int slot, bool who) {
  if (t != nullptr && who) {
    unsigned long long now;
    unsigned sm;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    t[blockIdx.x * 32 + slot * 2] = now;
    t[blockIdx.x * 32 + slot * 2 + 1] = clock64();
    t[blockIdx.x * 32 + 31] = sm;
  }
}

__device__ inline uint8_t* dynamic_shared() {
  extern __shared__ __align__(1024) uint8_t bytes[];
  return static_cast<uint8_t*>(__cvta_shared_to_generic(uniform(cute::cast_smem_ptr_to_uint(bytes))));
}

/// The loader completes `full`. One lane of each warp that reads the stage arrives on `empty`.
struct RingBarriers {
  FullBarrier full[kMaxStages];
  EmptyBarrier empty[kMaxStages];

  /// Run by all the warps, of which two, from `first_warp`, do the work. A block-wide barrier must follow.
  __device__ void initialize(int warp, int first_warp, int stages, int writers, int readers) {
    if ((warp == first_warp || warp == first_warp + 1) && cute::elect_one_sync()) {
      for (int stage = 0; stage < stages; ++stage) {
        warp == first_warp ? full[stage].init(writers) : empty[stage].init(readers);
      }
      cutlass::arch::fence_barrier_init();
    }
  }
};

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

/// One warp's or thread's place in a ring.
struct Ring {
  RingBarriers& barriers;
  uint8_t* data;
  int stage_bytes;
  int stages;
  RingPosition position{};

  /// Run by a warp. Keeps the ring's constants in registers.
  __device__ void pin() {
    data = static_cast<uint8_t*>(__cvta_shared_to_generic(uniform(cute::cast_smem_ptr_to_uint(data))));
    stage_bytes = uniform(stage_bytes);
    stages = uniform(stages);
  }

  __device__ uint8_t* stage() const { return data + position.stage * stage_bytes; }
  __device__ FullBarrier& full() const { return barriers.full[position.stage]; }

  __device__ void wait_until_full() const { full().wait(position.phase); }
  __device__ void wait_until_empty() const { barriers.empty[position.stage].wait(position.phase ^ 1); }

  /// Moves on, and returns the stage that it left.
  __device__ int advance() {
    const int left = position.stage;
    position.advance(stages);
    return left;
  }

  /// Run by a warp that has read the stage.
  __device__ void release(int stage) const {
    if (cute::elect_one_sync()) barriers.empty[stage].arrive();
  }
};

/// Applies a `Pacing` to the loader of a ring of weights.
class Pacer {
 public:
  __device__ Pacer(Pacing pacing, int total_stages, int mode) : pacing_(pacing), left_(total_stages), mode_(mode) {}

  /// Returns when the ring's current stage may be requested.
  __device__ void wait_for_turn(const Ring& ring) {
    if (left_ <= pacing_.lead && mode_ == 0) cudaTriggerProgrammaticLaunchCompletion();
    if (left_ <= pacing_.lead && mode_ == 1 && *flag_) cudaTriggerProgrammaticLaunchCompletion();
    --left_;
    if (pacing_.in_flight > 0) {
      --pacing_.in_flight;
    } else {
      ring.barriers.full[oldest_.stage].wait(oldest_.phase);
      oldest_.advance(ring.stages);
    }
    ring.wait_until_empty();
  }
  volatile int* flag_;

 private:
  Pacing pacing_;
  int left_;
  int mode_;
  RingPosition oldest_;
};

__device__ inline void copy_box(const CUtensorMap& map, int3 at, void* to, FullBarrier& full, CacheHint hint) {
  cute::SM90_TMA_LOAD_3D::copy(&map, reinterpret_cast<uint64_t*>(&full), static_cast<uint64_t>(hint), to, at.x, at.y,
                               at.z);
}

__device__ inline void copy_bytes(const void* from, void* to, int bytes, FullBarrier& full, CacheHint hint) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(cute::cast_smem_ptr_to_uint(to)), "l"(from), "r"(bytes), "r"(cute::cast_smem_ptr_to_uint(&full)),
        "l"(static_cast<uint64_t>(hint))
      : "memory");
}

}  // namespace blockscale::gpu

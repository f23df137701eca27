// The two ways in which a warp of the wgmma kernel turns its sums into output. Both go through shared memory.
#pragma once


#include <cute/arch/copy_sm90.hpp>

#include "cuda/epilogue.cuh"
#include "cuda/scheduler.cuh"
#include "cuda/sm90/wgmma_loops.cuh"

namespace blockscale::gpu {

/// Writes a warp's finished 16-bit outputs into its group's slab: a row of 64 columns for each token, with the
/// 128-byte swizzle, which TMA then stores. `columns` are the warp's 16.
template <class T, class Config>
__device__ __forceinline__ void write_slab(const WarpTile<Config>& own, const Column* columns, int warp, uint8_t* slab) {
  const int lane = threadIdx.x % 32;
  const Column pair[2] = {columns[lane / 4], columns[lane / 4 + 8]};
  // One stmatrix transposes four 8x8 blocks: the top and bottom rows of two groups of 8 tokens.
  uint8_t* cell = slab + (lane / 16 * 8 + lane % 8) * 128 + ((warp % 4 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
#pragma unroll
  for (int i = 0; i < Config::kTokens / 16; ++i) {
    uint32_t blocks[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float factor = j % 2 == 0 ? own.factor.x : own.factor.y;
      const float even = pair[j % 2].apply(own.sums[8 * i + 2 * j] * factor);
      const float odd = pair[j % 2].apply(own.sums[8 * i + 2 * j + 1] * factor);
      blocks[j] = std::is_same_v<T, BFloat16> ? bits_as<uint32_t>(__floats2bfloat162_rn(even, odd))
                                              : bits_as<uint32_t>(__floats2half2_rn(even, odd));
    }
    cute::SM90_U16x8_STSM_T::copy(blocks[0], blocks[1], blocks[2], blocks[3],
                                  *reinterpret_cast<cute::uint128_t*>(cell + i * 16 * 128));
  }
  cute::tma_store_fence();
  __syncwarp();
}

/// Adds up the sums of the blocks of a cluster, and writes them one at a time, so any output will do.
///
/// The same warp of every block holds the same rows. They deal out the groups of 8 tokens in turn. Each sends its
/// sums for a group to the owner's inbox, where they lie as [round][sender][lane], and the owner adds them in order.
template <class Config>
class Exchange {
 public:
  __device__ Exchange(uint8_t* shared, FullBarrier& arrived, int warp, int split, int tokens)
      : arrived_(arrived),
        split_(split),
        rank_(cute::block_rank_in_cluster()),
        groups_(ceil_div(min(tokens, Config::kTokens), 8)),
        first_owner_(warp % split),
        first_own_((rank_ + split - first_owner_) % split),
        inbox_(reinterpret_cast<float4*>(shared) + warp * round_up(Config::kTokens / 8, split) * 32 + threadIdx.x % 32) {
    const int own_groups = (groups_ - first_own_ + split - 1) / split;
    if (cute::elect_one_sync()) arrived.arrive_and_expect_tx(own_groups * (split - 1) * 32 * sizeof(float4));
  }

  __device__ void send(const WarpTile<Config>& own) const {
    // The inboxes lie over the rings, which every warp of the cluster must have left.
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
    int owner = first_owner_;
    float4* slot = inbox_ + rank_ * 32;
#pragma unroll
    for (int i = 0; i < Config::kTokens / 8; ++i) {
      const float* sums = own.sums + 4 * i;
      const float4 quad{sums[0] * own.factor.x, sums[1] * own.factor.x, sums[2] * own.factor.y, sums[3] * own.factor.y};
      if (owner == rank_) *slot = quad;
      send_if(owner != rank_ && i < groups_, owner, slot, quad);
      owner = owner + 1 == split_ ? 0 : owner + 1;
      slot += owner == first_owner_ ? split_ * 32 : 0;
    }
  }

  /// `n` is the warp's first column.
  __device__ void finish(const Output& output, Tile tile, int n, const Column* columns) const {
    const int g = threadIdx.x % 32 / 4;
    with_output_type(output, [&]<class T>(T) {
      const ColumnWriter<T> top(output, tile.batch, n + g, columns[g]);
      const ColumnWriter<T> bottom(output, tile.batch, n + g + 8, columns[g + 8]);
      const float4* slot = inbox_;
      arrived_.wait(0);
#pragma unroll 1
      for (int i = first_own_; i < groups_; i += split_, slot += split_ * 32) {
        float4 sum = slot[0];
#pragma unroll
        for (int sender = 1; sender < kMaxSplit; ++sender) {
          if (sender % 2 == 0 && sender >= split_) break;
          const float4 part = sender < split_ ? slot[sender * 32] : float4{};
          sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
        const int token = tile.first_token + 8 * i + threadIdx.x % 4 * 2;
        top.write(token, sum.x);
        top.write(token + 1, sum.y);
        bottom.write(token, sum.z);
        bottom.write(token + 1, sum.w);
      }
    });
  }

 private:
  __device__ void send_if(bool wanted, int owner, float4* slot, float4 quad) const {
    const uint32_t to = cute::set_block_rank(cute::cast_smem_ptr_to_uint(slot), owner);
    const uint32_t barrier = cute::set_block_rank(cute::cast_smem_ptr_to_uint(&arrived_), owner);
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %6, 0;\n"
        "@p st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1]; }"
        :
        : "r"(to), "r"(barrier), "f"(quad.x), "f"(quad.y), "f"(quad.z), "f"(quad.w), "r"(static_cast<int>(wanted))
        : "memory");
  }

  FullBarrier& arrived_;
  int split_;
  int rank_;
  int groups_;
  int first_owner_;
  int first_own_;
  float4* inbox_;
};

}  // namespace blockscale::gpu

// How a fused tile of the wgmma kernel ends: the multiplying warps pass their outputs through a `Staging`.
//
// A block that has its tile alone uses the stages that it is lent. Those hold all the sums, unless the threads have
// the registers to keep half of them meanwhile; a spill would go to L2, as there is hardly any L1. After an exchange,
// each block has some runs of the tokens, and stages those behind the inboxes.
#pragma once

#include "cuda/sm90/wgmma_exchange.cuh"
#include "cuda/sm90/wgmma_slab.cuh"

namespace blockscale::gpu {

/// A warp's loan of the stages of its group.
template <class Config>
class Loan {
 public:
  static constexpr int kStages = Config::kShape.lent_stages();

  /// Moves `x` past the stages of all the groups.
  __device__ Loan(Ring& x, int group, int groups) : own_(x), first_(x.position.stage), groups_(groups) {
    own_.position.advance(x.stages, group * kStages);
    x.position.advance(x.stages, groups * kStages);
  }

  __device__ void wait() const {
    for_each_stage([](const Ring& ring) { ring.wait_until_full(); });
  }

  __device__ void give_back() const {
    for_each_stage([&](const Ring& ring) {
      if (threadIdx.x % 32 < groups_) ring.release_for(Config::kWarpArrivals);
    });
  }

  /// Of any group.
  __device__ uint8_t* stage(int group, int index = 0) const {
    const int stage = first_ + group * kStages + index;
    return own_.data + (stage < own_.stages ? stage : stage - own_.stages) * Config::kXStageBytes;
  }

 private:
  template <class Function>
  __device__ void for_each_stage(Function function) const {
    Ring ring = own_;
#pragma unroll
    for (int i = 0; i < kStages; ++i, ring.advance()) function(ring);
  }

  Ring own_;
  int first_;
  int groups_;
};

template <class Config>
__device__ __forceinline__ void end_tile(const WgmmaBlock<Config>& block, Ring& x, TileSums<Config::kTokens>& own,
                                         Tile tile, const Column* columns, int warp) {
  constexpr int kHalf = Config::kTokens / 2;
  constexpr bool kKeepsHalf = Config::kShape.keeps_half();
  const auto& params = block.params;
  const int ways = Config::kIsLight ? params.ways : 1;
  const int strip = WarpRole::of(warp, ways).strip;
  const int lane = threadIdx.x % 32;
  const int end = min(token_end<Config>(params.output, tile), tile.first_token + Config::kTokens);
  const bool exchanges = params.launch.exchanges();
  const auto meet = [&] { cutlass::arch::NamedBarrier::sync(block.math_threads(), kExchangeBarrier); };
  const Loan<Config> loan(x, strip / 4, params.groups);
  const auto slab = [&](int of_strip, int half) {
    if (Loan<Config>::kStages == 2) return loan.stage(of_strip / 4, half);
    return loan.stage(of_strip / 4) + (kKeepsHalf ? 0 : half * kHalf * Staging::kTokenBytes);
  };
  const auto put = [&](int half, const float* sums) __attribute__((always_inline)) {
#pragma unroll
    for (int i = 0; i < kHalf / 8; ++i, sums += 4)
      Staging::put(slab(strip, half), strip, i, {sums[0], sums[1], sums[2], sums[3]});
    // TMA may write these stages next.
    if (kKeepsHalf || half == 1) cute::tma_store_fence();
  };

  const ExchangeLayout<Config> layout{ways, params.split};
  const Column pair[2] = {columns[lane / 4], columns[lane / 4 + 8]};
  if (exchanges) {
    const Exchange<Config> exchange(x.data, block.header.arrived, warp, ways, params.split, end - tile.first_token,
                                    false);
    exchange.send(own);
    exchange.stage(params.output, tile, end, pair, layout.slab(x.data, strip), strip);
  } else {
    apply_columns<Config>(own.sums, pair, params, tile);
    loan.wait();
    put(0, own.sums);
    if (!kKeepsHalf) put(1, own.sums + kHalf / 2);
  }
  meet();

  const StagedShare share(params.ending, tile.first_col, 4 * params.groups, threadIdx.x, block.math_threads());
  const int row = tile.first_token + (exchanges ? layout.token_of(share.token) : share.token);
#pragma unroll 1
  for (int half = 0;; ++half) {
    const int last = exchanges ? end : min(end, tile.first_token + (half + 1) * kHalf);
    share.finish(exchanges ? layout.slab(x.data, share.strip) : slab(share.strip, half), tile.batch, row + half * kHalf,
                 share.step * params.split, last);
    if (last == end) break;
    if (kKeepsHalf) {
      meet();
      put(1, own.sums + kHalf / 2);
      meet();
    }
  }
  if (exchanges) return;
  meet();
  loan.give_back();
}

/// In a swapped tile a warp has whole rows of the result, and stages eight at a time on its own. With a gate, the first
/// half of the tile's tokens are gate rows of w, and the second half the same up rows.
template <class Config>
__device__ __forceinline__ void end_swapped_tile(const WgmmaBlock<Config>& block, Ring& x,
                                                 TileSums<Config::kTokens>& own, Tile tile, const Column* columns,
                                                 int warp) {
  constexpr int kStrips = Config::kTokens / kStripRows;
  constexpr int kSlabBytes = 8 * Staging::kTokenBytes;
  const auto& params = block.params;
  const int lane = threadIdx.x % 32;
  const Column pair[2] = {columns[lane / 4], columns[lane / 4 + 8]};
  apply_columns<Config>(own.sums, pair, params, tile, params.gate_tokens);
  const Loan<Config> loan(x, warp / 4, params.groups);
  uint8_t* slabs = loan.stage(warp / 4) + warp % 4 * (kStrips / 4) * kSlabBytes;
  const auto put = [&](const float* sums) __attribute__((always_inline)) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i, sums += 8) {
      const int strip = params.gate_tokens != 0 ? i % (kStrips / 2) / 2 * 4 + i / (kStrips / 2) * 2 + i % 2 : i;
      *reinterpret_cast<float4*>(slabs + strip / 4 * kSlabBytes + Staging::cell(lane / 4, strip, lane % 4)) = {
          sums[0], sums[4], sums[1], sums[5]};
    }
    cute::tma_store_fence();
    __syncwarp();
  };
  loan.wait();
  put(own.sums);

  const StagedShare share(params.ending, tile.first_token, kStrips, lane, 32);
#pragma unroll 1
  for (int half = 0;; ++half) {
    const int first = tile.first_col + warp * kStripRows + 8 * half;
    share.finish(slabs + share.strip / 4 * kSlabBytes, tile.batch, first + share.token, share.step,
                 min(first + 8, static_cast<int>(params.ending.out.shape.rows)));
    __syncwarp();
    if (half == 1) break;
    put(own.sums + 2);
  }
  loan.give_back();
}

}  // namespace blockscale::gpu

// TMA and wgmma, for any number of tokens. The weights are the 64-row register operand, decoded on the way, and the
// tokens are the N side, read by the tensor cores from shared memory. `Config::Tile` is the main loop: 16-bit or FP8.
//
// Warp roles: each of up to four warpgroups multiplies 64 rows of w by all the tokens of the tile. After them, one
// warp loads atoms and one loads x, each into a ring of its own, so that weights can run further ahead and can start
// before the previous kernel has ended.
//
// Usually a block takes tiles in turn. After each tile's x, the x ring lends each group one stage for its output, and
// the loader stores that stage when it comes round to it again. So the stores run under the next tile's multiplying.
// Two such blocks may be a pair that shares its tokens. Otherwise a cluster takes one tile, its blocks split K, and
// they finish through an `Exchange`.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/sm90/wgmma_finish.cuh"
#include "cuda/sm90/wgmma_load.cuh"

namespace blockscale::gpu {

/// A multiplying warp.
template <class Config>
class Multiplier {
 public:
  using E = typename Config::E;
  using Sums = TileSums<Config::kTokens>;

  __device__ explicit Multiplier(WgmmaBlock<Config>& block)
      : block_(block),
        params_(block.params),
        launch_(block.params.launch),
        header_(block.header),
        x_(block.x),
        w_(block.w),
        chunks_(block.chunks) {}

  __device__ __forceinline__ void run(int warp_in_block) {
    const WarpRole role = WarpRole::of(warp_in_block, Config::kIsLight ? params_.ways : 1);
    const int strip = role.strip;
    if constexpr (Config::kIsLight) {
      x_.step = w_.step = params_.ways;
      x_.position.stage = w_.position.stage = uniform(role.way);
      chunks_ = (chunks_ - role.way + params_.ways - 1) >> params_.ways / 2;
    }
    chunks_ = uniform(chunks_);
    // Codes that need no decoding are read by the whole warpgroup at once, and their scales follow those of all groups.
    constexpr bool kIsSlab = Config::kIsFp8 && E::kIsBlockwise;
    const int first_strip = kIsSlab ? strip & -4 : strip;
    w_.data += uniform(first_strip * launch_.atom_bytes);
    const int strips = kIsSlab ? params_.groups * 4 : 1;
    const RowScales w_scales{(strips - (kIsSlab ? first_strip : 0)) * Atom<E>::kCodeBytes, strips * kStripRows,
                             kIsSlab ? strip * kStripRows : 0};
    Column* columns = header_.columns + warp_in_block * kStripRows;
    const GroupTurns<Config::kTakesTurns> turns{uniform(strip / 4), params_.groups == 2};
    turns.start();

    block_.for_each_tile([&](Tile tile, bool is_first, bool /*is_last*/) {
      if (is_first) {
        block_.join();
        cudaGridDependencySynchronize();
      }
      const int lane = threadIdx.x % 32;
      const int n = tile.first_col + strip * kStripRows;
      const RowStates states = load_states(tile, strip, lane);
      Column column{1, 0};
      if (!params_.is_bare) column = Column::load(params_.output, tile.batch, n + lane % kStripRows);
      if (states.is_broken) column.scale = __uint_as_float(kFloatNan);

      if (lane < kStripRows) columns[lane] = column;
      const bool has_columns = __any_sync(~0U, !params_.is_bare || states.is_broken);
      __syncwarp();

      typename Config::Tile own;
      if constexpr (Config::kIsFp8) {
        own.multiply(w_, x_, chunks_, block_.records, w_scales, states.tops, states.is_exact);
      } else if (__builtin_expect(states.is_exact, false)) {
        own.multiply_exactly(w_, x_, chunks_, params_.layout.scale_bytes, turns);
      } else {
        own.multiply(w_, x_, chunks_, params_.layout.scale_bytes, states.tops, turns);
      }

      if (launch_.stores_boxes) {
        finish_in_slab(own, tile, columns, has_columns, strip);
      } else {
        const int tokens = static_cast<int>(params_.output.out.shape.rows) - tile.first_token;
        const Exchange<Config> exchange(x_.data, header_.arrived, warp_in_block, Config::kIsLight ? params_.ways : 1,
                                        params_.split, tokens);
        exchange.send(own);
        if (params_.shares_token_scales)
          cutlass::arch::NamedBarrier::sync(block_.math_threads() + 32, kTokenScalesBarrier);
        exchange.finish(params_.output, params_.has_plain_output, tile, n, columns,
                        params_.shares_token_scales ? header_.token_scales : nullptr);
      }
    });
  }

 private:
  struct RowStates {
    uint32_t tops;   ///< of rows g and g + 8
    bool is_exact;   ///< the same in the whole warpgroup
    bool is_broken;  ///< of row lane % 16
  };

  /// The first 16 lanes read the warp's own strip. Between them the lanes read all four of the warpgroup's.
  __device__ RowStates load_states(Tile tile, int strip, int lane) const {
    if constexpr (!Config::kReadsStates)
      return {both_halves(Config::kFixedTop), !Config::kIsFp8 && params_.is_exact, false};
    const auto read = [&](int strip) -> uint32_t {
      return block_.has_strip(tile, strip) ? block_.states_of(tile, strip)[lane % kStripRows] : 127;
    };
    const auto is_wide = [](uint32_t state) {
      return state == kTooWideForBoth || (Config::kHasRowTops && state == kTooWideForFp16);
    };
    const uint32_t own = read(strip ^ lane / kStripRows);
    RowStates states{both_halves(Config::kFixedTop), false, own == kNonFinite};
    if constexpr (Config::kHasWideRows) {
      const uint32_t other = read(strip ^ lane / kStripRows ^ 2);
      states.is_exact = __any_sync(~0U, is_wide(own) || is_wide(other)) || params_.is_exact;
    }
    if constexpr (Config::kHasRowTops)
      states.tops = __shfl_sync(~0U, own, lane / 4) | __shfl_sync(~0U, own, lane / 4 + 8) << 16;
    return states;
  }

  /// Only the group that a stage is lent to waits for it and gives it back, so each of its warps arrives for all.
  __device__ void finish_in_slab(Sums& own, Tile tile, const Column* columns, bool has_columns, int strip) {
    const int lane = threadIdx.x % 32;
    own.apply_factor();
    if (has_columns) {
      Column pair[2] = {columns[lane / 4], columns[lane / 4 + 8]};
      if (params_.applies_tokens) [[unlikely]]
        apply_tokens<Config::kTokens>(own.sums, pair, params_.output, tile);
#pragma unroll
      for (int i = 0; i < Config::kSums; ++i) own.sums[i] = pair[i / 2 % 2].apply(own.sums[i]);
    }
    for (int group = 0; group < strip / 4; ++group) x_.advance();
    x_.wait_until_full();
    if (params_.output.out.dtype == DType::kBFloat16) {
      write_slab<BFloat16, Config>(own.sums, strip, params_.stores_columns, x_.stage());
    } else {
      write_slab<Float16, Config>(own.sums, strip, params_.stores_columns, x_.stage());
    }

    if (lane < params_.groups) x_.release_for(Config::kWarpArrivals);
    for (int group = strip / 4; group < params_.groups; ++group) x_.advance();
  }

  const WgmmaBlock<Config>& block_;
  const WgmmaParams& params_;
  const WgmmaLaunch& launch_;
  WgmmaHeader& header_;
  Ring& x_;
  Ring& w_;
  int chunks_;
};

template <class Config>
__global__ __launch_bounds__(Config::kMaxThreads,
                             Config::kBlocksPerSm) void wgmma_kernel(const __grid_constant__ WgmmaParams params) {
  const int warp = uniform(threadIdx.x / 32);
  WgmmaBlock<Config> block(params, dynamic_shared());

  const int loader = warp - params.groups * params.ways * 4;
  if (loader >= 0) {
    if constexpr (!Config::kIsLight) cutlass::arch::warpgroup_reg_dealloc<Config::kLoaderRegisters>();
    if (loader == 0) load_weights(block, threadIdx.x % 32);
    if (loader == 1) ActivationMover<Config>(block).run(threadIdx.x % 32);
    if (loader > 1) block.join();
  } else {
    block.initialize(warp);
    if constexpr (!Config::kIsLight) cutlass::arch::warpgroup_reg_alloc<Config::kMathRegisters>();
    Multiplier<Config>(block).run(warp);
  }
}

template <class Config>
void launch_wgmma(const Multiplication& job, Stream stream) {
  const WgmmaParams params = wgmma_params(job);
  const dim3 threads(params.groups * params.ways * kGroupThreads + Config::kLoaderThreads);
  const Grid grid{dim3(params.launch.blocks), threads, params.launch.shared_bytes, job.algorithm.cluster()};
  launch<wgmma_kernel<Config>>(grid, params, stream);
}

}  // namespace blockscale::gpu

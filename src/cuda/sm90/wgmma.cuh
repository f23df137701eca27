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
//
// With groups, the multiplying warps first list the block's tiles from the bounds. A tile of a group has any number of
// tokens up to the kernel's, and takes the narrowest main loop that holds them, unless it is exact or ends in an
// exchange. A wider loop only multiplies what the stages held before, into sums that are dropped.
//
// A dense tile applies a `UsualEpilogue` to its registers, and finds the residual in its lent stage. Tiles with any
// other `Ending` are kernels of their own, so that it costs these no registers.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/sm90/wgmma_ending.cuh"
#include "cuda/sm90/wgmma_load_w.cuh"
#include "cuda/sm90/wgmma_load_x.cuh"

namespace blockscale::gpu {

/// A multiplying warp.
template <class Config>
class Multiplier {
 public:
  using E = typename Config::E;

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

    block_.template for_each_tile<true>([&](Tile tile, bool is_first, bool /*is_last*/) __attribute__((always_inline)) {
      block_.begin(is_first);
      if constexpr (Config::kIsFused) {
        if (is_first) fetch_constants(params_.ending);
        prefetch_aux(tile);
      }
      if (ends_directly() && !launch_.stores_boxes) prefetch_residual(tile, strip);
      if (is_first) wait_for_previous();
      const int lane = threadIdx.x % 32;
      const int n = block_.row_of(tile, strip);
      const RowStates states = load_states(tile, strip, lane);
      Column column{1, kNoBias};
      if (!params_.is_bare) column = Column::load(params_.output, tile.batch, n + lane % kStripRows);
      if (states.is_broken) column.scale = __uint_as_float(kFloatNan);

      if (lane < kStripRows) columns[lane] = column;
      const bool has_columns = __any_sync(~0U, !params_.is_bare || states.is_broken);
      __syncwarp();

      [[maybe_unused]] TileSums<Config::kTokens> kept;
      const auto multiply = [&](auto& own) __attribute__((always_inline)) {
        if constexpr (Config::kIsFp8) {
          const int chunks = kIsAlongK ? tile.count : chunks_;
          if (Config::kRagged == Ragged::kRows && tile.count <= uniform(strip / 4) * kGroupRows) {
            pass_over(chunks);
          } else if (!kIsAlongK || chunks > 0) {
            const bool has_guards = block_.has_strip(tile, (strip & -4) + lane / 8);
            own.multiply(w_, x_, chunks, block_.records, w_scales, states.tops, states.is_exact, has_guards);
          }
        } else {
          own.multiply(w_, x_, chunks_, params_.layout.scale_bytes, states.tops, turns);
        }
      };
      const bool is_exact = !Config::kIsFp8 && states.is_exact;
      if (Config::kRagged == Ragged::kTokens && !launch_.exchanges() && !is_exact &&
          tile.count <= Config::kTokens - kWidthStep) {
        with_width(tile.count, [&]<class Narrow>(std::type_identity<Narrow>) __attribute__((always_inline)) {
          typename Narrow::Tile own;
          multiply(own);
          if constexpr (Config::kIsFused) {
            kept.take(own);
          } else {
            finish_alone<Narrow>(own, tile, columns, has_columns, strip);
          }
        });
      } else {
        typename Config::Tile own;
        if constexpr (Config::kIsFp8) {
          multiply(own);
        } else if (__builtin_expect(is_exact, false)) {
          own.multiply_exactly(w_, x_, chunks_, params_.layout.scale_bytes, turns);
        } else {
          multiply(own);
        }
        if constexpr (Config::kIsFused) {
          kept.take(own);
        } else {
          if (kMayStoreFloats ? launch_.exchanges() : !launch_.stores_boxes)
            return exchange(own, tile, n, columns, warp_in_block);
          finish_alone<Config>(own, tile, columns, has_columns, strip);
        }
      }
      if constexpr (Config::kEndsSwapped) {
        end_swapped_tile(block_, x_, kept, tile, columns, warp_in_block);
      } else if constexpr (Config::kIsFused) {
        end_tile(block_, x_, kept, tile, columns, warp_in_block);
      } else if (!kMayStoreFloats || launch_.stores_boxes) {
        give_slab_back(tile, strip);
      }
    });
  }

 private:
  static constexpr bool kIsAlongK = Config::kRagged == Ragged::kChunks;
  static constexpr bool kMayStoreFloats = kIsAlongK || Config::kRagged == Ragged::kTokens;
  static constexpr int kWidthStep = Config::kShape.width_step();

  /// Calls `function` with the narrowest configuration that holds these tokens, which is not the kernel's own.
  template <int Width = kWidthStep, class Function>
  __device__ __forceinline__ static void with_width(int tokens, Function function) {
    constexpr int kEnd = Config::kRagged == Ragged::kTokens ? Config::kTokens : 0;
    if constexpr (Width + kWidthStep < kEnd) {
      if (tokens > Width) return with_width<Width + kWidthStep>(tokens, function);
    }
    if constexpr (Width < kEnd) function(std::type_identity<typename Config::template Narrowed<Width>>());
  }

  __device__ bool ends_directly() const { return Config::kMayEndDirectly && params_.direct.exists; }

  __device__ Extent tokens_of(Tile tile) const {
    return {tile.first_token, min(token_end<Config>(params_.output, tile) - tile.first_token, Config::kTokens)};
  }

  __device__ void prefetch_residual(Tile tile, int strip) const {
    const Matrix& residual = params_.direct.residual;
    const int n = block_.row_of(tile, strip);
    if (residual.data == nullptr || n >= residual.shape.cols) return;
#pragma unroll 1
    for (int token = threadIdx.x % 32; token < tokens_of(tile).count; token += 32)
      prefetch_to_l2(static_cast<const uint16_t*>(residual.data) +
                     residual.strides.offset(tile.batch, tile.first_token + token, 0) + n);
  }

  __device__ void prefetch_aux(Tile tile) const {
    Extent rows = tokens_of(tile);
    Extent cols{tile.first_col, params_.groups * kGroupRows};
    if constexpr (Config::kEndsSwapped) {
      rows = {cols.first, min(cols.count, static_cast<int>(params_.ending.out.shape.rows) - cols.first)};
      cols = tokens_of(tile);
    }
    params_.ending.prefetch(tile.batch, rows, cols, threadIdx.x, block_.math_threads());
  }

  /// For a warpgroup that has no rows, in a kernel with one ring.
  __device__ void pass_over(int chunks) {
#pragma unroll 1
    for (; chunks > 0; --chunks) {
      x_.wait_until_full();
      x_.release_by_lane_if(true, x_.advance());
    }
  }

  struct RowStates {
    uint32_t tops;   ///< of rows g and g + 8
    bool is_exact;   ///< the same in the whole warpgroup
    bool is_broken;  ///< of row lane % 16
  };

  /// The first 16 lanes read the warp's own strip. Between them the lanes read all four of the warpgroup's.
  __device__ RowStates load_states(Tile tile, int strip, int lane) const {
    if constexpr (!Config::kReadsStates)
      return {both_halves(Config::kFixedTop), !Config::kIsFp8 && params_.is_exact, kIsAlongK && tile.is_invalid};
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

  __device__ __forceinline__ void exchange(const TileSums<Config::kTokens>& own, Tile tile, int n,
                                           const Column* columns, int warp) const {
    const int tokens = token_end<Config>(params_.output, tile) - tile.first_token;
    const bool is_gated = block_.gate_rows() != 0;
    const Exchange<Config> exchange(x_.data, header_.arrived, warp, Config::kIsLight ? params_.ways : 1, params_.split,
                                    tokens, is_gated);
    if (ends_directly()) return exchange.finish_directly(own, params_, tile, n, columns);
    exchange.send(own);
    if (params_.shares_token_scales) cutlass::arch::NamedBarrier::sync(block_.math_threads() + 32, kTokenScalesBarrier);
    const float* token_scales = params_.shares_token_scales ? header_.token_scales : nullptr;
    if constexpr (Config::kGatesExperts) {
      if (is_gated) return (warp & 2) == 0 ? exchange.finish_gated(params_, tile, n, columns, token_scales) : void();
    }
    exchange.finish(params_.output, params_.has_plain_output, tile, n, columns, token_scales);
  }

  template <class Own>
  __device__ __forceinline__ void finish_alone(TileSums<Own::kTokens>& own, Tile tile, const Column* columns,
                                               bool has_columns, int strip) {
    const int lane = threadIdx.x % 32;
    own.apply_factor();
    if (has_columns) {
      const Column pair[2] = {columns[lane / 4], columns[lane / 4 + 8]};
      apply_columns<Own>(own.sums, pair, params_, tile);
    }
    if (kMayStoreFloats && launch_.stores_floats)
      return write_floats<Own>(own.sums, params_.output, tile, block_.row_of(tile, strip));
    if (ends_directly()) Program::activate(params_.direct.activation, own.sums);
    for (int group = 0; group < strip / 4; ++group) x_.advance();
    x_.wait_until_full();
    const auto write = [&]<class T>(T) __attribute__((always_inline)) {
      const Slab<T, Own> slab(x_.stage(), strip, params_.stores_columns);
      if (Config::kMayEndDirectly && params_.direct.residual.data != nullptr) slab.add_to(own.sums);
      slab.write(own.sums);
    };
    params_.output.out.dtype == DType::kBFloat16 ? write(BFloat16{}) : write(Float16{});
  }

  /// Only the group that a stage is lent to waits for it and gives it back, so each of its warps arrives for all.
  __device__ __forceinline__ void give_slab_back(Tile tile, int strip) {
    if constexpr (Config::kGatesExperts) {
      if (params_.gate_rows != 0) {
        cutlass::arch::NamedBarrier::sync(kGroupThreads, kFirstGateBarrier + strip / 4);
        gate_slab(x_.stage(), params_, tile, block_.row_of(tile, strip & -4));
      }
    }
    if (threadIdx.x % 32 < params_.groups) x_.release_for(Config::kWarpArrivals);
    for (int group = strip / 4; group < params_.groups; ++group) x_.advance();
  }

  const WgmmaBlock<Config>& block_;
  const ParamsOf<Config>& params_;
  const WgmmaLaunch& launch_;
  WgmmaHeader& header_;
  Ring& x_;
  Ring& w_;
  int chunks_;
};

template <class Config>
__global__ __launch_bounds__(Config::kMaxThreads,
                             Config::kBlocksPerSm) void wgmma_kernel(const __grid_constant__ ParamsOf<Config> params) {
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
  ParamsOf<Config> params{[&] {
    if constexpr (Config::kIsGrouped) {
      return grouped_wgmma_params(job);
    } else {
      return wgmma_params(job);
    }
  }()};
  if constexpr (Config::kIsFused) params.ending = DeviceEnding::of(job.output);
  const dim3 threads(params.groups * params.ways * kGroupThreads + Config::kLoaderThreads);
  const Grid grid{dim3(params.launch.blocks), threads, params.launch.shared_bytes, job.algorithm.cluster()};
  launch<wgmma_kernel<Config>>(grid, params, stream);
}

}  // namespace blockscale::gpu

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
// Shared memory: `WgmmaHeader` | x ring | w ring | for FP8, a `ScaleRecord` for each stage of x.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/sm90/wgmma_finish.cuh"
#include "cuda/sm90/wgmma_params.cuh"

namespace blockscale::gpu {

struct WgmmaHeader {
  RingBarriers x;
  RingBarriers w;
  FullBarrier arrived[kMaxGroups * 4];
  EmptyBarrier other_is_ready[2];  ///< in a pair; they are used in turn, because the other may be one stage ahead
  Column columns[kMaxGroups * kGroupRows];
  int3 output_boxes[kMaxStages];  ///< where each lent stage goes
  int previous_has_ended;         ///< read and written with atomics: as a barrier it makes the narrow tiles spill
};
static_assert(sizeof(WgmmaHeader) <= kWgmmaHeaderBytes && kWgmmaHeaderBytes % 1024 == 0);

template <class Config>
class WgmmaBlock {
 public:
  using E = typename Config::E;
  using Sums = TileSums<Config::kTokens>;

  __device__ WgmmaBlock(const WgmmaParams& params, uint8_t* shared)
      : params_(params),
        launch_(params.launch),
        header_(*reinterpret_cast<WgmmaHeader*>(shared)),
        x_{header_.x, shared + kWgmmaHeaderBytes, Config::kXStageBytes, launch_.x_stages},
        w_{header_.w, x_.data + x_.stages * x_.stage_bytes, launch_.w_stage_bytes, launch_.w_stages},
        records_(w_.data + w_.stages * w_.stage_bytes) {
    const unsigned rank = is_pair() ? 0 : cute::block_rank_in_cluster();
    first_chunk_ = params.x_chunks * rank / params.split;
    chunks_ = params.x_chunks * (rank + 1) / params.split - first_chunk_;
  }

  __device__ void initialize(int warp) {
    const int loader = warp - params_.groups * params_.ways * 4;
    if (loader == 0) cute::prefetch_tma_descriptor(&params_.w.map);
    if (loader == 1) cute::prefetch_tma_descriptor(&params_.x.map);
    if (cute::elect_one_sync()) {
      const int warps = blockDim.x / 32;
      if (loader < 0) header_.arrived[warp].init(1);
      if (is_pair() && warp < 2) header_.other_is_ready[warp].init(1);
      header_.w.initialize(warp, warps, w_.stages, gathers_w() ? 33 : 1, params_.groups * 4);
      header_.x.initialize(warps - 1 - warp, warps, x_.stages, gathers_x() ? 33 : 1, params_.groups * 4);
      if (warp == 0) header_.previous_has_ended = 0;
    }
    __syncthreads();
    if (is_pair()) {
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
  }

  /// Run by a warp. It also brings to L2 what the multiplying warps read of each tile's columns.
  __device__ void load_weights(int lane) {
    if (!params_.reads_early) cudaGridDependencySynchronize();
    const CacheHint hint = launch_.token_tiles == 1 ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    const unsigned tiles =
        ceil_div(params_.scheduler.tiles - cute::cluster_id_in_grid().x, cute::cluster_grid_dims().x);
    const int box_bytes = params_.groups * 4 * launch_.atom_bytes;
    Pacer pacer(launch_.in_flight);
    int64_t until_next_kernel = int64_t{tiles} * chunks_ - launch_.lead;
    for_each_tile([&](Tile tile) {
      int chunk = first_chunk_ % params_.layout.chunks;
      for (int i = 0; i < chunks_; ++i) {
        // Until the previous kernel has ended, the next one would find room only on the idle SMs, and crowd onto them.
        if (--until_next_kernel < 0 && lane == 0 && atomicMax(&header_.previous_has_ended, 0) != 0)
          cudaTriggerProgrammaticLaunchCompletion();
        pacer.wait_for_turn(w_);
        if (cute::elect_one_sync()) {
          w_.full().arrive_and_expect_tx(box_bytes);
          copy_box(params_.w.map, params_.w.at(tile.batch, tile.first_col, chunk * kAtomCols), w_.stage(), w_.full(),
                   hint);
        }
        if (gathers_w()) {
#pragma unroll 2
          for (int row = lane; row < params_.groups * kGroupRows; row += 32) {
            params_.w_scales.fetch(tile.batch, tile.first_col + row, chunk, w_.stage() + box_bytes + 4 * row);
          }
          StridedScales::arrive(w_.full());
        }
        w_.advance();
        if (++chunk == params_.layout.chunks) chunk = 0;
        if (i > 0) continue;
        Column::prefetch(params_.output, tile.batch, tile.first_col, params_.groups * kGroupRows, lane);
        if (Config::kReadsStates && lane < params_.groups * 4 && has_strip(tile, lane))
          prefetch_to_l2(states_of(tile, lane));
      }
    });
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();
    if (gathers_w()) asm volatile("cp.async.wait_all;");
  }

  /// Run by a warp. The same lane is elected each time, so it can wait for its own stores.
  __device__ void move_activations(int lane) {
    uint32_t lent = 0;  // a bit for each stage
    const auto claim = [&](bool waits) {
      x_.wait_until_empty();
      if ((lent >> x_.position.stage & 1) == 0) return;
      lent ^= 1U << x_.position.stage;
      if (cute::elect_one_sync()) {
        store_slab();
        if (waits) cute::tma_store_wait<0>();
      }
    };

    RingPosition meeting;
    for_each_tile([&](Tile tile) {
      cudaGridDependencySynchronize();
      if (lane == 0) atomicExch(&header_.previous_has_ended, 1);
      if (cute::cluster_grid_dims().x >= params_.scheduler.tiles && chunks_ <= w_.stages + launch_.lead)
        cudaTriggerProgrammaticLaunchCompletion();
      constexpr int kStageCols = Config::kShape.x_stage_cols();
      for (int col = first_chunk_ * kAtomCols; col < (first_chunk_ + chunks_) * kAtomCols;
           col += kStageCols, x_.advance()) {
        claim(true);
        load_stage(tile, col, lane, meeting);
      }
      if (!launch_.stores_boxes) return;
      cute::prefetch_tma_descriptor(&params_.out.map);
      for (int group = 0; group < params_.groups; ++group, x_.advance()) {
        claim(true);
        lent |= 1U << x_.position.stage;
        if (cute::elect_one_sync()) {
          header_.output_boxes[x_.position.stage] = {tile.first_col + group * kGroupRows, tile.first_token, tile.batch};
          x_.full().arrive();
        }
        if (gathers_x()) x_.full().arrive();
      }
    });
    for (; lent != 0; x_.advance()) claim(false);
    cute::tma_store_wait<0>();
    if (gathers_x()) asm volatile("cp.async.wait_all;");
  }

  __device__ void multiply(int warp_in_block) {
    const WarpRole role = WarpRole::of(warp_in_block, Config::kIsLight ? params_.ways : 1);
    const int strip = role.strip;
    if constexpr (Config::kIsLight) {
      x_.step = w_.step = params_.ways;
      x_.position.stage = w_.position.stage = uniform(role.way);
      chunks_ = (chunks_ - role.way + params_.ways - 1) >> params_.ways / 2;
    }
    chunks_ = uniform(chunks_);
    w_.data += uniform(strip * launch_.atom_bytes);
    Column* columns = header_.columns + warp_in_block * kStripRows;
    const typename Config::Tile::Turns turns{uniform(strip / 4), params_.takes_turns};
    turns.start();

    for_each_tile([&](Tile tile) {
      tile = {uniform(tile.batch), uniform(tile.first_token), uniform(tile.first_col)};
      cudaGridDependencySynchronize();
      const int lane = threadIdx.x % 32;
      const int n = tile.first_col + strip * kStripRows;
      const RowStates states = load_states(tile, strip, lane);
      Column column = Column::load(params_.output, tile.batch, n + lane % kStripRows);
      if (states.is_broken) column.scale = __uint_as_float(kFloatNan);
      if (lane < kStripRows) columns[lane] = column;
      __syncwarp();

      typename Config::Tile own;
      if constexpr (Config::kIsFp8) {
        own.multiply(w_, x_, chunks_, fp8_scales(strip), states.tops, states.is_exact, turns);
      } else if (__builtin_expect(states.is_exact, false)) {
        own.multiply_exactly(w_, x_, chunks_, params_.layout.scale_bytes, turns);
      } else {
        own.multiply(w_, x_, chunks_, params_.layout.scale_bytes, states.tops, turns);
      }

      if (launch_.stores_boxes) {
        finish_in_slab(own, tile, columns, strip);
      } else {
        const int tokens = static_cast<int>(params_.output.out.shape.rows) - tile.first_token;
        const Exchange<Config> exchange(x_.data, header_.arrived, warp_in_block, Config::kIsLight ? params_.ways : 1,
                                        params_.split, tokens);
        exchange.send(own);
        exchange.finish(params_.output, params_.has_plain_output, tile, n, columns);
      }
    });
  }

 private:
  struct RowStates {
    uint32_t tops;   ///< of rows g and g + 8
    bool is_exact;   ///< the same in the whole warpgroup
    bool is_broken;  ///< of row lane % 16
  };

  __device__ bool is_pair() const { return Config::kIsFp8 && !Config::kIsLight && params_.is_pair; }
  __device__ bool gathers_x() const { return Config::kIsFp8 && params_.x_scaling != Scaling::kAsRecorded; }
  __device__ bool gathers_w() const { return Config::kIsFp8 && E::kIsBlockwise && params_.w.atom_parts == 0; }

  template <class Function>
  __device__ void for_each_tile(Function function) const {
    const Scheduler& scheduler = params_.scheduler;
#pragma unroll 1
    for (unsigned index = cute::cluster_id_in_grid().x; index < scheduler.tiles; index += cute::cluster_grid_dims().x) {
      Tile tile = scheduler.tile(index);
      if (is_pair()) tile.first_col += cute::block_rank_in_cluster() * params_.groups * kGroupRows;
      function(tile);
    }
  }

  /// Fills the current stage of x, which is empty in this block.
  __device__ void load_stage(Tile tile, int col, int lane, RingPosition& meeting) {
    const int chunk = static_cast<unsigned>(col) / kAtomCols;
    const int rank = cute::block_rank_in_cluster();
    uint8_t* record = records_ + x_.position.stage * Config::kRecordBytes;
    if (cute::elect_one_sync()) {
      x_.full().arrive_and_expect_tx(x_.stage_bytes + (gathers_x() ? 0 : Config::kRecordBytes));
      if (is_pair()) {
        header_.other_is_ready[meeting.stage].arrive(rank ^ 1, true);
      } else {
#pragma unroll
        for (int slab = 0; slab < Config::kXStageBytes / Config::kSlabBytes; ++slab) {
          copy_box(params_.x.map, x_box(tile.batch, tile.first_token, col + slab * Config::kSlabCols),
                   x_.stage() + slab * Config::kSlabBytes, x_.full(), CacheHint::EVICT_NORMAL);
        }
      }
      if (Config::kIsFp8 && !gathers_x()) {
        const int64_t first = int64_t{tile.batch} * params_.batch_records + tile.first_token / Config::kTokens;
        copy_bytes(params_.records + (first * params_.x_chunks + chunk) * Config::kRecordBytes, record,
                   Config::kRecordBytes, x_.full(), CacheHint::EVICT_NORMAL);
      }
    }
    if (gathers_x()) {
      const auto fetch = [&](int token, uint8_t* to) {
        if (token < Config::kTokens) params_.x_scales.fetch(tile.batch, tile.first_token + token, chunk, to);
      };
      if (params_.x_scaling == Scaling::kByGroup) {
        fetch(16 * lane, record + 4 * lane);
      } else {
#pragma unroll
        for (int first = 0; first < Config::kTokens; first += 32) {
          fetch(first + lane, record + ScaleRecord::kFirstBlock + ScaleRecord::offset(lane) + 4 * first);
        }
      }
      StridedScales::arrive(x_.full());
    }
    if (!is_pair()) return;
    header_.other_is_ready[meeting.stage].wait(meeting.phase);
    meeting.advance(2);
    if (cute::elect_one_sync()) {
      copy_box_to_pair(params_.x.map, x_box(tile.batch, tile.first_token + rank * (Config::kTokens / 2), col),
                       x_.stage() + rank * (Config::kSlabBytes / 2), x_.full(), CacheHint::EVICT_NORMAL);
    }
  }

  __device__ int3 x_box(int batch, int token, int col) const {
    return Config::kIsFp8 && E::kIsBlockwise ? params_.x.at(batch, token, col)
                                             : int3{col, token, batch * params_.x.batch_stride};
  }

  /// Starts to store the current stage of x, which was lent.
  __device__ void store_slab() const {
    constexpr int kBoxTokens = Config::kShape.column_box_tokens();
    const int3 at = header_.output_boxes[x_.position.stage];
    if (kBoxTokens > 0 && params_.stores_columns) {
#pragma unroll 1
      for (int token = 0; token < Config::kTokens; token += kBoxTokens) {
        cute::SM90_TMA_STORE_3D::copy(&params_.out.map, x_.stage() + token * kGroupRows * 2, at.y + token, at.x, at.z);
      }
    } else {
      cute::SM90_TMA_STORE_3D::copy(&params_.out.map, x_.stage(), at.x, at.y, at.z);
    }
    cute::tma_store_arrive();
  }

  __device__ Fp8Scales fp8_scales(int strip) const {
    if (!gathers_w()) return {records_, Atom<E>::kCodeBytes, params_.layout.scale_bytes, params_.x_scaling};
    return {records_, (params_.groups * 4 - strip) * Atom<E>::kCodeBytes + strip * kStripRows * 4, kStripRows * 4,
            params_.x_scaling};
  }

  __device__ bool has_strip(Tile tile, int strip) const {
    return tile.first_col / kStripRows + strip < params_.layout.strips;
  }
  __device__ const uint8_t* states_of(Tile tile, int strip) const {
    return params_.row_states +
           int64_t{tile.batch * params_.w.batch_stride + tile.first_col / kStripRows + strip} * kStripRows;
  }

  /// The first 16 lanes read the warp's own strip. Between them the lanes read all four of the warpgroup's.
  __device__ RowStates load_states(Tile tile, int strip, int lane) const {
    if constexpr (!Config::kReadsStates)
      return {both_halves(Config::kFixedTop), !Config::kIsFp8 && params_.is_exact, false};
    const auto read = [&](int strip) -> uint32_t {
      return has_strip(tile, strip) ? states_of(tile, strip)[lane % kStripRows] : 127;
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
  __device__ void finish_in_slab(Sums& own, Tile tile, const Column* columns, int strip) {
    const int lane = threadIdx.x % 32;
    Column pair[2] = {columns[lane / 4], columns[lane / 4 + 8]};
    if (params_.applies_tokens) [[unlikely]]
      apply_tokens(own, pair, params_.output, params_.token_bias, tile);
    for (int group = 0; group < strip / 4; ++group) x_.advance();
    x_.wait_until_full();
    if (params_.output.out.dtype == DType::kBFloat16) {
      write_slab<BFloat16, Config>(own, pair, strip, params_.stores_columns, x_.stage());
    } else {
      write_slab<Float16, Config>(own, pair, strip, params_.stores_columns, x_.stage());
    }
    if (Config::kIsFp8) x_.release(own.x_in_use);
    if (lane < params_.groups) header_.x.empty[x_.position.stage].arrive();
    for (int group = strip / 4; group < params_.groups; ++group) x_.advance();
  }

  const WgmmaParams& params_;
  const WgmmaLaunch& launch_;
  WgmmaHeader& header_;
  Ring x_;
  Ring w_;
  uint8_t* records_;
  int first_chunk_;
  int chunks_;
};

template <class Config>
__global__ __launch_bounds__(Config::kMaxThreads,
                             Config::kBlocksPerSm) void wgmma_kernel(const __grid_constant__ WgmmaParams params) {
  const int warp = uniform(threadIdx.x / 32);
  WgmmaBlock<Config> block(params, dynamic_shared());
  block.initialize(warp);
  const int loader = warp - params.groups * params.ways * 4;
  if (loader >= 0) {
    if constexpr (!Config::kIsLight) cutlass::arch::warpgroup_reg_dealloc<Config::kLoaderRegisters>();
    if (loader == 0) block.load_weights(threadIdx.x % 32);
    if (loader == 1) block.move_activations(threadIdx.x % 32);
  } else {
    if constexpr (!Config::kIsLight) cutlass::arch::warpgroup_reg_alloc<Config::kMathRegisters>();
    block.multiply(warp);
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

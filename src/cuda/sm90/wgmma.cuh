// TMA and wgmma, for any number of tokens. The weights are the 64-row register operand, decoded on the way, and the
// tokens are the N side, read by the tensor cores from shared memory.
//
// Warp roles: each of up to four warpgroups multiplies 64 rows of w by all the tokens of the tile. After them, one
// warp loads atoms and one loads x, each into a ring of its own, so that weights can run further ahead and can start
// before the previous kernel has ended.
//
// Usually a block takes tiles in turn. After each tile's x, the x ring lends each group one stage for its output, and
// the loader stores that stage when it comes round to it again. So the stores run under the next tile's multiplying.
// Otherwise a cluster takes one tile, its blocks split K, and they finish through an `Exchange`.
//
// Shared memory: `WgmmaHeader` | x ring | w ring.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/kernels.h"
#include "cuda/sm90/wgmma_finish.cuh"

namespace blockscale::gpu {

struct WgmmaParams {
  CUtensorMap x_map;
  CUtensorMap w_map;
  CUtensorMap out_map;
  Output output;
  Scheduler scheduler;
  WgmmaLaunch launch;
  PreparedLayout layout;
  const uint8_t* row_states;
  int batch_strips;  ///< zero if the batch shares one weight
  int groups;
  int ways;
  int split;
  int x_chunks;  ///< those of w, times the terms of x
  bool x_is_batched;
  bool reads_early;
  bool is_exact;
  bool has_plain_output;
};

struct WgmmaHeader {
  RingBarriers x;
  RingBarriers w;
  FullBarrier arrived[kMaxGroups * 4];
  Column columns[kMaxGroups * kGroupRows];
  int3 output_boxes[kMaxStages];  ///< where each lent stage goes
  int previous_has_ended;         ///< read and written with atomics: as a barrier it makes the narrow tiles spill
};
static_assert(sizeof(WgmmaHeader) <= kWgmmaHeaderBytes && kWgmmaHeaderBytes % 1024 == 0);

/// A box is at most 256 elements of 8 bytes wide, so an FP8 atom is two rows of one.
template <class E>
constexpr int kAtomParts = E::kBits / 4;

template <class Config>
class WgmmaBlock {
 public:
  using E = typename Config::E;

  __device__ WgmmaBlock(const WgmmaParams& params, uint8_t* shared)
      : params_(params),
        launch_(params.launch),
        header_(*reinterpret_cast<WgmmaHeader*>(shared)),
        x_{header_.x, shared + kWgmmaHeaderBytes, Config::kXStageBytes, launch_.x_stages},
        w_{header_.w, x_.data + x_.stages * x_.stage_bytes, launch_.w_stage_bytes, launch_.w_stages} {
    const unsigned rank = cute::block_rank_in_cluster();
    first_chunk_ = params.x_chunks * rank / params.split;
    chunks_ = params.x_chunks * (rank + 1) / params.split - first_chunk_;
  }

  __device__ void initialize(int warp) {
    const int loader = warp - params_.groups * params_.ways * 4;
    if (loader == 0) cute::prefetch_tma_descriptor(&params_.w_map);
    if (loader == 1) cute::prefetch_tma_descriptor(&params_.x_map);
    if (cute::elect_one_sync()) {
      const int warps = blockDim.x / 32;
      if (loader < 0) header_.arrived[warp].init(1);
      header_.w.initialize(warp, warps, w_.stages, 1, params_.groups * 4);
      header_.x.initialize(warps - 1 - warp, warps, x_.stages, 1, params_.groups * 4);
      if (warp == 0) header_.previous_has_ended = 0;
    }
    __syncthreads();
  }

  /// Run by a warp. It also brings to L2 what the multiplying warps read of each tile's columns.
  __device__ void load_weights(int lane) {
    if (!params_.reads_early) cudaGridDependencySynchronize();
    const CacheHint hint = launch_.token_tiles == 1 ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    const unsigned tiles =
        ceil_div(params_.scheduler.tiles - cute::cluster_id_in_grid().x, cute::cluster_grid_dims().x);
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
          w_.full().arrive_and_expect_tx(w_.stage_bytes);
          copy_box(params_.w_map, {0, chunk * kAtomParts<E>, first_strip(tile)}, w_.stage(), w_.full(), hint);
        }
        w_.advance();
        if (++chunk == params_.layout.chunks) chunk = 0;
        if (i > 0) continue;
        Column::prefetch(params_.output, tile.batch, tile.first_col, params_.groups * kGroupRows, lane);
        if (!E::kIsNvfp4 && lane < params_.groups * 4 && has_strip(tile, lane)) prefetch_to_l2(states_of(tile, lane));
      }
    });
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();
  }

  /// Run by one thread.
  __device__ void move_activations() {
    uint32_t lent = 0;  // a bit for each stage
    const auto start_store = [&] {
      if ((lent >> x_.position.stage & 1) == 0) return false;
      const int3 at = header_.output_boxes[x_.position.stage];
      cute::SM90_TMA_STORE_3D::copy(&params_.out_map, x_.stage(), at.x, at.y, at.z);
      cute::tma_store_arrive();
      lent ^= 1U << x_.position.stage;
      return true;
    };
    const auto claim = [&] {
      x_.wait_until_empty();
      if (start_store()) cute::tma_store_wait<0>();
    };

    for_each_tile([&](Tile tile) {
      cudaGridDependencySynchronize();
      atomicExch(&header_.previous_has_ended, 1);
      if (launch_.blocks >= launch_.tiles && chunks_ <= w_.stages + launch_.lead)
        cudaTriggerProgrammaticLaunchCompletion();
      for (int col = first_chunk_ * kAtomCols; col < (first_chunk_ + chunks_) * kAtomCols; x_.advance()) {
        claim();
        x_.full().arrive_and_expect_tx(x_.stage_bytes);
#pragma unroll
        for (int slab = 0; slab < Config::kXStageBytes; slab += Config::kSlabBytes, col += Config::kSlabCols) {
          copy_box(params_.x_map, {col, tile.first_token, params_.x_is_batched ? tile.batch : 0}, x_.stage() + slab,
                   x_.full(), CacheHint::EVICT_NORMAL);
        }
      }
      if (!launch_.stores_boxes) return;
      cute::prefetch_tma_descriptor(&params_.out_map);
      for (int group = 0; group < params_.groups; ++group, x_.advance()) {
        claim();
        header_.output_boxes[x_.position.stage] = {tile.first_col + group * kGroupRows, tile.first_token, tile.batch};
        lent |= 1U << x_.position.stage;
        x_.full().arrive();
      }
    });
    for (; lent != 0; x_.advance()) {
      x_.wait_until_empty();
      start_store();
    }
    cute::tma_store_wait<0>();
  }

  __device__ void multiply(int warp_in_block) {
    // From here on `warp` numbers the strips of the tile.
    const int way = Config::kIsLight ? warp_in_block / 4 & (params_.ways - 1) : 0;
    const int warp = Config::kIsLight ? (warp_in_block / 4 >> params_.ways / 2) * 4 + warp_in_block % 4 : warp_in_block;
    if constexpr (Config::kIsLight) {
      x_.step = w_.step = params_.ways;
      x_.position.stage = w_.position.stage = uniform(way);
      chunks_ = (chunks_ - way + params_.ways - 1) >> params_.ways / 2;
    }
    chunks_ = uniform(chunks_);
    w_.data += uniform(warp * params_.layout.atom_bytes);
    Column* columns = header_.columns + warp_in_block * kStripRows;
    const typename WarpTile<Config>::Turns turns{uniform(warp / 4), params_.groups == 2};
    turns.start();

    for_each_tile([&](Tile tile) {
      tile = {uniform(tile.batch), uniform(tile.first_token), uniform(tile.first_col)};
      cudaGridDependencySynchronize();
      const int lane = threadIdx.x % 32;
      const int n = tile.first_col + warp * kStripRows;
      const RowStates states = load_states(tile, warp, lane);
      Column column = Column::load(params_.output, tile.batch, n + lane % kStripRows);
      if (states.is_broken) column.scale = __uint_as_float(kFloatNan);
      if (lane < kStripRows) columns[lane] = column;
      __syncwarp();

      WarpTile<Config> own;

      if (states.is_exact) [[unlikely]] {
        own.multiply_exactly(w_, x_, chunks_, params_.layout.scale_bytes, turns);
      } else {
        own.multiply(w_, x_, chunks_, params_.layout.scale_bytes, states.tops, turns);
      }

      if (launch_.stores_boxes) {
        finish_in_slab(own, columns, warp);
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

  template <class Function>
  __device__ void for_each_tile(Function function) const {
    const Scheduler& scheduler = params_.scheduler;
#pragma unroll 1
    for (unsigned index = cute::cluster_id_in_grid().x; index < scheduler.tiles; index += cute::cluster_grid_dims().x) {
      function(scheduler.tile(index));
    }
  }

  __device__ int first_strip(Tile tile) const {
    return tile.batch * params_.batch_strips + tile.first_col / kStripRows;
  }
  __device__ bool has_strip(Tile tile, int strip) const {
    return tile.first_col / kStripRows + strip < params_.layout.strips;
  }
  __device__ const uint8_t* states_of(Tile tile, int strip) const {
    return params_.row_states + int64_t{first_strip(tile) + strip} * kStripRows;
  }

  /// The first 16 lanes read the warp's own strip. Between them the lanes read all four of the warpgroup's.
  __device__ RowStates load_states(Tile tile, int warp, int lane) const {
    using Range = typename Config::Decode::Range;
    if constexpr (E::kIsNvfp4) return {both_halves(Range::kTop), params_.is_exact, false};
    const auto read = [&](int strip) -> uint32_t {
      return has_strip(tile, strip) ? states_of(tile, strip)[lane % kStripRows] : 127;
    };
    const auto is_wide = [](uint32_t state) {
      return state == kTooWideForBoth || (Range::kPerRow && state == kTooWideForFp16);
    };
    const uint32_t own = read(warp ^ lane / kStripRows);
    const uint32_t other = read(warp ^ lane / kStripRows ^ 2);
    const bool is_exact = __any_sync(~0U, is_wide(own) || is_wide(other)) || params_.is_exact;
    if constexpr (!Range::kPerRow) return {both_halves(Range::kTop), is_exact, own == kNonFinite};
    return {__shfl_sync(~0U, own, lane / 4) | __shfl_sync(~0U, own, lane / 4 + 8) << 16, is_exact, own == kNonFinite};
  }

  /// Only the group that a stage is lent to waits for it and gives it back, so each of its warps arrives for all.
  __device__ void finish_in_slab(const WarpTile<Config>& own, const Column* columns, int warp) {
    for (int group = 0; group < warp / 4; ++group) x_.advance();
    x_.wait_until_full();
    if (params_.output.out.dtype == DType::kBFloat16) {
      write_slab<BFloat16>(own, columns, warp, x_.stage());
    } else {
      write_slab<Float16>(own, columns, warp, x_.stage());
    }
    if (threadIdx.x % 32 < params_.groups) header_.x.empty[x_.position.stage].arrive();
    for (int group = warp / 4; group < params_.groups; ++group) x_.advance();
  }

  const WgmmaParams& params_;
  const WgmmaLaunch& launch_;
  WgmmaHeader& header_;
  Ring x_;
  Ring w_;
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
    if (loader == 1 && cute::elect_one_sync()) block.move_activations();
  } else {
    if constexpr (!Config::kIsLight) cutlass::arch::warpgroup_reg_alloc<Config::kMathRegisters>();
    block.multiply(warp);
  }
}

template <class Config>
void launch_wgmma(const Multiplication& job, Stream stream) {
  constexpr int kParts = kAtomParts<typename Config::E>;
  const auto& w = std::get<PreparedMatrix>(job.w);
  const Algorithm& algorithm = job.algorithm;
  const WgmmaLaunch shape = wgmma_launch(job.work, algorithm, *job.gpu);
  const auto slabs_of = [](const Matrix& matrix) {
    const auto [batch, rows, cols] = matrix.shape;
    return encode({matrix.data,
                   2,
                   {cols, rows, batch},
                   {matrix.strides.row * 2, matrix.strides.batch * 2},
                   {Config::kSlabCols, Config::kTokens, 1},
                   true});
  };
  const int part_bytes = w.layout.atom_bytes / kParts;
  // A token is about four times the bytes of a row of w, so this band makes a wave of tiles about square in bytes.
  const int band = ceil_div(shape.token_tiles, ceil_div(job.work.m, 1280));
  const WgmmaParams params{
      .x_map = slabs_of(job.x),
      .w_map = encode({w.atoms,
                       8,
                       {part_bytes / 8, w.layout.chunks * kParts, w.shape.batch * w.layout.strips},
                       {part_bytes, w.layout.strip_bytes()},
                       {part_bytes / 8, kParts, algorithm.groups * 4}}),
      .out_map = shape.stores_boxes ? slabs_of(job.output.out) : CUtensorMap{},
      .output = job.output,
      .scheduler = {static_cast<unsigned>(shape.tiles), static_cast<unsigned>(shape.token_tiles),
                    static_cast<unsigned>(shape.col_tiles), static_cast<unsigned>(band), Config::kTokens,
                    algorithm.groups * kGroupRows},
      .launch = shape,
      .layout = w.layout,
      .row_states = w.row_states,
      .batch_strips = w.shape.batch > 1 ? w.layout.strips : 0,
      .groups = algorithm.groups,
      .ways = algorithm.ways,
      .split = algorithm.split,
      .x_chunks = w.layout.chunks * job.work.terms,
      .x_is_batched = job.x.shape.batch > 1,
      .reads_early = job.work.is_prepared,
      .is_exact = algorithm.is_exact,
      .has_plain_output = job.work.has_plain_output,

  };
  const dim3 threads(algorithm.groups * algorithm.ways * kGroupThreads + Config::kLoaderThreads);
  launch<wgmma_kernel<Config>>({dim3(shape.blocks), threads, shape.shared_bytes, algorithm.split}, params, stream);
}

}  // namespace blockscale::gpu

// cp.async and mma.sync, for any GPU from Ampere on and any number of tokens. A block takes one tile.
//
// Warp roles: they are all alike. A warp has two strips of w, which it loads and decodes itself. The warps of a way
// have all the strips of the tile, and share its x. Ways take the chunks of K in turn, each through a ring of its own.
//
// Shared memory: for each way, stages of [x, swizzled | each warp's two atoms]. At the end a `Staging` lies over that,
// followed by the sums of the other ways, which the first adds in order.
#pragma once

#include "cuda/sm80/mma_load.cuh"

namespace blockscale::gpu {

template <class Config>
class MmaWarp {
 public:
  using E = typename Config::E;

  __device__ MmaWarp(const MmaParams& params, uint8_t* shared, Tile tile, Extent cols)
      : params_(params),
        shared_(shared),
        tile_(tile),
        way_(uniform(threadIdx.x / 32 / params.warps)),
        warp_(uniform(threadIdx.x / 32 & (params.warps - 1))),
        cols_(cols) {
    const int strip = kMmaWarpStrips * warp_;
    n_ = !params.is_plain && params.ending.is_gated ? gated_row(tile.first_col, strip, params.ending.out.shape.cols)
                                                    : tile.first_col + strip * kStripRows;
  }

  __device__ __forceinline__ void run() {
    const MmaLaunch& launch = params_.launch;
    const int lane = threadIdx.x % 32;
    const int ring_bytes = uniform(launch.stages * launch.stage_bytes);
    const int stage_bytes = uniform(launch.stage_bytes);
    const uint8_t* ring = shared_ + uniform(way_ * ring_bytes);
    MmaLoader<Config> loader(params_, tile_, cols_, way_, warp_, n_);
    const int turns = loader.turns();
    const int ahead = uniform(launch.stages - 1);

    // The first stages of w need not wait for the previous kernel.
    if (!params_.reads_w_early) wait_for_previous();
    MmaLoader<Config> early = loader;
#pragma unroll 1
    for (int turn = 0; turn < min(ahead, turns); ++turn, early.advance()) early.load_w(ring + turn * stage_bytes);
    MmaSums<Config> sums(launch.x_bytes, warp_, params_.w.layout);
    Column::prefetch(params_.output, tile_.batch, n_, kMmaWarpRows, lane);
    if (!params_.is_plain) {
      params_.ending.prefetch(tile_.batch, {tile_.first_token, tile_.count},
                              {tile_.first_col, params_.warps * kMmaWarpRows}, threadIdx.x, blockDim.x);
    }
    wait_for_previous();
#pragma unroll 1
    for (int turn = 0; turn < ahead; ++turn, loader.advance()) {
      if (turn < turns) loader.load_x(ring + turn * stage_bytes);
      commit_copies();
    }

    Column column = Column::load(params_.output, tile_.batch, n_ + lane);
    if (tile_.is_invalid) column.scale = __uint_as_float(kFloatNan);
    const uint32_t state = E::kIsNvfp4 ? 0 : loader.row_state(lane);
    const bool may_be_broken = E::kBits == 8 && __any_sync(~0U, state == kNonFinite);
    const bool is_quick = Config::kFolds ? launch.may_fold && sums.try_to_fold(state)
                                         : tile_.count > Config::kTokens - Config::kRunTokens && !may_be_broken &&
                                               !params_.group_scheduler.tiling.groups.are_along_k();
    const int warps = uniform(params_.warps);
    const auto multiply = [&]<bool IsQuick>(std::bool_constant<IsQuick>) __attribute__((always_inline)) {
      int last = ring_bytes - stage_bytes;
      int chunk = way_;
#pragma unroll 1
      for (int left = turns; left > 0; --left) {
        const int current = last + stage_bytes == ring_bytes ? 0 : last + stage_bytes;
        wait_for_copies(ahead - 1);
        sync_way(warps);
        const Extent steps = IsQuick ? Extent{} : loader.steps_of(chunk, cols_);
        const auto add = [&](int tokens) __attribute__((always_inline)) {
          sums.template add<IsQuick>(ring + current, tokens, steps, may_be_broken,
                                     [&]() __attribute__((always_inline)) {
                                       if (left > ahead) {
                                         loader.load_w(ring + last);
                                         loader.load_x(ring + last);
                                         loader.advance();
                                       }
                                       commit_copies();
                                     });
        };
        // A narrow tile has too few MMAs to hide a branch between its runs.
        if constexpr (IsQuick && Config::kFolds && Config::kTokens == kMmaTokens.front()) {
          tile_.count > Config::kRunTokens ? add(Config::kTokens) : add(Config::kRunTokens);
        } else {
          add(tile_.count);
        }
        last = current;
      }
      if (IsQuick && Config::kFolds) sums.unfold();
    };
    is_quick ? multiply(std::true_type()) : multiply(std::false_type());
    if (loader.lacks_turn()) sync_way(warps);
    finish(sums.totals, column);
  }

 private:
  using Totals = float[kMmaWarpStrips][Config::kTokens / 8][4];
  static constexpr int kSlabBytes = Config::kTokens * Staging::kTokenBytes;

  /// Calls `function(strip, group, sums)` for the tokens that the tile has.
  template <class Function>
  __device__ __forceinline__ void for_each_quad(Totals& totals, Function function) const {
#pragma unroll
    for (int group = 0; group < Config::kTokens / 8; ++group) {
      if (group > 0 && 8 * group % Config::kRunTokens == 0 && 8 * group >= tile_.count) break;
#pragma unroll
      for (int strip = 0; strip < kMmaWarpStrips; ++strip) {
        float (&own)[4] = totals[strip][group];
        float4 sums{own[0], own[1], own[2], own[3]};
        function(strip, group, sums);
        own[0] = sums.x, own[1] = sums.y, own[2] = sums.z, own[3] = sums.w;
      }
    }
  }

  /// Leaves the sums in the first way.
  __device__ __forceinline__ void add_ways(Totals& totals) const {
    constexpr int kWarpQuads = kMmaWarpStrips * Config::kTokens / 8 * 32;
    float4* first = reinterpret_cast<float4*>(shared_ + ceil_div(params_.warps, 2) * kSlabBytes) + warp_ * kWarpQuads +
                    threadIdx.x % 32;
    const auto quad = [&](int way, int strip, int group) -> float4& {
      return first[(way - 1) * params_.warps * kWarpQuads + (group * kMmaWarpStrips + strip) * 32];
    };
    if (way_ > 0) for_each_quad(totals, [&](int strip, int group, float4& sums) { quad(way_, strip, group) = sums; });
    __syncthreads();
#pragma unroll 1
    for (int way = 1; way < (way_ == 0 ? params_.ways : 0); ++way)
      for_each_quad(totals, [&](int strip, int group, float4& sums) { sums = add(sums, quad(way, strip, group)); });
  }

  /// Lane i has the `column` of the warp's row i.
  __device__ __forceinline__ void finish(Totals& totals, Column column) const {
    const int lane = threadIdx.x % 32;
    const int end = tile_.first_token + tile_.count;
    const int m = tile_.first_token + lane % 4 * 2;
    Column columns[kMmaWarpStrips][2];
#pragma unroll
    for (int i = 0; i < 2 * kMmaWarpStrips; ++i) {
      const int from = 8 * i + lane / 4;
      columns[i / 2][i % 2] = {__shfl_sync(~0U, column.scale, from), __shfl_sync(~0U, column.bias, from)};
    }
    __syncthreads();
    if (params_.ways > 1) add_ways(totals);
    if (Config::kTokens == kMmaTokens.front() && params_.is_plain) {
      // So few outputs are not worth staging.
      if (way_ > 0) return;
      return for_each_quad(totals, [&](int strip, int group, float4& sums) {
        RowPairWriter(params_.output, tile_.batch, n_ + strip * kStripRows + lane / 4)
            .write(m + 8 * group, end, sums, columns[strip]);
      });
    }
    if (way_ == 0) {
      for_each_quad(totals, [&](int own, int group, float4& sums) {
        const int strip = kMmaWarpStrips * warp_ + own;
        const float2 scales = token_scales(params_.output, tile_.batch, m + 8 * group, end);
        Staging::put(shared_ + strip / 4 * kSlabBytes, strip, group, apply_scales(sums, scales, columns[own]));
      });
    }
    __syncthreads();
    const StagedShare share(params_.ending, tile_.first_col, kMmaWarpStrips * params_.warps, threadIdx.x, blockDim.x);
    share.finish(shared_ + share.strip / 4 * kSlabBytes, tile_.batch, tile_.first_token + share.token, share.step, end);
  }

  const MmaParams& params_;
  uint8_t* shared_;
  Tile tile_;
  int way_;
  int warp_;     ///< in its way
  Extent cols_;  ///< of w
  int n_;        ///< the warp's first row of w
};

template <class Config>
__global__ __launch_bounds__(kMaxMmaWarps * 32, Config::kTokens <= kMostHalfSmMmaTokens
                                                    ? 2
                                                    : 1) void mma_kernel(const __grid_constant__ MmaParams params) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Groups& groups = params.group_scheduler.tiling.groups;
  // The kernel after one with groups may read the bounds at once.
  if (groups.exist()) wait_for_previous();
  let_next_start();

  Tile tile;
  Extent cols{0, static_cast<int>(params.w.shape.cols)};
  if (groups.are_of_rows()) {
    GroupWalker walker(params.group_scheduler.tiling);
    tile = params.group_scheduler.of_rows(walker, blockIdx.x);
    if (tile.batch < 0) return;
  } else {
    tile = groups.exist() ? params.group_scheduler.along_k(params.scheduler, blockIdx.x)
                          : params.scheduler.tile(blockIdx.x);
    tile.count = min(Config::kTokens, static_cast<int>(params.output.out.shape.rows) - tile.first_token);
    if (groups.exist()) cols = groups.extent(tile.batch);
  }
  MmaWarp<Config>(params, shared, tile, cols).run();
}

template <class Config>
void launch_mma(const Multiplication& job, Stream stream) {
  constexpr int kBandTokens = 1024;
  const Algorithm& algorithm = job.algorithm;
  const MmaLaunch shape = mma_launch(job.work, algorithm, *job.gpu);
  const int rows = algorithm.rows();
  const int band = kBandTokens / Config::kTokens;
  MmaParams params{
      .x = std::get<Matrix>(job.x),
      .w = std::get<PreparedMatrix>(job.w),
      .output = job.output,
      .ending = DeviceEnding::of(job.output),
      .launch = shape,
      .warps = algorithm.groups,
      .ways = algorithm.ways,
      .terms = job.work.terms,
      .reads_w_early = job.work.reads_prepared(algorithm),
      .is_plain = !job.output.has_epilogue(),
  };
  if (!job.work.has_row_groups()) {
    params.scheduler = Scheduler::of(job.work.batch, shape.token_tiles, shape.col_tiles,
                                     std::min(band, shape.token_tiles), Config::kTokens, rows);
  }
  if (job.groups.exist()) {
    params.group_scheduler = {GroupTiling::of(job.groups, Config::kTokens), cutlass::FastDivmod(shape.col_tiles), rows,
                              band, Config::kRunTokens};
  }
  launch<mma_kernel<Config>>({dim3(shape.tiles), dim3(32 * algorithm.groups * algorithm.ways), shape.shared_bytes},
                             params, stream);
}

}  // namespace blockscale::gpu

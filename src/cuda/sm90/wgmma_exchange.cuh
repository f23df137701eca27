// How warps of the wgmma kernel finish sums that they share, or an output that TMA cannot store.
#pragma once

#include "cuda/sm90/wgmma_block.cuh"

namespace blockscale::gpu {

/// The ways of a group of rows are consecutive warpgroups.
struct WarpRole {
  int way;
  int strip;  ///< of the tile

  __device__ static WarpRole of(int warp, int ways) {
    return {warp / 4 & (ways - 1), (warp / 4 >> ways / 2) * 4 + warp % 4};
  }
};

/// For small numbers. The half keeps the quotient away from the whole numbers, where rounding would matter.
__device__ inline int divide_small(int value, int divisor) {
  return static_cast<int>(__fdividef(value + 0.5F, divisor));
}

/// In a fused tile, a block owns the same tokens of every strip after an exchange. Their `Staging` follows the inboxes.
template <class Config>
struct ExchangeLayout {
  int ways;
  int split;

  __device__ uint8_t* slab(uint8_t* inboxes, int strip) const {
    const int peers = ways * split;
    const int slab_bytes = divide_small(Config::kTokens / 8 + peers - 1, peers) * ways * 8 * Staging::kTokenBytes;
    const int warpgroups = (blockDim.x - Config::kLoaderThreads) / kGroupThreads;
    return inboxes + (warpgroups * split + strip / 4) * slab_bytes;
  }

  /// Which of the tile's tokens a staged one is.
  __device__ int token_of(int staged) const {
    const int in_run = staged & (8 * ways - 1);
    return (staged - in_run) * split + cute::block_rank_in_cluster() * 8 * ways + in_run;
  }
};

/// Adds up the sums of the blocks of a cluster, and writes them one at a time, so any output will do.
///
/// The warps that hold the same rows, one for each way of each block, are peers. They deal out the groups of 8 tokens
/// in turn. Each sends its sums for a group to the owner's inbox, where they lie as [round][sender][lane], and the
/// owner adds them in order. In a gated tile, a warp with gate rows also adds up the inbox of the one with its up rows.
template <class Config>
class Exchange {
 public:
  /// `arrived` has a barrier for each warp.
  __device__ Exchange(uint8_t* shared, FullBarrier* arrived, int warp, int ways, int split, int tokens, bool is_gated)
      : arrived_(arrived[warp]),
        way_bits_(ways / 2),
        way_(WarpRole::of(warp, ways).way),
        peers_(uniform(split * ways)),
        self_(uniform(cute::block_rank_in_cluster() * ways + way_)),
        groups_(uniform(ceil_div(min(tokens, Config::kTokens), 8))),
        first_owner_(Config::kIsFused ? 0 : modulo(WarpRole::of(warp, ways).strip & (is_gated ? ~2 : ~0), peers_)),
        first_own_(self_ - first_owner_ + (self_ < first_owner_ ? peers_ : 0)),
        inbox_quads_(divide_small(Config::kTokens / 8 + peers_ - 1, peers_) * peers_ * 32),
        inbox_(reinterpret_cast<float4*>(shared) + warp * inbox_quads_ + threadIdx.x % 32),
        is_gated_(is_gated) {
    sync_multipliers();
    // The loaders never arrive. They count as having done so once they exit, which waits for nothing after this.
    if (split > 1) cute::cluster_arrive_relaxed();
    const int own_groups = divide_small(groups_ - first_own_ + peers_ - 1, peers_);
    if (cute::elect_one_sync()) arrived_.arrive_and_expect_tx(own_groups * (peers_ - ways) * 32 * sizeof(float4));
  }

  /// The inboxes lie over the rings, so this waits until every warp of the cluster has left them and begun its
  /// exchange.
  __device__ void send(const TileSums<Config::kTokens>& own) const {
    if (peers_ >> way_bits_ > 1) cute::cluster_wait();
    int owner = first_owner_;
    float4* slot = inbox_ + self_ * 32;
#pragma unroll
    for (int i = 0; i < Config::kTokens / 8; ++i) {
      const float4 quad{own.scaled(4 * i), own.scaled(4 * i + 1), own.scaled(4 * i + 2), own.scaled(4 * i + 3)};
      const int warps_away = 4 * ((owner & ((1 << way_bits_) - 1)) - way_);
      const int block = owner >> way_bits_;
      const bool is_local = block == self_ >> way_bits_;
      float4* to = slot + warps_away * inbox_quads_;
      if (is_local) *to = quad;
      send_if(!is_local && i < groups_, block, to, &arrived_ + warps_away, quad);
      owner = owner + 1 == peers_ ? 0 : owner + 1;
      slot += owner == first_owner_ ? peers_ * 32 : 0;
    }
    if (way_bits_ > 0 || is_gated_) sync_multipliers();
  }

  /// `n` is the warp's first column. A plain output is 16-bit with aligned rows. `token_scales` are the tile's, if it
  /// has any.
  __device__ void finish(const Output& output, bool is_plain, Tile tile, int n, const Column* columns,
                         const float* token_scales) const {
    const int g = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
    const Column pair[2] = {columns[g], columns[g + 8]};
    const auto write = [&]<class T>(T) {
      write_plain<std::clamp(Config::kTokens / 16, 1, 4)>(output, tile, n, output.out.shape.cols,
                                                          [&](int group, float4 sum, uint32_t (&blocks)[2]) {
                                                            round_blocks<T>(group, sum, pair, token_scales, blocks);
                                                          });
    };
    if (is_plain) return output.out.dtype == DType::kBFloat16 ? write(BFloat16{}) : write(Float16{});
    const RowPairWriter writer(output, tile.batch, n + g);
    for_each_sum<1>([&](int group, float4 sum) {
      writer.write(tile.first_token + 8 * group + 2 * t, token_end<Config>(output, tile), sum, pair);
    });
  }

  __device__ void finish_gated(const GroupedWgmmaParams& params, Tile tile, int n, const Column* columns,
                               const float* token_scales) const {
    const DType dtype = params.output.out.dtype;
    const float4* slot = inbox_ + 2 * inbox_quads_;
    (&arrived_)[2].wait(0);
    write_plain<1>(params.output, tile, n, params.gate_rows, [&](int group, float4 gate_sum, uint32_t (&up)[2]) {
      float4 up_sum = *slot;
      for (int sender = 1; sender < peers_; ++sender) up_sum = add(up_sum, slot[sender * 32]);
      slot += peers_ * 32;
      const auto round = [&](float4 sum, const Column* own, uint32_t (&blocks)[2]) {
        const Column pair[2] = {own[threadIdx.x % 32 / 4], own[threadIdx.x % 32 / 4 + 8]};
        dtype == DType::kBFloat16 ? round_blocks<BFloat16>(group, sum, pair, token_scales, blocks)
                                  : round_blocks<Float16>(group, sum, pair, token_scales, blocks);
      };
      uint32_t gate[2];
      round(gate_sum, columns, gate);
      round(up_sum, columns + 2 * kStripRows, up);
      gate_words(params.gating, dtype, gate, up);
    });
  }

  /// `send` and `finish` with a `UsualEpilogue`. The residual is requested a batch ahead.
  __device__ __forceinline__ void finish_directly(const TileSums<Config::kTokens>& own, const WgmmaParams& params,
                                                  Tile tile, int n, const Column* columns) const {
    constexpr int kBatch = std::clamp(Config::kTokens / 16, 1, 4);
    const Output& output = params.output;
    const Matrix& residual = params.direct.residual;
    const int g = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
    const int end = min(static_cast<int>(output.out.shape.rows), tile.first_token + Config::kTokens);
    const auto load = [&](int group) {
      const int token = tile.first_token + 8 * group + g;
      const auto* from = reinterpret_cast<const uint32_t*>(static_cast<const uint16_t*>(residual.data) +
                                                           residual.strides.offset(tile.batch, token, 0) + n) +
                         t;
      const int cols = residual.data != nullptr && token < end ? static_cast<int>(output.out.shape.cols) : 0;
      constexpr uint32_t kNegativeZeros = 0x80008000;
      return uint2{n < cols ? from[0] : kNegativeZeros, n + 8 < cols ? from[4] : kNegativeZeros};
    };
    uint2 ahead[kBatch];
    // Wide tiles have no registers for it until their sums have gone.
    if (!Config::kIsLight) send(own);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) ahead[i] = load(first_own_ + i * peers_);
    if (Config::kIsLight) send(own);

    const Column pair[2] = {columns[g], columns[g + 8]};
    write_plain<kBatch>(
        output, tile, n, output.out.shape.cols,
        [&](int group, float4 sum, uint32_t (&blocks)[2]) __attribute__((always_inline)) {
          uint32_t words[2] = {ahead[0].x, ahead[0].y};
#pragma unroll
          for (int i = 1; i < kBatch; ++i) ahead[i - 1] = ahead[i];
          if (Config::kTokens > 16 || peers_ == 1) ahead[kBatch - 1] = load(group + kBatch * peers_);
          sum = apply_scales(sum, token_scales(output, tile.batch, tile.first_token + 8 * group + 2 * t, end), pair);
          float values[4] = {sum.x, sum.y, sum.z, sum.w};
          Program::activate(params.direct.activation, values);
          const auto add_and_round = [&]<class T>(T) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
              float added[2];
              cute::SM75_U32x1_MOVM_T::copy(words[half], words[half]);
              T::decode_word(words[half], added);
              blocks[half] = narrow_pair<T>(values[2 * half] + added[0], values[2 * half + 1] + added[1]);
            }
          };
          output.out.dtype == DType::kBFloat16 ? add_and_round(BFloat16{}) : add_and_round(Float16{});
        });
  }

  /// Into an `ExchangeLayout`.
  __device__ void stage(const Output& output, Tile tile, int end, const Column (&pair)[2], uint8_t* slab,
                        int strip) const {
    int staged = way_;
    for_each_sum<1>([&](int group, float4 sum) {
      const int m = tile.first_token + 8 * group + threadIdx.x % 4 * 2;
      Staging::put(slab, strip, staged, apply_scales(sum, token_scales(output, tile.batch, m, end), pair));
      staged += 1 << way_bits_;
    });
  }

 private:
  __device__ static void sync_multipliers() {
    cutlass::arch::NamedBarrier::sync(blockDim.x - Config::kLoaderThreads, kExchangeBarrier);
  }

  __device__ static int modulo(int value, int divisor) { return value - divide_small(value, divisor) * divisor; }

  /// Calls `function(group, sum)` for the warp's own groups in order, `Batch` at a time, so also for a few past the
  /// last.
  template <int Batch, class Function>
  __device__ void for_each_sum(Function function) const {
    const float4* slot = inbox_;
    const int round = peers_ * 32;
    arrived_.wait(0);
#pragma unroll 1
    for (int group = first_own_; group < groups_; group += Batch * peers_, slot += Batch * round) {
      const float4* first[Batch];
      float4 sums[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        first[i] = group + i * peers_ < groups_ ? slot + i * round : slot;
        sums[i] = *first[i];
      }
#pragma unroll(Batch == 1 ? 4 : 1)
      for (int sender = 1; sender < peers_; ++sender) {
#pragma unroll
        for (int i = 0; i < Batch; ++i) {
          sums[i] = add(sums[i], first[i][sender * 32]);
        }
      }
#pragma unroll
      for (int i = 0; i < Batch; ++i) function(group + i * peers_, sums[i]);
    }
  }

  /// The outputs of two tokens in the top row, and in the bottom row.
  template <class T>
  __device__ void round_blocks(int group, float4 sum, const Column (&pair)[2], const float* token_scales,
                               uint32_t (&blocks)[2]) const {
    if (token_scales != nullptr) {
      const float2 scales =
          reinterpret_cast<const float2*>(token_scales)[4 * min(group, groups_ - 1) + threadIdx.x % 4];
      sum = {sum.x * scales.x, sum.y * scales.y, sum.z * scales.x, sum.w * scales.y};
    }
    blocks[0] = narrow_pair<T>(pair[0].apply(sum.x), pair[0].apply(sum.y));
    blocks[1] = narrow_pair<T>(pair[1].apply(sum.z), pair[1].apply(sum.w));
  }

  /// Transposes what `finish(group, sum, blocks)` makes, so that a lane writes two neighbouring columns of token g.
  template <int Batch, class Finish>
  __device__ void write_plain(const Output& output, Tile tile, int n, int64_t cols, Finish finish) const {
    const Matrix& out = output.out;
    const int g = threadIdx.x % 32 / 4;
    const int first_token = tile.first_token + 8 * first_own_ + g;
    auto* to = reinterpret_cast<uint32_t*>(static_cast<uint16_t*>(out.data) +
                                           out.strides.offset(tile.batch, first_token, 0) + n) +
               threadIdx.x % 4;
    const int64_t step = int64_t{uniform(out.strides.row / 8)} * (32 * peers_);
    const int tokens = min(token_end<Config>(output, tile) - tile.first_token, Config::kTokens) - g;
    const int ends[2] = {pinned(n < cols ? tokens : 0), pinned(n + 8 < cols ? tokens : 0)};
    for_each_sum<Batch>([&](int group, float4 sum) {
      uint32_t blocks[2];
      finish(group, sum, blocks);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        cute::SM75_U32x1_MOVM_T::copy(blocks[half], blocks[half]);
        if (8 * group < ends[half]) to[4 * half] = blocks[half];
      }
      to += step;
    });
  }

  FullBarrier& arrived_;
  int way_bits_;
  int way_;
  int peers_;
  int self_;
  int groups_;
  int first_owner_;
  int first_own_;
  int inbox_quads_;
  float4* inbox_;
  bool is_gated_;
};

}  // namespace blockscale::gpu

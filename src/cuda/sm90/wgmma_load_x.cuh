// The warp of the wgmma kernel that loads x and stores the output.
#pragma once

#include "cuda/sm90/wgmma_load.cuh"

namespace blockscale::gpu {

/// Loads x, and stores the stages that it has lent for the output. The same lane is elected each time, so it can wait
/// for its own stores.
template <class Config>
class ActivationMover {
 public:
  __device__ explicit ActivationMover(WgmmaBlock<Config>& block) : block_(block), params_(block.params), x_(block.x) {}

  __device__ __forceinline__ void run(int lane) {
#pragma unroll
    for (int i = 0; i < (kIsRagged ? Config::kTokens / kWidthStep : 1); ++i) cute::prefetch_tma_descriptor(&x_map(i));
    if (!Config::kIsGrouped && params_.x_edge.rows > 0) cute::prefetch_tma_descriptor(&params_.x_edge.map);
    block_.template for_each_tile<false>([&](Tile tile, bool is_first, bool is_last) {
      if (kIsRagged && !is_first) bring_columns_near(tile, lane);
      if (loads_residual() && params_.launch.stores_boxes) prefetch_residual(tile);
      load_tile(tile, is_first, is_last, lane);
      if (params_.launch.stores_boxes) {
        if (is_first && !Config::kIsFused) prefetch_output_maps(tile);
        lend_stages(tile, is_first);
      } else if (params_.shares_token_scales) {
        load_token_scales(tile, lane);
      }
    });
    for (; lent_ != 0; x_.advance()) claim(false);
    cute::tma_store_wait<0>();
    if (kGathers) asm volatile("cp.async.wait_all;");
  }

 private:
  static constexpr bool kGathers = Config::kGatheredTokens > 0;
  static constexpr int kGathered = kGathers ? Config::kTokens / std::max(Config::kGatheredTokens, 1) : 0;
  static constexpr bool kCopiesRecords = Config::kIsFp8 && !kGathers;
  static constexpr int kStageSlabs = Config::kXStageBytes / Config::kSlabBytes;
  static constexpr bool kIsRagged = Config::kRagged == Ragged::kTokens;
  static constexpr bool kStoresRows = kIsRagged || Config::kRagged == Ragged::kRows;
  static constexpr int kWidthStep = Config::kShape.width_step();

  __device__ const CUtensorMap& x_map(int width_index) const {
    if constexpr (kIsRagged) return params_.x_of_width[width_index];
    return params_.x.map;
  }

  __device__ __forceinline__ void load_tile(Tile tile, bool is_first, bool is_last, int lane) {
    constexpr bool kIsAlongK = Config::kRagged == Ragged::kChunks;
    constexpr int kChunkSlabs = kAtomCols / Config::kSlabCols;
    const int first_chunk = kIsAlongK ? tile.number : uniform(block_.first_chunk);
    const int end = kIsAlongK ? (tile.number + tile.count) * kChunkSlabs
                              : uniform((block_.first_chunk + block_.chunks) * kChunkSlabs);
    const int width = kIsRagged ? round_up(tile.count, kWidthStep) : Config::kTokens;
    const int rank = block_.is_pair() ? cute::block_rank_in_cluster() : 0;
    const int gate_tokens = Config::kEndsSwapped ? params_.gate_tokens : 0;
    const int first_token = gate_tokens != 0 ? tile.first_token / 2 : tile.first_token;
    const int whole_rows = block_.is_pair() ? Config::kTokens / 2 : width;
    const BoxOfTile box = Config::kIsGrouped ? BoxOfTile{x_map(width / kWidthStep - 1), first_token, whole_rows}
                                             : params_.x_edge.box(params_.x.map, first_token, whole_rows);
    const int3 corner = params_.x.at(tile.batch, box.first_row + rank * (gate_tokens != 0 ? gate_tokens : box.rows));
    const uint8_t* record = !kCopiesRecords ? nullptr
                            : kIsRagged     ? params_.x_records.of_tile(tile.number, first_chunk)
                                            : params_.x_records.at(tile.batch, tile.first_token, first_chunk);
    const int last_row = kIsRagged ? tile.first_token + tile.count - 1 : params_.x_scales.last_row;
    ScaleGather<kGathered> scales(params_.x_scales, tile.batch, first_token, last_row,
                                  gate_tokens != 0 ? gate_tokens : Config::kGatheredTokens, first_chunk, lane);
    const int scale_offset =
        Config::kGatheredTokens == 1 ? ScaleRecord::kFirstBlock + ScaleRecord::offset(lane) : 4 * lane;

    block_.begin(is_first);
    if (is_first && !params_.reads_x_early) wait_for_previous_kernel(block_, is_last, lane);

    const auto load_stages = [&](auto is_pair) {
#pragma unroll 1
      for (int slab = first_chunk * kChunkSlabs; slab < end; slab += kStageSlabs, x_.advance()) {
        claim(true);
        uint8_t* own_record = block_.records + x_.position.stage * Config::kRecordBytes;
        if (cute::elect_one_sync()) {
          if (is_pair) block_.header.other_is_ready[meeting_.stage].arrive(rank ^ 1, true);
          x_.full().arrive_and_expect_tx(Config::kXStageBytes / Config::kTokens * (is_pair ? 2 : 1) * box.rows +
                                         (kCopiesRecords ? Config::kRecordBytes : 0));
#pragma unroll
          for (int i = 0; i < kStageSlabs && !is_pair; ++i) {
            copy_box(box.map, params_.x.along(corner, slab + i), x_.stage() + i * Config::kSlabBytes, x_.full(),
                     CacheHint::EVICT_NORMAL);
          }
          if (kCopiesRecords) copy_bytes(record, own_record, Config::kRecordBytes, x_.full(), CacheHint::EVICT_NORMAL);
        }
        record += Config::kRecordBytes;
        scales.fetch(own_record + scale_offset, kIsRagged ? width : kGathered, x_.full());
        if (!is_pair) continue;
        block_.header.other_is_ready[meeting_.stage].wait(meeting_.phase);
        meeting_.advance(2);
        if (cute::elect_one_sync()) {
          copy_box_to_pair(box.map, params_.x.along(corner, slab), x_.stage() + rank * box.rows * Config::kSlabCols,
                           x_.full(), CacheHint::EVICT_NORMAL);
        }
      }
    };
    block_.is_pair() ? load_stages(std::true_type()) : load_stages(std::false_type());
  }

  /// An expert's tile is short, and the multiplying warps begin it by reading these. Each lane takes 8 columns.
  __device__ __forceinline__ void bring_columns_near(Tile tile, int lane) const {
    const int strip = lane / 2;
    if (strip >= params_.groups * 4 || !block_.has_strip(tile, strip)) return;
    if (Config::kReadsStates) prefetch_to_l1(block_.states_of(tile, strip));
    if (!params_.is_bare) Column::bring_near(params_.output, tile.batch, block_.row_of(tile, strip) + lane % 2 * 8);
  }

  __device__ __forceinline__ void load_token_scales(Tile tile, int lane) const {
    const Output& output = params_.output;
#pragma unroll 4
    for (int token = lane; token < Config::kTokens; token += 32) {
      const int row = min(tile.first_token + token, token_end<Config>(output, tile) - 1);
      block_.header.token_scales[token] = output.row_scale.at(tile.batch, row);
    }
    __syncwarp();
    cutlass::arch::NamedBarrier::arrive(block_.math_threads() + 32, kTokenScalesBarrier);
  }

  __device__ __forceinline__ void prefetch_output_maps(Tile tile) const {
    if constexpr (kStoresRows) {
#pragma unroll 1
      for (int height = 0; 1 << height <= rows_to_store(tile, 0); ++height)
        cute::prefetch_tma_descriptor(&params_.out_of_height[height]);
    } else {
      cute::prefetch_tma_descriptor(&params_.out.map);
    }
  }

  /// A gated slab is written by its own warps.
  __device__ int rows_to_store(Tile tile, int skipped_cols) const {
    return block_.gate_rows() != 0 ? 0 : kIsRagged ? tile.count : min(tile.count - skipped_cols, kGroupRows);
  }

  __device__ bool loads_residual() const { return Config::kMayEndDirectly && params_.direct.residual.data != nullptr; }

  /// Calls `function(offset, at)` for the boxes of a group's slab, given the corner of the one box of a plain slab.
  template <class Function>
  __device__ __forceinline__ void for_each_box(int3 at, Function function) const {
    constexpr int kBoxTokens = kIsRagged ? 0 : Config::kShape.column_box_tokens();
    if (kBoxTokens > 0 && params_.stores_columns) {
#pragma unroll 1
      for (int token = 0; token < Config::kTokens; token += kBoxTokens)
        function(token * kGroupRows * 2, int3{at.y + token, at.x, at.z});
    } else {
      function(0, at);
    }
  }

  __device__ int3 residual_corner(Tile tile, int skipped) const {
    return {tile.first_col + skipped, tile.first_token, tile.batch * params_.residual.batch_stride};
  }

  __device__ __forceinline__ void prefetch_residual(Tile tile) const {
    if (!cute::elect_one_sync()) return;
#pragma unroll 1
    for (int skipped = 0; skipped < params_.groups * kGroupRows; skipped += kGroupRows) {
      for_each_box(residual_corner(tile, skipped), [&](int /*offset*/, int3 at) {
        cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&params_.residual.map, at.x, at.y, at.z);
      });
    }
  }

  /// A stage comes with any residual in it.
  __device__ __forceinline__ void lend_stages(Tile tile, bool is_first) {
    if (loads_residual() && is_first) wait_for_previous();
    const int end = params_.groups * Config::kShape.lent_stages() * kGroupRows;
#pragma unroll 1
    for (int skipped = 0; skipped < end; skipped += kGroupRows, x_.advance()) {
      claim(true);
      // A fused tile is written by its own warps.
      if (!Config::kIsFused) lent_ |= 1U << x_.position.stage;
      if (!Config::kIsFused && cute::elect_one_sync()) {
        block_.header.output_boxes[x_.position.stage] = {
            tile.first_col + skipped, tile.first_token,
            kStoresRows ? tile.batch * params_.out.batch_stride : tile.batch};
        if constexpr (kStoresRows) block_.header.output_rows[x_.position.stage] = rows_to_store(tile, skipped);
        if (loads_residual()) {
          x_.full().expect_transaction(Config::kTokens * kGroupRows * 2);
          for_each_box(residual_corner(tile, skipped), [&](int offset, int3 at) {
            copy_box(params_.residual.map, at, x_.stage() + offset, x_.full(), CacheHint::EVICT_FIRST);
          });
        }
      }
      arrive_with_nothing<kGathers>(x_.full());
    }
  }

  /// Waits until the multiplying warps have left the current stage, and stores it if it was lent.
  __device__ __forceinline__ void claim(bool waits_for_store) {
    x_.wait_until_empty();
    if ((lent_ >> x_.position.stage & 1) == 0) [[likely]]
      return;
    lent_ ^= 1U << x_.position.stage;
    if (cute::elect_one_sync()) {
      for_each_box(block_.header.output_boxes[x_.position.stage],
                   [&](int offset, int3 at) { store(x_.stage() + offset, at); });
      cute::tma_store_arrive();
      if (waits_for_store) cute::tma_store_wait<0>();
    }
    __syncwarp();
  }

  __device__ __forceinline__ void store(const uint8_t* box, int3 at) const {
    if constexpr (kStoresRows) {
      const int rows = block_.header.output_rows[x_.position.stage];
#pragma unroll 1
      for (int row = 0; row < rows;) {
        const int height = 31 - __clz(rows - row);
        cute::SM90_TMA_STORE_3D::copy(&params_.out_of_height[height], box + row * 128, at.x, at.y + row, at.z);
        row += 1 << height;
      }
    } else {
      cute::SM90_TMA_STORE_3D::copy(&params_.out.map, box, at.x, at.y, at.z);
    }
  }

  WgmmaBlock<Config>& block_;
  const ParamsOf<Config>& params_;
  Ring& x_;
  uint32_t lent_ = 0;  ///< a bit for each stage
  RingPosition meeting_;
};

}  // namespace blockscale::gpu

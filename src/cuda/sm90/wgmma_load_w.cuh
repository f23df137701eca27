// The warp of the wgmma kernel that loads w.
#pragma once

#include "cuda/codec_fp8.cuh"
#include "cuda/sm90/wgmma_load.cuh"

namespace blockscale::gpu {

/// It also brings to L2 what the multiplying warps read of each tile's columns.
template <class Config>
__device__ __forceinline__ void load_weights(WgmmaBlock<Config>& block, int lane) {
  constexpr bool kCopiesRecords = std::is_same_v<typename Config::E, Folded>;
  constexpr int kMostRows = Config::kShape.max_groups() * kGroupRows;
  // Wide FP8 tiles use a stage sooner than it arrives.
  constexpr bool kIsPaced = !Config::kHasOneRing;
  constexpr bool kIsAlongK = Config::kRagged == Ragged::kChunks;
  constexpr bool kHasRaggedRows = Config::kRagged == Ragged::kRows;
  const WgmmaParams& params = block.params;
  Ring& w = block.w;
  // Only codes that need no decoding can be in rows.
  constexpr bool kHasEdge = Config::kIsFp8 && Config::E::kIsBlockwise && !Config::kIsGrouped;
  cute::prefetch_tma_descriptor(&params.w.map);
  if (kHasEdge && params.w_edge.rows > 0) cute::prefetch_tma_descriptor(&params.w_edge.map);

  const int rows = params.groups * kGroupRows;
  const int box_bytes = params.groups * 4 * params.launch.atom_bytes;
  const int record_bytes = kCopiesRecords ? ScaleRecord::bytes(rows) : 0;
  const int block_chunks = uniform(block.chunks);
  const int block_first_chunk =
      uniform(block.first_chunk < params.layout.chunks ? block.first_chunk : block.first_chunk % params.layout.chunks);

  Pacer pacer(params.launch.in_flight);

  block.template for_each_tile<false>([&](Tile tile, bool is_first, bool is_last) {
    const bool is_read_once = Config::kRagged == Ragged::kTokens ? tile.is_only : params.launch.token_tiles == 1;
    const CacheHint hint = is_read_once ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    const int chunks = kIsAlongK ? tile.count : block_chunks;
    const int first_chunk = kIsAlongK ? tile.number : block_first_chunk;
    const int lead = is_last ? params.launch.lead : 0;
    const uint8_t* record = kCopiesRecords ? params.w_records.at(tile.batch, tile.first_col, first_chunk) : nullptr;
    const bool is_gated = block.gate_rows() != 0;
    const int first_row = is_gated ? tile.first_col / 2 : tile.first_col;
    const bool is_standard = Config::kGathersW && params.w.step.y == 0;
    const BoxOfTile box =
        kHasEdge ? params.w_edge.box(params.w.map, first_row, rows) : BoxOfTile{params.w.map, first_row, rows};
    const int bytes = (kHasEdge ? box.rows * kAtomCols : box_bytes) + record_bytes;
    int3 corner = params.w.at(tile.batch, box.first_row);
    if (is_gated) (is_standard ? corner.y >>= 5 : corner.z >>= 1);
    const int last_row = kHasRaggedRows ? tile.first_col + tile.count - 1 : params.w_scales.last_row;
    ScaleGather<Config::kGathersW ? kMostRows : 0> scales(params.w_scales, tile.batch, first_row, last_row, 1,
                                                          first_chunk, lane, block.gate_rows());
    int chunk = first_chunk;
    const auto request = [&](int left) {
      // Until the previous kernel has ended, the next one would find room only on the idle SMs, and crowd onto them.
      if (left <= lead && lane == 0 && atomicMax(&block.header.previous_has_ended, 0) != 0) let_next_start();
      kIsPaced ? pacer.wait_for_turn(w) : w.wait_until_empty();
      if (cute::elect_one_sync()) {
        w.full().arrive_and_expect_tx(bytes);
        if (kCopiesRecords) copy_bytes(record, w.stage() + box_bytes, record_bytes, w.full(), hint);
        const int3 at = params.w.along(corner, chunk);
        const int4 deep{at.x, is_standard ? 0 : at.y, is_standard ? at.y : 0, at.z};
        is_gated ? copy_deep_box(box.map, deep, w.stage(), w.full(), hint)
                 : copy_box(box.map, at, w.stage(), w.full(), hint);
      }
      record += record_bytes;
      scales.fetch(w.stage() + box_bytes + 4 * lane, rows, w.full());
      w.advance();
      if (++chunk == params.layout.chunks && !Config::kIsFp8) chunk = 0;
    };
    block.begin(is_first);
    if (is_first && !params.reads_w_early) wait_for_previous_kernel(block, is_last, lane);
    if (!kIsAlongK || chunks > 0) request(chunks);
#pragma unroll 1
    for (int up = 0; up < (is_gated ? 2 : 1) && !params.is_bare; ++up)
      Column::prefetch(params.output, tile.batch, block.row_of(tile, 2 * up), is_gated ? rows / 2 : rows, lane);
    if (Config::kReadsStates && lane < params.groups * 4 && block.has_strip(tile, lane))
      prefetch_to_l2(block.states_of(tile, lane));
#pragma unroll 1
    for (int left = chunks - 1; left > 0; --left) request(left);
#pragma unroll 1
    for (int lent = 0; Config::kHasOneRing && params.launch.stores_boxes && lent < params.groups; ++lent, w.advance()) {
      w.wait_until_empty();
      arrive_with_nothing<Config::kGathersW>(w.full());
    }
  });
  wait_for_previous();
  let_next_start();
  if (Config::kGathersW) asm volatile("cp.async.wait_all;");
}

}  // namespace blockscale::gpu

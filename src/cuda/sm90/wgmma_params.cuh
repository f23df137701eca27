// The parameters of the wgmma kernel, and how the host works them out.
#pragma once

#include <bit>

#include "cuda/scheduler.cuh"
#include "cuda/sm90/wgmma_operands.cuh"
#include "cuda/staging.cuh"

namespace blockscale::gpu {

/// In a swapped tile, "x" is the caller's w and "w" the caller's x, and the output is transposed.
struct WgmmaParams {
  Boxes x;
  Boxes w;
  Boxes out;
  Output output;
  Scheduler scheduler;
  WgmmaLaunch launch;
  PreparedLayout layout;
  const uint8_t* row_states;
  int groups;
  int ways;
  int split;
  cutlass::FastDivmod by_split;
  int x_chunks;  ///< those of w, times the terms of x
  bool is_pair;
  bool reads_w_early;  ///< before the previous kernel has ended
  bool reads_x_early;
  bool is_exact;
  bool has_plain_output;  ///< 16-bit with aligned rows
  bool stores_columns;
  bool applies_tokens;
  bool shares_token_scales;  ///< through the header, for an exchange
  bool is_bare;              ///< the output is the sums as they are
  UsualEpilogue direct;

  // For FP8. The scales are those of blockwise operands, and the records those of folded ones.
  StridedScales x_scales;
  StridedScales w_scales;
  Records x_records;
  Records w_records;

  int gate_rows;    ///< of a matrix of w, if the output is gated
  int gate_tokens;  ///< the same in a swapped tile
  Boxes residual;   ///< of `direct`; they match those of `out`
  Edge x_edge;
  Edge w_edge;
};

struct GroupedWgmmaParams : WgmmaParams {
  /// TMA cannot stop a box at the end of a group. So x is loaded up to the next `width_step`, which only adds tokens
  /// whose sums are dropped, and the output is stored in boxes of 1, 2, 4 and so on rows.
  CUtensorMap x_of_width[kGroupedTokens.back() / 32];
  CUtensorMap out_of_height[std::bit_width(static_cast<unsigned>(kGroupedTokens.back()))];
  GroupScheduler group_scheduler;
  bool reads_bounds_early;
  Gating gating;
};

template <class Params>
struct Fused : Params {
  DeviceEnding ending;
};

template <class... Functions>
struct Overloaded : Functions... {
  using Functions::operator()...;
};

/// A band of this many makes a wave of tiles about square in bytes.
inline int band_tokens(const Algorithm& algorithm) { return algorithm.is_fp8() ? 2048 : 1280; }

inline WgmmaParams wgmma_params(const Multiplication& job) {
  const Algorithm& algorithm = job.algorithm;
  const Workload work = job.work.seen_by(algorithm);
  const WgmmaLaunch launch = wgmma_launch(job.work, algorithm, *job.gpu);
  const int rows = algorithm.groups * kGroupRows;
  const int band = ceil_div(launch.token_tiles, ceil_div(work.m, band_tokens(algorithm)));
  WgmmaParams params{
      .output = algorithm.is_swapped ? job.output.transposed() : job.output,
      .scheduler = Scheduler::of(work.batch, launch.token_tiles, launch.col_tiles, band, algorithm.tokens,
                                 algorithm.is_pair ? 2 * rows : rows),
      .launch = launch,
      .layout = work.layout(algorithm),
      .groups = algorithm.groups,
      .ways = algorithm.ways,
      .split = algorithm.split,
      .by_split = cutlass::FastDivmod(algorithm.split),
      .x_chunks = work.x_chunks(algorithm),
      .is_pair = algorithm.is_pair,
      .reads_w_early = work.reads_prepared(algorithm),
      .reads_x_early = algorithm.is_swapped && job.work.reads_prepared(algorithm),
      .is_exact = algorithm.is_exact,
      .has_plain_output = work.out_order == OutputOrder::kRows,
      .stores_columns = work.out_order == OutputOrder::kColumns,
  };
  const bool is_fused = algorithm.ends == Ends::kFused;
  if (job.gating || (is_fused && work.ending.is_gated))
    (algorithm.is_swapped ? params.gate_tokens : params.gate_rows) = static_cast<int>(job.work.n / 2);
  const bool is_gated = params.gate_rows != 0;
  if (algorithm.ends == Ends::kDirectly) params.direct = job.output.own_ending().usual();
  params.is_bare = job.output.is_bare();
  params.applies_tokens = params.output.varies_by_row();
  params.shares_token_scales = params.applies_tokens && params.has_plain_output && !launch.stores_boxes &&
                               (algorithm.ends == Ends::kPlainly || algorithm.ends == Ends::kInPass);
  if (launch.stores_boxes && !work.has_row_groups() && !is_fused) {
    const auto boxes_of = [&](const Matrix& out) {
      return params.stores_columns
                 ? Boxes::of(out.transposed(), kGroupRows, 2 * WgmmaShape::of(algorithm).column_box_tokens())
                 : Boxes::of(out, algorithm.tokens);
    };
    params.out = boxes_of(params.output.out);
    if (Matrix residual = params.direct.residual; residual.data != nullptr) {
      if (residual.strides.batch == 0) residual.shape.batch = 1;
      params.residual = boxes_of(algorithm.is_swapped ? residual.transposed() : residual);
    }
  }

  const int x_blocks = algorithm.is_pair ? 2 : 1;
  const int tokens = algorithm.tokens / x_blocks;
  const Overloaded as_tokens{[&](const Matrix& x) { params.x = Boxes::of(x, tokens); },
                             [&](const QuantizedMatrix& x) {
                               params.x = Boxes::of(x, tokens);
                               params.x_scales = StridedScales::of(x);
                             },
                             [&](const PreparedMatrix& x) {
                               params.x = Boxes::of(x, tokens, kStripRows * kAtomCols);
                               params.x_scales = StridedScales::of(x);
                             },
                             [&](const FoldedMatrix& x) {
                               params.x = Boxes::of(x, tokens);
                               params.x_records = Records::of(x);
                             }};
  const Overloaded as_rows{[&](const QuantizedMatrix& w) {
                             params.w = is_gated ? Boxes::of_halves(w, rows) : Boxes::of(w, rows);
                             params.w_scales = StridedScales::of(w);
                           },
                           [&](const PreparedMatrix& w) {
                             params.w = is_gated ? Boxes::of_halves(w, rows, launch.atom_bytes)
                                                 : Boxes::of(w, rows, launch.atom_bytes);
                             params.w_scales = StridedScales::of(w);
                             params.row_states = w.row_states;
                           },
                           [&](const FoldedMatrix& w) {
                             params.w = Boxes::of(w, rows);
                             params.w_records = Records::of(w);
                           },
                           [](const Matrix& /*never*/) {}};
  const Operand& x = algorithm.is_swapped ? job.w : job.x;
  const Operand& w = algorithm.is_swapped ? job.x : job.w;
  std::visit(as_tokens, x);
  std::visit(as_rows, w);
  const auto edge_of = [&](const Operand& operand, int tile_rows, int blocks) {
    return std::visit(
        [&](const auto& own) { return Edge::of(own, tile_rows, blocks, algorithm.is_pair && blocks == 1); }, operand);
  };
  if (!work.is_grouped() && params.gate_tokens == 0) params.x_edge = edge_of(x, algorithm.tokens, x_blocks);
  if (!work.is_grouped() && !is_gated) params.w_edge = edge_of(w, rows, 1);
  return params;
}

inline GroupedWgmmaParams grouped_wgmma_params(const Multiplication& job) {
  const Algorithm& algorithm = job.algorithm;
  const auto shape = WgmmaShape::of(algorithm, job.work.arrangement);
  GroupedWgmmaParams params{wgmma_params(job)};
  const int rows = algorithm.groups * kGroupRows;
  const bool is_swapped = algorithm.is_swapped;
  const int size = shape.ragged == Ragged::kChunks ? kAtomCols : algorithm.group_tile_rows();
  params.group_scheduler = {GroupTiling::of(job.groups, size),
                            cutlass::FastDivmod(is_swapped ? params.launch.token_tiles : params.launch.col_tiles),
                            is_swapped ? algorithm.tokens : rows,
                            band_tokens(algorithm) / size,
                            is_swapped ? size : shape.width_step(),
                            is_swapped,
                            algorithm.folds_w};
  params.reads_bounds_early = job.has_settled_bounds;
  params.gating = job.gating.value_or(Gating{});
  for (int i = 0; shape.ragged == Ragged::kTokens && i < shape.tokens / shape.width_step(); ++i) {
    const int width = (i + 1) * shape.width_step();
    std::visit(Overloaded{[&](const auto& x) { params.x_of_width[i] = Boxes::of(x, width).map; },
                          [](const PreparedMatrix& /*never*/) {}},
               job.x);
  }
  if (params.launch.stores_boxes && job.work.has_row_groups() && !job.gating && !shape.is_fused) {
    Matrix out = job.output.out;
    if (job.work.arrangement == Arrangement::kOffsets) out.shape.batch = 1;
    for (int i = 0; 1 << i <= (is_swapped ? kGroupRows : algorithm.tokens); ++i) {
      params.out = Boxes::of(out, 1 << i);
      params.out_of_height[i] = params.out.map;
    }
  }
  return params;
}

}  // namespace blockscale::gpu

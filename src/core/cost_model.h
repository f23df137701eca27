// Estimates how long an algorithm takes, so that the planner needs no tuning step.
#pragma once

#include "core/algorithm.h"

namespace blockscale {

/// How many experts a token goes to.
constexpr int kUsualTopK = 8;

/// What the 16-bit and the FP8 main loops each have their own of.
struct WgmmaCosts {
  double mma_per_token;  ///< an atom's time on the tensor cores
  double issue_fp4;      ///< an atom's time in the other pipes
  double issue_fp8;
  double latency_fp4;  ///< an atom's time in a warp that runs alone
  double latency_fp8;
  double rescale_per_token;
  double rescale_latency_per_token;
  double l2_per_mb;
  double start_in_half_sm;
  double start_in_whole_sm;
  double start_of_second_block;
  double idle_memory_in_half_sm;
  double idle_memory_in_whole_sm;
  double memory_latency;
  double l2_latency;
  double crowding_per_group;
  double tile;
  double tile_per_token_and_group;
  double store_per_token_and_group;
  double exchange_per_token_and_group;
};

/// What a kernel with groups of rows adds to those.
struct GroupedCosts {
  double loop_share;     ///< of the time of the dense main loop
  double half_sm_share;  ///< of the time of a kernel that takes whole SMs
  double l2_per_mb;
  double tile;
  double store_per_token_and_group;
  double last_turn;  ///< how many more tiles the busiest SM has than the mean
  double start_in_half_sm;
  double start_in_whole_sm;
};

/// Microseconds, as benchmarks/fit_planner.cpp fitted them to an H100 SXM. An "atom" is one warp's work on one.
struct CostModel {
  double memory_per_mb = 0.311;

  WgmmaCosts bits16{.mma_per_token = 0.00225,
                    .issue_fp4 = 0.157,
                    .issue_fp8 = 0.189,
                    .latency_fp4 = 0.278,
                    .latency_fp8 = 0.247,
                    .rescale_per_token = 0.000507,
                    .rescale_latency_per_token = 0.0012,
                    .l2_per_mb = 0.106,
                    .start_in_half_sm = 0.684,
                    .start_in_whole_sm = 1.13,
                    .start_of_second_block = 0.599,
                    .idle_memory_in_half_sm = 1.62,
                    .idle_memory_in_whole_sm = 2.05,
                    .memory_latency = 1.47,
                    .l2_latency = 0.602,
                    .crowding_per_group = 0.0376,
                    .tile = 0.749,
                    .tile_per_token_and_group = 0.0014,
                    .store_per_token_and_group = 0.00604,
                    .exchange_per_token_and_group = 0.0111};
  double rescale_per_token_in_turns = 0.000313;

  double stream_atom_fp4 = 0.286;  ///< two warps' worth, as two share a scheduler
  double stream_atom_fp8 = 0.394;
  double stream_atom_second_tile = 0.109;
  double stream_round_per_token = 0.0275;
  double stream_start_in_whole_sm = 0.219;
  double stream_start_unprepared = 0.554;
  double stream_atom_unprepared = 0.102;
  double stream_latency = 1.15;
  double stream_exchange = 0.609;
  double stream_crowding = 0.249;

  double stream_idle_memory = 1.67;
  double stream_pass = 0.865;
  double stream_idle_memory_per_token = 0.021;

  // From here on they come from the sweep of the FP8 kernels.
  double pass = 1.43;            ///< a conversion, apart from its bytes
  double pass_crowding = 0.999;  ///< added where the kernel's first loads delay the pass before it
  double fp8_pass_share = 1.09;  ///< of the time that a fold's bytes take from memory
  WgmmaCosts bits8{.mma_per_token = 0.00124,
                   .issue_fp4 = 0.147,
                   .issue_fp8 = 0.143,
                   .latency_fp4 = 0.26,
                   .latency_fp8 = 0.156,
                   .rescale_per_token = 0.000465,
                   .rescale_latency_per_token = 0.000504,
                   .l2_per_mb = 0.112,
                   .start_in_half_sm = 0.561,
                   .start_in_whole_sm = 0.73,
                   .start_of_second_block = 0.878,
                   .idle_memory_in_half_sm = 1.55,
                   .idle_memory_in_whole_sm = 2.51,
                   .memory_latency = 1.63,
                   .l2_latency = 0.599,
                   .crowding_per_group = 0.0356,
                   .tile = 0.442,
                   .tile_per_token_and_group = 0.00275,
                   .store_per_token_and_group = 0.00636,
                   .exchange_per_token_and_group = 0.0147};
  double fp8_latency_per_token = 0.000688;
  double fp8_folding_weights = 0.06;     ///< added to an atom's issue and latency, for MXFP8; an estimate, not fitted
  double fp8_rounding_weights = 0.0932;  ///< the same for NVFP4
  double fp8_pair_share = 0.503;         ///< of the time to load x
  double fp8_row_pair_share = 0.5;       ///< the same for the row side
  double fp8_skipped_share = 0.3;        ///< of a tile's time
  double fp8_pair_latency = 0.335;
  double fp8_decoding_share = 0.244;  ///< of the issue time, which the MMAs do not hide
  double fp8_pair_start = 0.61;
  double fp8_second_part = 0.117;  ///< added to an atom's latency
  double fp8_least_chunk = 0.116;  ///< how soon the loaders can request the next

  // From here on they come from the sweep with groups.
  GroupedCosts grouped16{.loop_share = 0.959,
                         .half_sm_share = 0.951,
                         .l2_per_mb = 0.126,
                         .tile = 0.504,
                         .store_per_token_and_group = 0.00622,
                         .last_turn = 0.569,
                         .start_in_half_sm = 4.83,
                         .start_in_whole_sm = 3.64};
  GroupedCosts grouped8{.loop_share = 0.925,
                        .half_sm_share = 1.06,
                        .l2_per_mb = 0.13,
                        .tile = 0.541,
                        .store_per_token_and_group = 0.00425,
                        .last_turn = 0.663,
                        .start_in_half_sm = 4.88,
                        .start_in_whole_sm = 4.21};
  double grouped_swapped_share = 1;  ///< of the time of the dense main loop

  // From here on they come from a few shapes with NVFP4 weights, and fit_planner leaves them alone.
  double fused_ending = 1.2;
  double ending_pass = 4.5;
  double ending_per_token_and_group = 0.006;
  double mma_turn = 0.231;  ///< a scheduler's time for one warp's share of a chunk
  double mma_turn_per_token = 0.00607;
  double mma_stall = 0.172;  ///< added to a turn, and hidden by a second block
  double mma_stall_per_token = 0.00975;
  double mma_start = 2.52;
  double mma_latency = 1.12;

  double estimate(const Workload& work, const Algorithm& algorithm, const Gpu& gpu) const;
};

}  // namespace blockscale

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
  double l2_share_of_x;  ///< which many blocks read at once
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
  double memory_per_mb = 0.296;

  WgmmaCosts bits16{.mma_per_token = 0.00218,
                    .issue_fp4 = 0.163,
                    .issue_fp8 = 0.184,
                    .latency_fp4 = 0.293,
                    .latency_fp8 = 0.27,
                    .rescale_per_token = 0.000431,
                    .rescale_latency_per_token = 0.000526,
                    .l2_per_mb = 0.17,
                    .l2_share_of_x = 0.5,
                    .start_in_half_sm = 0.4,
                    .start_in_whole_sm = 0.983,
                    .start_of_second_block = 0.827,
                    .idle_memory_in_half_sm = 1.44,
                    .idle_memory_in_whole_sm = 1.58,
                    .memory_latency = 1.39,
                    .l2_latency = 0.589,
                    .crowding_per_group = 0.0388,
                    .tile = 0.891,
                    .tile_per_token_and_group = 0.00192,
                    .store_per_token_and_group = 0.00433,
                    .exchange_per_token_and_group = 0.00993};
  double rescale_per_token_in_turns = 0.000353;

  double stream_atom_fp4 = 0.34;  ///< two warps' worth, as two share a scheduler
  double stream_atom_fp8 = 0.423;
  double stream_atom_second_tile = 0.083;
  double stream_round_per_token = 0.0284;
  double stream_start_in_whole_sm = 0.399;
  double stream_start_unprepared = 0.758;
  double stream_atom_unprepared = 0.0832;
  double stream_latency = 0.882;
  double stream_exchange = 0.189;
  double stream_exchange_per_strip = 0.0697;
  double stream_crowding = 0.431;

  double stream_idle_memory = 1.46;
  double stream_pass = 0.765;
  double stream_idle_memory_per_token = 0.0239;

  // From here on they come from the sweep of the FP8 kernels.
  double pass = 1.41;            ///< a conversion, apart from its bytes
  double pass_crowding = 0.824;  ///< added where the kernel's first loads delay the pass before it
  double fp8_pass_share = 1.28;  ///< of the time that a fold's bytes take from memory
  WgmmaCosts bits8{.mma_per_token = 0.00124,
                   .issue_fp4 = 0.159,
                   .issue_fp8 = 0.148,
                   .latency_fp4 = 0.252,
                   .latency_fp8 = 0.16,
                   .rescale_per_token = 0.000458,
                   .rescale_latency_per_token = 0.000193,
                   .l2_per_mb = 0.122,
                   .l2_share_of_x = 0.847,
                   .start_in_half_sm = 0.781,
                   .start_in_whole_sm = 0.757,
                   .start_of_second_block = 0.609,
                   .idle_memory_in_half_sm = 1.06,
                   .idle_memory_in_whole_sm = 2.04,
                   .memory_latency = 1.43,
                   .l2_latency = 0.42,
                   .crowding_per_group = 0.0482,
                   .tile = 0.438,
                   .tile_per_token_and_group = 0.00295,
                   .store_per_token_and_group = 0.00473,
                   .exchange_per_token_and_group = 0.0126};
  double fp8_latency_per_token = 0.000795;
  double fp8_folding_weights = 0.0275;  ///< added to an atom's issue and latency, for MXFP8
  double fp8_rounding_weights = 0.101;  ///< the same for NVFP4
  double fp8_pair_share = 0.453;        ///< of the time to load x
  double fp8_square_share = 1.48;       ///< of the time to rescale, where 128 rows of w share a scale
  double fp8_pair_latency = 0.393;
  double fp8_decoding_share = 0.298;  ///< of the issue time, which the MMAs do not hide
  double fp8_pair_start = 0.555;
  double fp8_second_part = 0.126;   ///< added to an atom's latency
  double fp8_least_chunk = 0.0521;  ///< how soon the loaders can request the next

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
  double ending_pass = 4;
  double ending_per_token_and_group = 0.006;
  double mma_turn = 0.204;  ///< a scheduler's time for one warp's share of a chunk
  double mma_turn_per_token = 0.00404;
  double mma_stall = 0.226;  ///< added to a turn, and hidden by a second block
  double mma_stall_per_token = 0.00935;
  double mma_start = 3.09;
  double mma_latency = 1.19;

  double estimate(const Workload& work, const Algorithm& algorithm, const Gpu& gpu) const;
};

}  // namespace blockscale

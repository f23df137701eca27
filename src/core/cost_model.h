// Estimates how long an algorithm takes, so that the planner needs no tuning step.
#pragma once

#include "core/algorithm.h"

namespace blockscale {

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

/// Microseconds, as benchmarks/fit_planner.cpp fitted them to an H100 SXM. An "atom" is one warp's work on one.
struct CostModel {
  double memory_per_mb = 0.311;
  double pass = 1.13;  ///< a conversion, apart from its bytes

  WgmmaCosts bits16{0.00225, 0.157, 0.189, 0.278, 0.247, 0.000507, 0.0012, 0.106,  0.684,   1.13,
                    0.599,   1.62,  2.05,  1.47,  0.602, 0.0376,   0.749,  0.0014, 0.00604, 0.0111};
  double rescale_per_token_in_turns = 0.000313;

  WgmmaCosts bits8{0.00125, 0.12, 0.06, 0.22, 0.15,  0.0003, 0.0006, 0.106,  0.684,   1.13,
                   0.599,   1.62, 2.05, 1.47, 0.602, 0.0376, 0.749,  0.0014, 0.00604, 0.0111};
  double fp8_latency_per_token = 0.0015;
  double fp8_folding_weights = 0.07;  ///< added to an atom's issue and latency, for MXFP8
  double fp8_rounding_weights = 0.1;  ///< the same for NVFP4
  double fp8_pair_share = 0.5;        ///< of the time to load x
  double fp8_pair_latency = 0.2;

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

  double estimate(const Workload& work, const Algorithm& algorithm, const Gpu& gpu) const;
};

}  // namespace blockscale

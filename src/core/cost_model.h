// Estimates how long an algorithm takes, so that the planner needs no tuning step.
#pragma once

#include "core/algorithm.h"

namespace blockscale {

/// Microseconds, as benchmarks/fit_planner.cpp fitted them to an H100 SXM. An "atom" is one warp's work on one.
struct CostModel {
  double memory_per_mb = 0.338;

  double mma_per_token = 0.00229;  ///< an atom's time on the tensor cores
  double issue_fp4 = 0.175;        ///< an atom's time in the other pipes
  double issue_fp8 = 0.226;
  double latency_fp4 = 0.245;  ///< an atom's time in a warp that runs alone
  double latency_fp8 = 0.238;
  double latency_per_token = 0.000214;
  double rescale_per_token = 0.000437;
  double rescale_per_token_in_turns = 0.00038;
  double rescale_latency_per_token = 0.00124;
  double sm_input_per_mb = 8.52;
  double l2_per_mb = 0.0909;
  double start_in_half_sm = 1.09;
  double start_in_whole_sm = 1.34;
  double start_of_second_block = 0.304;
  double idle_memory_in_half_sm = 1.76;
  double idle_memory_in_whole_sm = 1.64;
  double tile = 0.715;
  double tile_per_token_and_group = 0.00202;
  double store_per_token_and_group = 0.00375;
  double exchange_per_token_and_group = 0.0092;

  double stream_start = 0.841;
  double stream_atom_fp4 = 0.283;  ///< two warps' worth, as two share a scheduler
  double stream_atom_fp8 = 0.449;
  double stream_atom_second_tile = 0.139;
  double stream_round_per_token = 0.0323;
  double stream_start_in_whole_sm = 1;
  double stream_start_unprepared = 1;
  double stream_atom_unprepared = 0.08;
  double stream_short_rings = 1.05;  ///< a factor, for 16 tokens in half an SM
  double stream_exchange = 0.3;
  double stream_exchange_per_token = 0.003;

  double stream_idle_memory = 0.3;
  double stream_pass = 0.751;
  double stream_idle_memory_per_token = 0.121;

  double estimate(const Workload& work, const Algorithm& algorithm, const Gpu& gpu) const;
};

}  // namespace blockscale

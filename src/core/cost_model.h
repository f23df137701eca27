// Estimates how long an algorithm takes, so that the planner needs no tuning step.
#pragma once

#include "core/algorithm.h"

namespace blockscale {

/// Microseconds, as benchmarks/fit_planner.cpp fitted them to an H100 SXM. An "atom" is one warp's work on one.
struct CostModel {
  double memory_per_mb = 0.311;

  double mma_per_token = 0.00225;  ///< an atom's time on the tensor cores
  double issue_fp4 = 0.157;        ///< an atom's time in the other pipes
  double issue_fp8 = 0.189;
  double latency_fp4 = 0.278;  ///< an atom's time in a warp that runs alone
  double latency_fp8 = 0.247;
  double rescale_per_token = 0.000507;
  double rescale_per_token_in_turns = 0.000313;
  double rescale_latency_per_token = 0.0012;
  double l2_per_mb = 0.106;
  double start_in_half_sm = 0.684;
  double start_in_whole_sm = 1.13;
  double start_of_second_block = 0.599;
  double idle_memory_in_half_sm = 1.62;
  double idle_memory_in_whole_sm = 2.05;
  double memory_latency = 1.47;
  double l2_latency = 0.602;
  double crowding_per_group = 0.0376;
  double tile = 0.749;
  double tile_per_token_and_group = 0.0014;
  double store_per_token_and_group = 0.00604;
  double exchange_per_token_and_group = 0.0111;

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

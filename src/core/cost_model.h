// Estimates how long an algorithm takes, so that the planner needs no tuning step.
#pragma once

#include "core/algorithm.h"

namespace blockscale {

/// Microseconds, as benchmarks/fit_planner.cpp fitted them to an H100 SXM. An "atom" is one warp's work on one.
struct CostModel {
  double memory_per_mb = 0.301;

  double mma_per_token = 0.00224;  ///< an atom's time on the tensor cores
  double issue_fp4 = 0.161;        ///< an atom's time in the other pipes
  double issue_fp8 = 0.206;
  double latency_fp4 = 0.289;  ///< an atom's time in a warp that runs alone
  double latency_fp8 = 0.26;
  double rescale_per_token = 0.000498;
  double rescale_per_token_in_turns = 0.000249;
  double rescale_latency_per_token = 0.00138;
  double l2_per_mb = 0.105;
  double start_in_half_sm = 0.596;
  double start_in_whole_sm = 1.05;
  double start_of_second_block = 0.596;
  double idle_memory_in_half_sm = 1.42;
  double idle_memory_in_whole_sm = 2.08;
  double memory_latency = 1.43;
  double l2_latency = 0.636;
  double crowding_per_group = 0.0383;
  double tile = 0.807;
  double tile_per_token_and_group = 0.00112;
  double store_per_token_and_group = 0.00647;
  double exchange_per_token_and_group = 0.0102;

  double stream_start = 0.21;
  double stream_atom_fp4 = 0.287;  ///< two warps' worth, as two share a scheduler
  double stream_atom_fp8 = 0.383;
  double stream_atom_second_tile = 0.115;
  double stream_round_per_token = 0.027;
  double stream_start_in_whole_sm = 0.202;
  double stream_start_unprepared = 0.533;
  double stream_atom_unprepared = 0.0997;
  double stream_short_rings = 1.02;  ///< a factor, for 16 tokens in half an SM
  double stream_exchange = 0.648;
  double stream_crowding = 0.198;

  double stream_idle_memory = 1.45;
  double stream_pass = 0.875;
  double stream_idle_memory_per_token = 0.0238;

  double estimate(const Workload& work, const Algorithm& algorithm, const Gpu& gpu) const;
};

}  // namespace blockscale

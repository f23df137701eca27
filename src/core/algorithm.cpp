#include "core/algorithm.h"

namespace blockscale {
namespace {

/// The system keeps 1 KB of shared memory for each block.
int shared_budget(const Algorithm& algorithm, const Gpu& gpu) {
  return gpu.shared_bytes_per_sm / (algorithm.half_sm ? 2 : 1) - 1024;
}

}  // namespace

std::string Algorithm::name() const {
  if (kernel == Kernel::kStream) return "stream_" + std::to_string(tokens) + "_w" + std::to_string(groups * 4);
  return "wgmma_" + std::to_string(tokens) + "x" + std::to_string(groups * kGroupRows) +
         (split > 1 ? "_split" + std::to_string(split) : "") + (half_sm ? "_half" : "");
}

WgmmaLaunch wgmma_launch(const Workload& work, const Algorithm& algorithm, const Gpu& gpu) {
  const WgmmaShape shape{algorithm.tokens};
  WgmmaLaunch launch{};
  launch.col_tiles = static_cast<int>(ceil_div(work.n, algorithm.groups * kGroupRows));
  launch.token_tiles = static_cast<int>(ceil_div(work.m, algorithm.tokens));
  launch.tiles = work.batch * launch.col_tiles * launch.token_tiles;
  launch.is_persistent = algorithm.split == 1 && !algorithm.half_sm && launch.tiles > gpu.sms;
  launch.blocks = launch.is_persistent ? gpu.sms : launch.tiles * algorithm.split;
  launch.w_stage_bytes = algorithm.groups * kGroupRows / kStripRows * work.layout().atom_bytes;

  // A block with one tile stages all of it at the end, over the rings. A persistent one must keep them running.
  const int staging_bytes =
      (launch.is_persistent ? shape.piece_tokens() : algorithm.tokens) * algorithm.groups * kStagingPitch * 4;
  const int ring_budget =
      shared_budget(algorithm, gpu) - kWgmmaHeaderBytes - (launch.is_persistent ? staging_bytes : 0);
  const auto ring_bytes = [&] {
    return launch.x_stages * shape.x_stage_bytes() + launch.w_stages * launch.w_stage_bytes;
  };

  // Deepen whichever ring runs less far ahead. Weights that are read once come from memory and not from L2, so they
  // need twice the lead.
  const int w_lead = launch.token_tiles == 1 ? 2 : 1;
  launch.x_stages = launch.w_stages = 2;
  for (bool grown = true; grown;) {
    const bool x_first = (launch.x_stages - 1) * shape.x_stage_cols() * w_lead <= (launch.w_stages - 1) * kAtomCols;
    grown = false;
    for (const bool x : {x_first, !x_first}) {
      int& stages = x ? launch.x_stages : launch.w_stages;
      if (!grown && stages < kMaxStages &&
          ring_bytes() + (x ? shape.x_stage_bytes() : launch.w_stage_bytes) <= ring_budget) {
        ++stages;
        grown = true;
      }
    }
  }
  launch.shared_bytes =
      kWgmmaHeaderBytes + (launch.is_persistent ? ring_bytes() + staging_bytes : std::max(ring_bytes(), staging_bytes));
  return launch;
}

StreamLaunch stream_launch(const Workload& work, const Algorithm& algorithm, const Gpu& gpu) {
  const PreparedLayout layout = work.layout();
  const int warps = algorithm.groups * 4;
  StreamLaunch launch{};
  const int64_t blocks = std::max<int64_t>(gpu.sms * (algorithm.knob[1] ? 2 : 1) / work.batch, 1);
  launch.blocks_per_matrix = static_cast<int>(std::min<int64_t>(blocks, layout.strips));

  // Each warp keeps 16 sums a token for each strip of the pass, in pairs of tokens. A thread finishes each column.
  constexpr int kSumsBudget = 32 * 1024;
  const int sum_bytes = warps * kStripRows * static_cast<int>(round_up(work.m, 2)) * 4;
  const int strips = ceil_div(layout.strips, launch.blocks_per_matrix);
  const int passes = ceil_div(strips, std::min(kSumsBudget / sum_bytes, warps * 32 / kStripRows));
  launch.strips_per_pass = ceil_div(strips, passes);

  launch.slot_bytes = layout.atom_bytes - layout.scale_bytes + 128;
  const int fixed_bytes = kStreamHeaderBytes + launch.strips_per_pass * sum_bytes;
  launch.slots = std::min((shared_budget(algorithm, gpu) - fixed_bytes) / launch.slot_bytes, kStreamMaxSlots) / warps;
  if (algorithm.knob[2]) launch.slots = std::min(launch.slots, algorithm.knob[2]);
  launch.shared_bytes = shared_budget(algorithm, gpu);
  return launch;
}

}  // namespace blockscale

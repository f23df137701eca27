#include "core/algorithm.h"

namespace blockscale {
namespace {

/// The system keeps 1 KB of shared memory for each block.
int shared_budget(const Algorithm& algorithm, const Gpu& gpu) {
  return gpu.shared_bytes_per_sm / (algorithm.half_sm ? 2 : 1) - 1024;
}

Pacing pace(const Algorithm& algorithm, int stage_bytes, int stages) {
  const int in_flight_bytes = (algorithm.knob[1] ? algorithm.knob[1] : 36) * 1024;
  const int lead_bytes = (algorithm.knob[2] ? algorithm.knob[2] : 32) * 1024;
  return {std::min(std::max((in_flight_bytes + stage_bytes / 2) / stage_bytes, 2), stages),
          ceil_div(lead_bytes, stage_bytes)};
}

}  // namespace

std::string Algorithm::name() const {
  if (kernel == Kernel::kStream) return "stream_" + std::to_string(tokens) + "_w" + std::to_string(groups * 4);
  return "wgmma_" + std::to_string(tokens) + "x" + std::to_string(groups * kGroupRows) +
         (split > 1 ? "_split" + std::to_string(split) : "") + (half_sm ? "_half" : "") + (is_exact ? "_exact" : "");
}

WgmmaLaunch wgmma_launch(const Workload& work, const Algorithm& algorithm, const Gpu& gpu) {
  const WgmmaShape shape{algorithm.tokens};
  WgmmaLaunch launch{};
  launch.col_tiles = static_cast<int>(ceil_div(work.n, algorithm.groups * kGroupRows));
  launch.token_tiles = static_cast<int>(ceil_div(work.m, algorithm.tokens));
  launch.tiles = work.batch * launch.col_tiles * launch.token_tiles;
  launch.stores_boxes = work.can_store_boxes && algorithm.split == 1 && algorithm.knob[3] != 1;
  launch.blocks = launch.stores_boxes && !algorithm.half_sm ? std::min<int64_t>(launch.tiles, gpu.sms)
                                                            : launch.tiles * algorithm.split;
  launch.w_stage_bytes = algorithm.groups * kGroupRows / kStripRows * work.layout().atom_bytes;

  // Deepen whichever ring runs less far ahead. Weights that are read once come from memory and not from L2, so they
  // need twice the lead. The x ring also lends each group a stage for its output, and must have one more than that.
  const int w_lead = launch.token_tiles == 1 ? 2 : 1;
  const int ring_budget = shared_budget(algorithm, gpu) - kWgmmaHeaderBytes;
  const auto ring_bytes = [&] {
    return launch.x_stages * shape.x_stage_bytes() + launch.w_stages * launch.w_stage_bytes;
  };
  const auto grow = [&](int& stages, int stage_bytes) {
    return stages < kMaxStages && ring_bytes() + stage_bytes <= ring_budget && ++stages > 0;
  };
  launch.x_stages = algorithm.groups + 1;
  launch.w_stages = 2;
  for (bool grown = true; grown;) {
    const bool x_first = (launch.x_stages - 1) * shape.x_stage_cols() * w_lead <= (launch.w_stages - 1) * kAtomCols;
    grown = (x_first && grow(launch.x_stages, shape.x_stage_bytes())) || grow(launch.w_stages, launch.w_stage_bytes) ||
            grow(launch.x_stages, shape.x_stage_bytes());
  }
  launch.pacing = pace(algorithm, launch.w_stage_bytes, launch.w_stages);

  // The fp32 sums that the blocks of a cluster exchange lie over the rings.
  const int exchange_bytes = round_up(algorithm.tokens, 8 * algorithm.split) * algorithm.groups * kGroupRows * 4;
  launch.shared_bytes = kWgmmaHeaderBytes + std::max(ring_bytes(), exchange_bytes);
  return launch;
}

StreamLaunch stream_launch(const Workload& work, const Algorithm& algorithm, const Gpu& gpu) {
  const PreparedLayout layout = work.layout();
  const StreamShape shape{algorithm.groups * 4};
  const int tokens = static_cast<int>(work.m);
  StreamLaunch launch{};
  launch.blocks_per_matrix = static_cast<int>(std::clamp<int64_t>(gpu.sms / work.batch, 1, layout.strips));

  // Each warp keeps 16 sums a token for each strip of the pass, in pairs of tokens. A thread finishes each column.
  constexpr int kSumsBudget = 28 * 1024;
  const int sum_bytes = shape.warps * kStripRows * round_up(tokens, 2) * 4;
  const int strips = ceil_div(layout.strips, launch.blocks_per_matrix);
  const int passes = ceil_div(strips, std::min(ceil_div(kSumsBudget, sum_bytes), shape.warps * 32 / kStripRows));
  launch.strips_per_pass = ceil_div(strips, passes);

  // The warps copy a stage of x to registers at once, so even one stage runs a whole round ahead.
  constexpr int kXBudget = 33 * 1024;
  const int x_stage_bytes = tokens * shape.x_pitch();
  launch.x_stages = std::clamp(kXBudget / x_stage_bytes, 1, launch.strips_per_pass > 3 ? 1 + (tokens <= 4) : 4);

  launch.w_stage_bytes =
      work.is_prepared ? std::min(shape.warps, layout.chunks) * layout.atom_bytes
                       : shape.warps * (layout.atom_bytes - layout.scale_bytes) + kStripRows * shape.scale_pitch();
  launch.shared_bytes = shared_budget(algorithm, gpu);
  const int fixed_bytes = kStreamHeaderBytes + launch.strips_per_pass * sum_bytes + launch.x_stages * x_stage_bytes;
  launch.w_stages = std::min((launch.shared_bytes - fixed_bytes) / launch.w_stage_bytes, kMaxStages);
  launch.pacing = pace(algorithm, launch.w_stage_bytes, launch.w_stages);
  return launch;
}

}  // namespace blockscale

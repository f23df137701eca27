#include "core/algorithm.h"

namespace blockscale {
namespace {

/// Enough bytes to keep the memory busy. More only lengthen the queues that x, the output and the signal that a kernel
/// has ended all wait in. A block with few weights spends longer on its arithmetic than on its loads, and takes less.
int stages_in_flight(int64_t block_bytes, int stage_bytes, int stages) {
  const bool is_small = block_bytes <= 80 * 1024;
  const int wanted = ((is_small ? 22 : 30) * 1024 + stage_bytes / 2) / stage_bytes;
  return std::min(std::max(wanted, is_small ? 1 : 2), stages);
}

/// About what an SM receives while the next kernel is being launched, so that its first loads follow the last of these.
constexpr int kLeadBytes = 64 * 1024;

int64_t most_row_tiles(const Workload& work, int size) {
  const Groups groups{
      .arrangement = work.arrangement, .count = static_cast<int>(work.batch), .limit = static_cast<int>(work.m)};
  return groups.most_tiles(size);
}

}  // namespace

int shared_budget(const Workload& work, const Algorithm& algorithm, const Gpu& gpu) {
  // A block that fits beside the pass over x loads its first weights meanwhile. Wider tiles take all the registers.
  constexpr int kPassBytes = 24 * 1024;
  const bool follows_pass = algorithm.kernel != Kernel::kMma && work.converts_x(algorithm) && !algorithm.half_sm &&
                            WgmmaShape::of(algorithm).is_light();
  return gpu.shared_bytes_per_sm / (algorithm.half_sm ? 2 : 1) - 1024 - (follows_pass ? kPassBytes : 0);
}

int Algorithm::rows() const { return groups * (kernel == Kernel::kMma ? kMmaWarpRows : kGroupRows); }

int Algorithm::group_tile_rows() const { return is_swapped ? cluster() * groups * kGroupRows : tokens; }

std::string Algorithm::name() const {
  constexpr std::array kFamilies = {"stream_", "wgmma_", "wgmma8_", "mma_"};
  const std::string tile = kFamilies[static_cast<int>(kernel)] + std::to_string(tokens) +
                           (kernel == Kernel::kStream ? "" : "x" + std::to_string(rows()));
  return tile + (ways > 1 ? "_ways" + std::to_string(ways) : "") + (split > 1 ? "_split" + std::to_string(split) : "") +
         (half_sm ? "_half" : "") + (is_exact ? "_exact" : "") + (is_pair ? "_pair" : "") +
         (is_swapped ? "_swapped" : "") + (folds_w ? "_folded" : "") + (ends == Ends::kInPass ? "_then_pass" : "");
}

Workload Workload::seen_by(const Algorithm& algorithm) const {
  Workload seen = *this;
  if (algorithm.ends == Ends::kInPass) {
    seen.out_dtype = DType::kFloat32;
    seen.out_order = OutputOrder::kNeither;
  }
  if (!algorithm.is_swapped && !algorithm.folds_w) return seen;
  seen.format = Format::kFp8_1x128;
  seen.prepared = std::nullopt;
  if (!algorithm.is_swapped) return seen;
  std::swap(seen.m, seen.n);
  if (out_order != OutputOrder::kNeither) {
    seen.out_order = out_order == OutputOrder::kRows ? OutputOrder::kColumns : OutputOrder::kRows;
  }
  return seen;
}

WgmmaLaunch wgmma_launch(const Workload& call, const Algorithm& algorithm, const Gpu& gpu) {
  const Workload work = call.seen_by(algorithm);
  const auto shape = WgmmaShape::of(algorithm, work.arrangement);
  const int pair = algorithm.is_pair ? 2 : 1;
  WgmmaLaunch launch{};
  launch.col_tiles = static_cast<int>(ceil_div(work.n, pair * algorithm.rows()));
  launch.token_tiles = static_cast<int>(ceil_div(work.m, algorithm.tokens));
  launch.tiles = work.batch * launch.token_tiles * launch.col_tiles;
  if (work.has_row_groups()) {
    const int size = algorithm.group_tile_rows();
    launch.tiles = most_row_tiles(call, size) * (algorithm.is_swapped ? launch.token_tiles : launch.col_tiles);
    (algorithm.is_swapped ? launch.col_tiles : launch.token_tiles) =
        static_cast<int>(ceil_div(work.expected_rows, work.batch * size));
  }
  launch.stores_boxes = algorithm.split * algorithm.ways == 1 &&
                        (shape.is_fused || work.out_order == OutputOrder::kRows ||
                         (work.out_order == OutputOrder::kColumns && shape.column_box_tokens() > 0));
  launch.stores_floats = algorithm.split * algorithm.ways == 1 && work.is_grouped() && !algorithm.is_swapped &&
                         !shape.is_fused && work.out_dtype == DType::kFloat32;
  const bool is_persistent = !launch.exchanges() && (!algorithm.half_sm || work.is_grouped());
  const int resident = gpu.clusters[pair] * (algorithm.half_sm ? 2 : 1);
  launch.blocks = (is_persistent ? std::min<int64_t>(launch.tiles, resident) : launch.tiles) * algorithm.cluster();
  // Codes that the tensor cores read from shared memory lie together and aligned, and their scales follow them all.
  const bool is_slab = algorithm.is_fp8() && info(work.format).is_blockwise();
  launch.atom_bytes = is_slab ? kStripRows * kAtomCols : work.layout(algorithm).atom_bytes;
  const int rows = algorithm.groups * kGroupRows;
  const int scale_bytes = algorithm.folds_w && !algorithm.is_swapped ? ScaleRecord::bytes(rows) : 4 * rows;
  launch.w_stage_bytes = rows / kStripRows * launch.atom_bytes + (is_slab ? round_up(scale_bytes, 1024) : 0);

  // Deepen whichever ring runs less far ahead. Weights that are read once come from memory and not from L2, so they
  // need more of a lead. The x ring also lends each group a stage for its output, and must have one more than that.
  // Each way has stages of its own.
  const int ways = algorithm.ways;

  const int w_lead = launch.token_tiles == 1 ? 3 : 1;
  const int ring_budget = shared_budget(call, algorithm, gpu) - shape.header_bytes();
  const int x_stage_bytes = shape.x_stage_bytes() + shape.record_bytes();
  const auto ring_bytes = [&] { return launch.x_stages * x_stage_bytes + launch.w_stages * launch.w_stage_bytes; };
  const auto grow = [&](int& stages, int stage_bytes) {
    const bool fits = stages < kMaxStages && ring_bytes() + ways * stage_bytes <= ring_budget;
    stages += fits ? ways : 0;
    return fits;
  };
  launch.x_stages = std::max(launch.stores_boxes ? algorithm.groups * shape.lent_stages() + 1 : 0, 2 * ways);
  launch.w_stages = 2 * ways;
  if (shape.has_one_ring()) {
    launch.x_stages = launch.w_stages =
        std::clamp(ring_budget / (x_stage_bytes + launch.w_stage_bytes), launch.x_stages, kMaxStages);
  }
  for (bool grown = !shape.has_one_ring(); grown;) {
    const bool x_first = (launch.x_stages - 1) * shape.x_stage_cols() * w_lead <= (launch.w_stages - 1) * kAtomCols;
    grown = (x_first && grow(launch.x_stages, x_stage_bytes)) || grow(launch.w_stages, launch.w_stage_bytes) ||
            grow(launch.x_stages, x_stage_bytes);
  }
  const int64_t block_bytes = launch.tiles * pair * work.x_chunks(algorithm) * launch.w_stage_bytes / launch.blocks;
  launch.in_flight = stages_in_flight(block_bytes, launch.w_stage_bytes, launch.w_stages);
  // With groups, one more stage gains 3% where a block has the SM to itself.
  if (work.has_row_groups() && !algorithm.half_sm) launch.in_flight = std::min(launch.in_flight + 1, launch.w_stages);
  // Only one tile of tokens gets the weights from memory, and the FP8 kernel is quick enough for that to show.
  if (shape.is_fp8)
    launch.in_flight = std::min(launch.in_flight * std::min(launch.token_tiles, kMaxStages), launch.w_stages);
  launch.lead = ceil_div(kLeadBytes, launch.w_stage_bytes);

  // The fp32 sums that the blocks of a cluster exchange lie over the rings, and so do those that an ending reads.
  const int sum_bytes = round_up(algorithm.tokens, 8 * algorithm.split * ways) * rows * 4;
  const int exchange_bytes =
      sum_bytes * ways + (shape.is_fused && launch.exchanges() ? sum_bytes / algorithm.split : 0);
  launch.shared_bytes = shape.header_bytes() + std::max(ring_bytes(), exchange_bytes);
  // Blocks that fitted in half an SM would crowd onto those that a pass leaves free.
  if (call.converts_x(algorithm))
    launch.shared_bytes = std::max(launch.shared_bytes, shared_budget(call, algorithm, gpu));
  return launch;
}

StreamLaunch stream_launch(const Workload& work, const Algorithm& algorithm, const Gpu& gpu) {
  const PreparedLayout layout = work.layout(algorithm);
  const StreamShape shape{algorithm.tokens, 8 / info(work.format).codes_per_byte, work.x_dtype == DType::kFloat16};
  const int tokens = static_cast<int>(work.m);
  StreamLaunch launch{};
  const int split = algorithm.split;
  launch.clusters_per_matrix =
      static_cast<int>(std::clamp<int64_t>(gpu.clusters[split] / work.batch, 1, layout.strips));
  launch.chunks_per_block = round_up(ceil_div(layout.chunks, split), kStreamWarps);

  // Each warp keeps 16 sums a token for each strip of the pass, in pairs of tokens, and so does each block that sends
  // its own. Eight threads finish each strip.
  const int sums_budget = (!algorithm.half_sm ? 96 : algorithm.tokens == 8 && split == 1 ? 20 : 32) * 1024;
  const int sum_bytes = (kStreamWarps + split - 1) * kStripRows * round_up(tokens, 2) * 4;
  const int strips = ceil_div(layout.strips, launch.clusters_per_matrix);
  launch.passes = ceil_div(strips, std::min(ceil_div(sums_budget, sum_bytes), kStreamWarps * 32 / 8));
  launch.strips_per_pass = ceil_div(strips, launch.passes);

  // The warps copy a stage of x to registers at once, so even one stage runs a whole round ahead.
  const int x_stage_bytes = tokens * shape.x_pitch();
  const int rounds = launch.passes * ceil_div(launch.chunks_per_block, shape.stage_atoms());
  const int x_stages = (algorithm.half_sm ? 32 : 64) * 1024 / x_stage_bytes;
  launch.x_stages = std::min({x_stages, rounds,
                              tokens <= 2 || launch.strips_per_pass == 1        ? 3
                              : algorithm.half_sm && launch.strips_per_pass > 3 ? 1
                                                                                : 2});

  const int atoms = std::min({shape.stage_atoms(), launch.chunks_per_block, layout.chunks});
  launch.w_stage_bytes =
      work.prepared ? round_up(atoms * layout.atom_bytes, 128)
                    : shape.stage_atoms() * (layout.atom_bytes - layout.scale_bytes) + kStripRows * shape.scale_pitch();
  launch.shared_bytes = shared_budget(work, algorithm, gpu);
  const int fixed_bytes = kStreamHeaderBytes + launch.strips_per_pass * sum_bytes + launch.x_stages * x_stage_bytes;
  launch.w_stages = std::min((launch.shared_bytes - fixed_bytes) / launch.w_stage_bytes, kMaxStages);
  const int64_t block_bytes = int64_t{strips} * launch.chunks_per_block * layout.atom_bytes;
  launch.in_flight = stages_in_flight(block_bytes, launch.w_stage_bytes, launch.w_stages);
  return launch;
}

MmaLaunch mma_launch(const Workload& work, const Algorithm& algorithm, const Gpu& gpu) {
  MmaLaunch launch{};
  launch.col_tiles = static_cast<int>(ceil_div(work.n, algorithm.rows()));
  launch.token_tiles = static_cast<int>(ceil_div(work.m, algorithm.tokens));
  launch.tiles = (work.has_row_groups() ? most_row_tiles(work, algorithm.tokens) : work.batch * launch.token_tiles) *
                 launch.col_tiles;
  launch.x_bytes = static_cast<int>(std::min<int64_t>(algorithm.tokens, round_up(work.m, mma_run(algorithm.tokens)))) *
                   kAtomCols * 2;
  launch.stage_bytes =
      round_up(launch.x_bytes + algorithm.rows() / kStripRows * work.layout(algorithm).atom_bytes, 128);
  const int turns = ceil_div(work.x_chunks(algorithm), algorithm.ways);
  launch.stages =
      std::min({shared_budget(work, algorithm, gpu) / (algorithm.ways * launch.stage_bytes), turns + 1, kMaxMmaStages});
  const int sum_bytes =
      algorithm.tokens * (round_up(algorithm.rows(), kGroupRows) + (algorithm.ways - 1) * algorithm.rows()) * 4;
  launch.shared_bytes = std::max(algorithm.ways * launch.stages * launch.stage_bytes, sum_bytes);
  // Ampere and Ada keep one bit less than Hopper.
  launch.may_fold =
      work.arrangement != Arrangement::kAlongK &&
      ceil_div(work.layout(algorithm).chunks, algorithm.ways) <= longest_sum(work.out_dtype) / 2 / kAtomCols;
  return launch;
}

}  // namespace blockscale

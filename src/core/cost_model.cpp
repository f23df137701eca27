#include "core/cost_model.h"

#include <numeric>

namespace blockscale {
namespace {

constexpr double kMegabyte = 1e6;

/// How much more decoding fp16 takes, by its instruction count. It is not fitted, because the sweep uses bf16.
constexpr double kFp16Work = 1.4;

/// Rounding NVFP4 must gain more than the estimates are off by.
constexpr double kLeastGainToApproximate = 1.1;

/// The slowest of several activities that overlap mostly hides the others.
double overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

class Estimator {
 public:
  Estimator(const CostModel& model, const Workload& work, const Algorithm& algorithm, const Gpu& gpu)
      : model_(model),
        costs_(algorithm.is_fp8() ? model.bits8 : model.bits16),
        work_(work),
        algorithm_(algorithm),
        gpu_(gpu),
        layout_(work.layout(algorithm)) {}

  double stream() const {
    const StreamLaunch launch = stream_launch(work_, algorithm_, gpu_);
    const auto m = static_cast<double>(work_.m);
    const double strips = ceil_div(layout_.strips, launch.clusters_per_matrix);
    const double rounds = launch.chunks_per_block / static_cast<double>(kStreamWarps);
    const double atom = (is_fp4() ? model_.stream_atom_fp4 : model_.stream_atom_fp8) +
                        (algorithm_.tokens > 8 ? model_.stream_atom_second_tile : 0) +
                        (work_.prepared ? 0 : model_.stream_atom_unprepared);
    const double block =
        strips * rounds * atom * (is_fp16() ? kFp16Work : 1) +
        launch.passes * (model_.stream_pass + rounds * m * model_.stream_round_per_token) +
        (algorithm_.split > 1 ? model_.stream_exchange + strips * model_.stream_exchange_per_strip : 0);
    const auto waves =
        static_cast<double>(ceil_div(work_.batch * launch.clusters_per_matrix, gpu_.clusters[algorithm_.split]));
    const double idle_memory = model_.stream_idle_memory + m * model_.stream_idle_memory_per_token;
    const double late_start = !work_.prepared      ? model_.stream_start_unprepared
                              : algorithm_.half_sm ? 0
                                                   : model_.stream_start_in_whole_sm;
    // Where a kernel leaves some SMs idle, the next one puts two blocks on each of those.
    const bool leaves_sms = work_.batch * launch.clusters_per_matrix * algorithm_.split < gpu_.sms;
    const double crowding = algorithm_.half_sm && leaves_sms ? 1 + model_.stream_crowding : 1;
    // What does not fit the ring is requested a ring's length ahead.
    const double bytes = strips * launch.chunks_per_block * layout_.atom_bytes;
    const double latencies =
        std::max(bytes / launch.w_stage_bytes - launch.w_stages, 0.0) / (launch.w_stages - 1) * model_.stream_latency;
    return late_start + overlapped({waves * overlapped({block, latencies}) * crowding, memory() + idle_memory});
  }

  double wgmma() const {
    const bool half_sm = algorithm_.half_sm;
    const int split = algorithm_.split;
    const double tokens = algorithm_.tokens;
    const auto shape = WgmmaShape::of(algorithm_);
    const WgmmaLaunch launch = wgmma_launch(work_, algorithm_, gpu_);
    // Tiles that the busiest SM has a share of.
    const int64_t turns = ceil_div(launch.tiles, gpu_.clusters[algorithm_.cluster()]);
    const double together = half_sm && turns > 1 ? 2 : 1;
    const double chunks = ceil_div(work_.x_chunks(algorithm_), split);
    const double atoms = algorithm_.groups * round_up(static_cast<int>(chunks), algorithm_.ways);

    const auto load = static_cast<double>(turns);
    // Clusters of these sizes do not tile a GPC, so those of consecutive kernels land on the SMs unevenly.
    const bool is_uneven = half_sm && (split & (split - 1)) != 0;
    const double crowding = is_uneven ? 1 + costs_.crowding_per_group * algorithm_.groups * algorithm_.ways : 1;
    const double x_lead = (launch.x_stages - 1.0) * shape.x_stage_cols() / kAtomCols;
    const double x_latency = costs_.l2_latency + (algorithm_.is_pair ? model_.fp8_pair_latency : 0);
    const double w_latency = launch.token_tiles == 1 ? costs_.memory_latency : costs_.l2_latency;

    const double x_bytes = tokens * kAtomCols * (!shape.is_fp8 ? 2 : algorithm_.is_pair ? model_.fp8_pair_share : 1);
    const double megabytes =
        chunks * (x_bytes * costs_.l2_share_of_x + algorithm_.groups * 4 * launch.atom_bytes) / kMegabyte;
    const double loops =
        crowding *
        overlapped({load / together * chunks * w_latency / (launch.w_stages - 1),
                    load / together * chunks * x_latency / x_lead,
                    shape.is_fp8 ? load / together * chunks * model_.fp8_least_chunk : 0,
                    load * atoms * wgmma_atom(tokens, algorithm_.groups * algorithm_.ways * together),
                    static_cast<double>(launch.tiles * algorithm_.cluster()) * megabytes * costs_.l2_per_mb});

    const double outputs = tokens * algorithm_.groups;
    const double exchange = outputs * algorithm_.ways * costs_.exchange_per_token_and_group;
    const double ending =
        launch.stores_boxes ? outputs * costs_.store_per_token_and_group : exchange * std::ceil(load / together);
    const double start = (half_sm ? costs_.start_in_half_sm : costs_.start_in_whole_sm) +
                         (together - 1) * costs_.start_of_second_block +
                         (algorithm_.is_pair ? model_.fp8_pair_start : 0);
    const double between_tiles = load / together * (costs_.tile + outputs * costs_.tile_per_token_and_group);
    const double idle_memory = half_sm ? costs_.idle_memory_in_half_sm : costs_.idle_memory_in_whole_sm;
    return overlapped({start + loops + between_tiles + ending, memory() + idle_memory});
  }

  /// The sizes of the groups are not known, so this takes them to be moderately uneven.
  double grouped() const {
    struct Kind {
      double share;  ///< of the groups
      double load;   ///< over the mean
    };
    constexpr std::array<Kind, 4> kKinds{{{0.45, 0.5}, {0.35, 0.95}, {0.15, 1.7}, {0.05, 3.75}}};
    const GroupedCosts& own = algorithm_.is_fp8() ? model_.grouped8 : model_.grouped16;
    const WgmmaLaunch launch = wgmma_launch(work_, algorithm_, gpu_);
    const bool is_swapped = algorithm_.is_swapped;
    const double size = algorithm_.group_tile_rows();
    const double step = is_swapped || launch.exchanges() ? algorithm_.tokens : WgmmaShape::of(algorithm_).width_step();
    const double across = is_swapped ? launch.token_tiles : launch.col_tiles;
    const auto groups = static_cast<double>(work_.batch);
    const auto all_rows = static_cast<double>(work_.expected_rows);

    std::array<double, kKinds.size()> tiles{};
    std::array<double, kKinds.size()> widths{};
    double used = 0;
    for (size_t i = 0; i < kKinds.size(); ++i) {
      const double mean = all_rows / groups * kKinds[i].load;
      const double chance = -std::expm1(-mean);
      const double rows = std::min(mean / chance, static_cast<double>(work_.m));
      const double cuts = std::max(1.0, rows / size + 0.5);
      widths[i] = std::clamp<double>(rows / cuts + step / 2, step, algorithm_.tokens);
      tiles[i] = groups * kKinds[i].share * chance * cuts * across;
      used += groups * kKinds[i].share * chance;
    }
    // The rows of one token go to different experts, so their count of tiles is known.
    const bool is_known = all_rows <= kUsualTopK && all_rows <= groups;
    const double all_tiles = std::accumulate(tiles.begin(), tiles.end(), 0.0);
    const double load = (is_known ? all_rows * across : all_tiles) / gpu_.clusters[algorithm_.cluster()];
    const double turns = is_known ? std::ceil(load) : std::max(load + own.last_turn, 1.0);
    const double together = algorithm_.half_sm ? std::min(turns, 2.0) : 1;

    const double chunks = ceil_div(work_.x_chunks(algorithm_), algorithm_.split);
    const double atoms = algorithm_.groups * round_up(static_cast<int>(chunks), algorithm_.ways);
    const double warpgroups = algorithm_.groups * algorithm_.ways * together;
    double tile = 0;
    for (size_t i = 0; i < kKinds.size(); ++i) {
      const double x_bytes = widths[i] * kAtomCols * (!algorithm_.is_fp8() ? 2 : algorithm_.is_pair ? 0.5 : 1);
      const double megabytes = chunks * (x_bytes + algorithm_.groups * 4 * launch.atom_bytes) / kMegabyte;
      const double loop = overlapped(
          {atoms * wgmma_atom(widths[i], warpgroups) * (is_swapped ? model_.grouped_swapped_share : own.loop_share),
           megabytes * gpu_.sms * own.l2_per_mb});
      const double outputs = widths[i] * algorithm_.groups;
      const double ending = outputs * algorithm_.ways * own.store_per_token_and_group;
      tile += tiles[i] / all_tiles * (loop + (own.tile + ending) / together);
    }
    const double time = overlapped({turns * tile, memory() * (is_known ? all_rows : used) / groups});
    return algorithm_.half_sm ? own.start_in_half_sm + time * own.half_sm_share : own.start_in_whole_sm + time;
  }

  /// The other GPUs are taken to have an H100's rates for each SM, so this only ranks the tiles.
  double mma() const {
    const MmaLaunch launch = mma_launch(work_, algorithm_, gpu_);
    const auto batch = static_cast<double>(work_.batch);
    auto rows = static_cast<double>(work_.m);
    double matrices = batch;
    double cuts = launch.token_tiles;
    if (work_.has_row_groups()) {
      matrices = -batch * std::expm1(-static_cast<double>(work_.expected_rows) / batch);
      rows = 1.3 * static_cast<double>(work_.expected_rows) / matrices;
      cuts = std::max(1.0, rows / algorithm_.tokens + 0.5);
    }
    const int run = mma_run(algorithm_.tokens);
    const double tokens = std::min<double>(std::ceil(rows / cuts / run) * run, algorithm_.tokens);
    const double tiles = matrices * cuts * launch.col_tiles;
    const double load = std::ceil(tiles / gpu_.sms);
    const double together = algorithm_.half_sm ? std::min(load, 2.0) : 1;
    const double turns = ceil_div(work_.x_chunks(algorithm_), algorithm_.ways);
    const double warps = algorithm_.groups * algorithm_.ways / 4.0;  // on a scheduler
    const double turn = (model_.mma_turn + tokens * model_.mma_turn_per_token) * warps +
                        (model_.mma_stall + tokens * model_.mma_stall_per_token) / together;
    const double megabytes =
        tiles * work_.x_chunks(algorithm_) / kMegabyte *
        (std::min(rows, tokens) * kAtomCols * 2 + algorithm_.groups * kMmaWarpStrips * layout_.atom_bytes);
    const double loops =
        overlapped({load * turns * turn, load / together * turns * model_.mma_latency / (launch.stages - 1),
                    megabytes * costs_.l2_per_mb});
    return overlapped({loops + load / together * model_.mma_start, memory() * matrices / batch + model_.mma_start});
  }

  double ending() const {
    if (algorithm_.ends == Ends::kPlainly || algorithm_.ends == Ends::kDirectly) return 0;
    const auto outputs =
        static_cast<double>((work_.has_row_groups() ? work_.expected_rows : work_.batch * work_.m) * work_.n);
    if (algorithm_.ends == Ends::kInPass) return model_.ending_pass + 8 * outputs / kMegabyte * model_.memory_per_mb;
    return model_.fused_ending + outputs / kGroupRows / gpu_.sms * model_.ending_per_token_and_group;
  }

  /// The passes over the operands that come before the kernel. A quantized x has about a byte for each value.
  double conversions() const {
    const auto values = [&](int64_t rows) {
      return static_cast<double>(rows * work_.k) / kMegabyte * model_.memory_per_mb;
    };
    const double x_bytes = (work_.stages_x ? 1 : 2) + (algorithm_.is_fp8() ? 1 : 2 * work_.terms);
    const double share = algorithm_.is_fp8() ? model_.fp8_pass_share : 1;
    const double x = model_.pass + (algorithm_.half_sm ? model_.pass_crowding : 0) +
                     share * x_bytes * values(work_.has_row_groups() ? work_.expected_rows : work_.batch * work_.m);
    const double w = model_.pass + memory() + (algorithm_.folds_w ? share * values(work_.batch * work_.n) : memory());
    return (work_.converts_x(algorithm_) ? x : 0) + (work_.converts_w(algorithm_) ? w : 0);
  }

 private:
  bool is_fp4() const { return !algorithm_.folds_w && info(work_.format).codes_per_byte == 2; }
  bool is_fp16() const { return work_.x_dtype == DType::kFloat16 && !algorithm_.is_fp8(); }

  double memory() const { return static_cast<double>(layout_.bytes(work_.batch)) / kMegabyte * model_.memory_per_mb; }

  /// One atom's share of the time of an SM with this many multiplying warpgroups.
  double wgmma_atom(double tokens, double groups) const {
    const double decoding = is_fp4() && is_fp16() ? kFp16Work : 1;
    double mma = tokens * costs_.mma_per_token;
    double issue = decoding * (is_fp4() ? costs_.issue_fp4 : costs_.issue_fp8);
    double latency = decoding * (is_fp4() ? costs_.latency_fp4 : costs_.latency_fp8);
    if (algorithm_.is_fp8()) {
      const double weights = algorithm_.folds_w               ? 0
                             : work_.format == Format::kMxfp8 ? model_.fp8_folding_weights
                             : work_.format == Format::kNvfp4 ? model_.fp8_rounding_weights
                                                              : 0;
      issue += weights;
      const bool decodes = !algorithm_.folds_w && !info(work_.format).is_blockwise();
      latency += weights + tokens * model_.fp8_latency_per_token +
                 (WgmmaShape::of(algorithm_).parts(decodes) - 1) * model_.fp8_second_part;
      mma += decodes ? issue * model_.fp8_decoding_share : 0;
    }
    // The FP8 kernel rescales every sum, but that is dear only where each token has its own scale.
    if (algorithm_.is_fp8() ? work_.fp8_x != Fp8Source::kFolded && !algorithm_.is_swapped
                            : info(work_.format).is_blockwise()) {
      const bool in_turns = !algorithm_.is_fp8() && WgmmaShape::of(algorithm_).takes_turns() && algorithm_.groups == 2;
      const bool is_square = algorithm_.is_fp8() && work_.format == Format::kFp8_128x128 &&
                             !WgmmaShape::of(algorithm_).is_light() && algorithm_.ends != Ends::kFused;
      const double rescaled = tokens * (is_square ? model_.fp8_square_share : 1);
      mma += rescaled * (in_turns ? model_.rescale_per_token_in_turns : costs_.rescale_per_token);
      latency += rescaled * costs_.rescale_latency_per_token;
    }
    return overlapped({mma, issue, latency / groups});
  }

  const CostModel& model_;
  const WgmmaCosts& costs_;
  const Workload& work_;
  const Algorithm& algorithm_;
  const Gpu& gpu_;
  PreparedLayout layout_;
};

}  // namespace

double CostModel::estimate(const Workload& work, const Algorithm& algorithm, const Gpu& gpu) const {
  if (work.arrangement == Arrangement::kAlongK) {
    Workload even = work;
    even.arrangement = Arrangement::kDense;
    even.k = ceil_div(work.k, work.batch);
    const Estimator estimator(*this, even, algorithm, gpu);
    return algorithm.kernel == Kernel::kMma ? estimator.mma() : estimator.wgmma();
  }
  const Estimator estimator(*this, work, algorithm, gpu);
  const double time = estimator.conversions() + estimator.ending() +
                      (algorithm.kernel == Kernel::kMma      ? estimator.mma()
                       : work.is_grouped()                   ? estimator.grouped()
                       : algorithm.kernel == Kernel::kStream ? estimator.stream()
                                                             : estimator.wgmma());
  return algorithm.is_fp8() && work.format == Format::kNvfp4 ? time * kLeastGainToApproximate : time;
}

}  // namespace blockscale

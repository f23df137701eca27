#include "core/enumerate.h"

namespace blockscale {
namespace {

/// Whether a tile has all the columns that its part of the ending needs.
bool can_end(const Workload& work, const Algorithm& tile) {
  const EndingKind& ending = work.ending;
  if (tile.ends != Ends::kFused || !ending.transforms()) return true;
  if (tile.kernel == Kernel::kStream) return false;
  if (tile.is_swapped) return !ending.is_gated || (ending.can_pair_rows && tile.is_pair && work.n % tile.tokens == 0);
  if (ending.is_gated && (!ending.can_pair_rows || tile.folds_w || tile.rows() % kGroupRows != 0)) return false;
  return tile.rows() / (ending.is_gated ? 2 : 1) % std::max(ending.block, 1) == 0;
}

void add_stream(const Workload& work, const Gpu& gpu, Ends ends, std::vector<Algorithm>& found) {
  const int tokens = work.m <= 8 ? 8 : 16;
  for (const bool half_sm : {true, false}) {
    // 16 tokens of fp16 take too many registers to share an SM, and 8 tokens have no use for more of it. But a pass
    // over x holds some SMs, and blocks that fitted in half of one would crowd onto the others.
    if (work.stages_x ? half_sm : half_sm ? tokens == 16 && work.x_dtype == DType::kFloat16 : tokens == 8) continue;
    for (int split = 1; split <= 2 && gpu.clusters[split] > 0; ++split) {
      const Algorithm algorithm{.tokens = tokens, .split = split, .half_sm = half_sm, .ends = ends};
      if (!can_end(work, algorithm)) return;
      const StreamLaunch launch = stream_launch(work, algorithm, gpu);
      const bool all_have_work = (split - 1) * launch.chunks_per_block < work.layout(algorithm).chunks;
      if (split == 1 || (all_have_work && launch.passes == 1 && launch.w_stages >= 2)) found.push_back(algorithm);
    }
  }
}

/// Adds the variants of `tile`, which gives the kernel, the tokens and the operands' roles.
void add_tile(const Workload& work, const Gpu& gpu, Algorithm tile, std::vector<Algorithm>& found) {
  const auto shape = WgmmaShape::of(tile);
  const int chunks = work.x_chunks(tile);
  // Only the last term of x is large enough to count. The FP8 kernel moves its sums to fp32 after every chunk.
  const int64_t needed_split = tile.is_fp8() || work.k <= longest_sum(work.out_dtype)
                                   ? 1
                                   : ceil_div(chunks, longest_sum(work.out_dtype) / kAtomCols);
  tile.is_exact = needed_split > kMaxSplit || gpu.clusters[needed_split] == 0;
  const int least_split = tile.is_exact ? 1 : static_cast<int>(needed_split);
  // A tile that decodes FP4 never waits for x.
  const bool may_pair = tile.is_fp8() && !shape.is_light() && (tile.is_swapped || !work.has_row_groups()) &&
                        (tile.folds_w || info(work.format).codes_per_byte == 1);
  const auto consider = [&](const Algorithm& algorithm) {
    if (gpu.clusters[algorithm.cluster()] == 0 || !can_end(work, algorithm)) return;
    const WgmmaLaunch launch = wgmma_launch(work, algorithm, gpu);
    // Sharing a tile pays only while there are idle SMs.
    const bool shares_tile = algorithm.split > least_split || algorithm.ways > 1;
    const bool fills_sms = launch.tiles > gpu.clusters[algorithm.split] * (algorithm.half_sm ? 2 : 1);
    if (shares_tile && fills_sms && !work.is_batch_invariant) return;
    if (algorithm.is_pair && launch.exchanges()) return;
    if (work.arrangement == Arrangement::kAlongK && shares_tile) return;
    // Such clusters fit only if they find the GPU empty, and `moe` starts them beside its first multiplication.
    if (work.is_grouped() && algorithm.half_sm && algorithm.split > 2 && shares_tile) return;
    if ((work.has_row_groups() || shape.is_fused) && algorithm.is_swapped && !launch.stores_boxes) return;
    if (algorithm.is_swapped && !launch.stores_boxes && (shares_tile || work.out_order != OutputOrder::kNeither))
      return;
    if (launch.shared_bytes <= shared_budget(work, algorithm, gpu)) found.push_back(algorithm);
  };
  for (const bool half_sm : {false, true}) {
    tile.half_sm = half_sm;
    const int most_groups = half_sm ? shape.max_groups_in_half_sm() : shape.max_groups();
    for (tile.groups = 1; tile.groups <= most_groups; ++tile.groups) {
      for (tile.ways = 1; tile.ways * tile.groups <= most_groups && (tile.ways == 1 || shape.is_light());
           tile.ways *= 2) {
        for (tile.split = least_split; tile.split <= kMaxSplit && tile.split * tile.ways <= chunks; ++tile.split) {
          consider(tile);
          Algorithm pair = tile;
          pair.is_pair = true;
          if (may_pair) consider(pair);
        }
      }
    }
  }
}

/// Adds the tiles up to the first that holds all the tokens.
void add_wgmma(const Workload& work, const Gpu& gpu, Algorithm tile, std::span<const int> widths,
               std::vector<Algorithm>& found) {
  for (const int tokens : widths) {
    tile.tokens = tokens;
    add_tile(work, gpu, tile, found);
    if (tokens >= work.seen_by(tile).m) break;
  }
}

void add_hopper(const Workload& work, const Gpu& gpu, Ends ends, std::vector<Algorithm>& found) {
  using Widths = std::span<const int>;
  const bool is_grouped = work.is_grouped();
  if (work.arrangement == Arrangement::kAlongK)
    return add_wgmma(work, gpu, {.kernel = Kernel::kWgmma8, .folds_w = work.fp8_x == Fp8Source::kFolded},
                     kWholeGroupedTokens, found);
  const auto widths = [&](Widths plain) {
    return is_grouped ? kGroupedTokens : ends == Ends::kFused ? kFusedTokens : plain;
  };
  if (!is_grouped && !work.is_batch_invariant && work.can_stream && work.m <= kStreamTokens.back())
    add_stream(work, gpu, ends, found);
  if (work.ending.can_be_direct) ends = Ends::kDirectly;
  add_wgmma(work, gpu, {.kernel = Kernel::kWgmma, .ends = ends}, widths(kWgmmaTokens), found);
  if (work.fp8_x == Fp8Source::kNone) return;
  const Widths widths8 = widths(kWgmma8Tokens);
  add_wgmma(work, gpu, {.kernel = Kernel::kWgmma8, .ends = ends}, widths8, found);
  if (work.m < 2 * kGroupRows || (work.is_batch_invariant && work.has_tensor_scales)) return;
  const bool can_swap = work.fp8_x != Fp8Source::kFolded && (ends == Ends::kPlainly || ends == Ends::kDirectly);
  if (work.fp8_x != Fp8Source::kFolded && work.format == Format::kFp8_128x128 && ends == Ends::kFused && !is_grouped)
    add_wgmma(work, gpu, {.kernel = Kernel::kWgmma8, .is_swapped = true, .ends = ends}, kSwappedFusedTokens, found);
  if (can_swap && work.format == Format::kFp8_128x128) {
    add_wgmma(work, gpu, {.kernel = Kernel::kWgmma8, .is_swapped = true, .ends = ends},
              is_grouped ? kWholeGroupedTokens : widths8, found);
  }
  if (!is_grouped && !work.is_batch_invariant && !info(work.format).is_blockwise() &&
      (can_swap || work.fp8_x == Fp8Source::kFolded)) {
    add_wgmma(work, gpu, {.kernel = Kernel::kWgmma8, .is_swapped = can_swap, .folds_w = true, .ends = ends},
              {std::ranges::find(widths8, kLeastTokensToFoldWeights), widths8.end()}, found);
  }
}

void add_mma(const Workload& work, const Gpu& gpu, Ends ends, std::vector<Algorithm>& found) {
  Algorithm tile{.kernel = Kernel::kMma, .ends = ends};
  for (const int tokens : kMmaTokens) {
    tile.tokens = tokens;
    // Narrower tiles would only decode w more often.
    if (4 * tokens < work.m && !work.has_row_groups() && !work.is_batch_invariant && tokens < kMmaTokens.back() / 2)
      continue;
    for (tile.groups = 1; tile.groups <= kMaxMmaWarps; tile.groups *= 2) {
      for (const int warps : {kMaxMmaWarps, kMaxMmaWarps / 2}) {
        tile.ways = warps / tile.groups;
        if (tile.ways == 0 || tile.ways > work.x_chunks(tile) || !can_end(work, tile)) continue;
        for (const bool half_sm : {false, true}) {
          tile.half_sm = half_sm;
          const MmaLaunch launch = mma_launch(work, tile, gpu);
          const bool fits = launch.stages >= 2 && launch.shared_bytes <= shared_budget(work, tile, gpu) &&
                            launch.tiles <= INT32_MAX &&
                            (!half_sm || warps < kMaxMmaWarps || tokens <= kMostHalfSmMmaTokens);
          if (fits) found.push_back(tile);
        }
      }
    }
    if (tokens >= work.m) break;
  }
}

}  // namespace

std::vector<Algorithm> enumerate(const Workload& work, const Gpu& gpu) {
  std::vector<Algorithm> found;
  const auto add = [&](Ends ends) {
    if (gpu.is_hopper()) add_hopper(work, gpu, ends, found);
    if (!gpu.is_hopper() || !work.is_batch_invariant) add_mma(work, gpu, ends, found);
  };
  add(work.ending.exists ? Ends::kFused : Ends::kPlainly);
  // A gate or a quantizer narrows the choice of tiles, and with few outputs a pass may cost less than that.
  constexpr int64_t kMostOutputsForPass = 1 << 20;
  const int64_t outputs = (work.arrangement == Arrangement::kOffsets ? 1 : work.batch) * work.m * work.n;
  if (work.ending.transforms() && (found.empty() || outputs <= kMostOutputsForPass || work.is_batch_invariant))
    add(Ends::kInPass);
  return found;
}

}  // namespace blockscale

#include "core/planner.h"

#include "core/cost_model.h"

namespace blockscale {
namespace {

/// The tensor cores cut each product off 25 bits below the running sum, so a sum of K terms can lose K times 2^-25
/// of itself. Up to these lengths that stays within the contract for fp32, and within the rounding of a 16-bit output.
int64_t longest_sum(DType out_dtype) {
  return out_dtype == DType::kFloat32 ? 4096 : out_dtype == DType::kFloat16 ? 16384 : 65536;
}

void add_stream(const Workload& work, const Gpu& gpu, std::vector<Algorithm>& found) {
  const int tokens = work.m <= 8 ? 8 : 16;
  for (const bool half_sm : {true, false}) {
    // 16 tokens of fp16 take too many registers to share an SM, and 8 tokens have no use for more of it.
    if (half_sm ? tokens == 16 && work.x_dtype == DType::kFloat16 : tokens == 8) continue;
    for (int split = 1; split <= 2 && gpu.clusters[split] > 0; ++split) {
      const Algorithm algorithm{.tokens = tokens, .split = split, .half_sm = half_sm};
      const StreamLaunch launch = stream_launch(work, algorithm, gpu);
      const bool all_have_work = (split - 1) * launch.chunks_per_block < work.layout().chunks;
      if (split == 1 || (all_have_work && launch.passes == 1 && launch.w_stages >= 2)) found.push_back(algorithm);
    }
  }
}

void add_wgmma(const Workload& work, const Gpu& gpu, int tokens, std::vector<Algorithm>& found) {
  const WgmmaShape shape{tokens};
  const int chunks = work.layout().chunks * work.terms;
  // Only the last term of x is large enough to count.
  const int64_t needed_split =
      work.k <= longest_sum(work.out_dtype) ? 1 : ceil_div(chunks, longest_sum(work.out_dtype) / kAtomCols);
  const bool is_exact = needed_split > kMaxSplit || gpu.clusters[needed_split] == 0;
  const int least_split = is_exact ? 1 : static_cast<int>(needed_split);
  for (const bool half_sm : {false, true}) {
    const int most_groups = half_sm ? shape.max_groups_in_half_sm() : shape.max_groups();
    for (int groups = 1; groups <= most_groups; ++groups) {
      const int64_t tiles = tile_count(work, {.tokens = tokens, .groups = groups});
      for (int ways = 1; ways * groups <= most_groups && (ways == 1 || shape.is_light()); ways *= 2) {
        for (int split = least_split; split <= kMaxSplit && split * ways <= chunks; ++split) {
          if (gpu.clusters[split] == 0) continue;
          // Sharing a tile pays only while there are idle SMs.
          if ((split > least_split || ways > 1) && tiles > gpu.clusters[split] * (half_sm ? 2 : 1)) continue;
          const Algorithm algorithm{Kernel::kWgmma, tokens, groups, ways, split, half_sm, is_exact};
          if (wgmma_launch(work, algorithm, gpu).shared_bytes <= shared_budget(algorithm, gpu))
            found.push_back(algorithm);
        }
      }
    }
  }
}

}  // namespace

std::vector<Algorithm> candidates(const Workload& work, const Gpu& gpu) {
  std::vector<Algorithm> found;
  if (work.can_stream && work.m <= kStreamTokens.back()) add_stream(work, gpu, found);
  for (const int tokens : kWgmmaTokens) {
    add_wgmma(work, gpu, tokens, found);
    if (tokens >= work.m) break;
  }
  std::vector<std::pair<double, Algorithm>> timed;
  timed.reserve(found.size());
  for (const Algorithm& algorithm : found) timed.emplace_back(CostModel{}.estimate(work, algorithm, gpu), algorithm);
  std::ranges::stable_sort(timed, {}, &std::pair<double, Algorithm>::first);
  std::ranges::transform(timed, found.begin(), &std::pair<double, Algorithm>::second);
  return found;
}

Algorithm plan(const Workload& work, const Gpu& gpu) {
  struct Answer {
    Workload work;
    Gpu gpu;
    Algorithm algorithm;
  };
  constexpr int kSlotBits = 10;
  thread_local std::vector<Answer> answers(1 << kSlotBits);
  uint64_t hash = static_cast<uint64_t>(work.format) * 2 + (work.is_prepared ? 1 : 0);
  for (const int64_t size : {work.batch, work.m, work.n, work.k})
    hash = (hash ^ hash >> 32 ^ size) * 0x9E3779B97F4A7C15;
  Answer& answer = answers[hash >> (64 - kSlotBits)];
  if (answer.work != work || answer.gpu != gpu) answer = {work, gpu, candidates(work, gpu).front()};
  return answer.algorithm;
}

}  // namespace blockscale

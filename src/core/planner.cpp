#include "core/planner.h"

namespace blockscale {
namespace {

/// The tensor cores cut each product off 25 bits below the running sum, so a sum of K terms can lose K times 2^-25
/// of itself. Up to these lengths that stays within the contract for fp32, and within the rounding of a 16-bit output.
int64_t longest_sum(DType out_dtype) {
  return out_dtype == DType::kFloat32 ? 4096 : out_dtype == DType::kFloat16 ? 16384 : 65536;
}

void add_wgmma(const Workload& work, const Gpu& gpu, int tokens, std::vector<Algorithm>& found) {
  const WgmmaShape shape{tokens};
  const int chunks = work.layout().chunks * work.terms;
  // Only the last term of x is large enough to count.
  const int64_t needed_split =
      work.k <= longest_sum(work.out_dtype) ? 1 : ceil_div(chunks, longest_sum(work.out_dtype) / kAtomCols);
  const bool is_exact = needed_split > kMaxSplit;
  const int least_split = is_exact ? 1 : static_cast<int>(needed_split);
  for (int groups = 1; groups <= shape.max_groups(); ++groups) {
    for (int split = least_split; split <= std::min(kMaxSplit, chunks); ++split) {
      for (const bool half_sm : {false, true}) {
        if (half_sm && !(shape.is_light() && groups <= 2)) continue;
        const int64_t tiles = work.batch * ceil_div(work.m, tokens) * ceil_div(work.n, groups * kGroupRows);
        if (split > least_split && tiles > gpu.clusters[split] * (half_sm ? 2 : 1)) continue;
        found.push_back({Kernel::kWgmma, tokens, groups, split, half_sm, is_exact});
      }
    }
  }
}

}  // namespace

double estimate(const Workload& work, const Algorithm& algorithm, const Gpu& gpu) {
  if (algorithm.kernel == Kernel::kStream) return 0;
  const WgmmaLaunch launch = wgmma_launch(work, algorithm, gpu);
  const double waves = ceil_div(launch.tiles, gpu.clusters[algorithm.split]);
  const double chunks = ceil_div(work.layout().chunks * work.terms, algorithm.split);
  const double per_chunk = std::max({algorithm.groups * 4.0 * std::max(algorithm.tokens, 40), 350.0,
                                     (algorithm.tokens * 256.0 + launch.w_stage_bytes) / 30});
  return (waves * (chunks * per_chunk + 10.0 * algorithm.tokens) +
          (algorithm.split > 1) * (500 + algorithm.tokens * algorithm.groups * 12.0) +
          (algorithm.half_sm ? 3000 : 5000)) /
         1750;
}

std::vector<Algorithm> candidates(const Workload& work, const Gpu& gpu) {
  std::vector<Algorithm> found;
  if (work.can_stream && work.m <= kStreamTokens.back()) {
    found.push_back({Kernel::kStream, work.m <= 8 ? 8 : 16, 2, 1, true});
    if (work.m <= 8 && work.is_prepared) found.push_back({Kernel::kStream, 8, 4, 1, true});
  }
  for (const int tokens : kWgmmaTokens) {
    add_wgmma(work, gpu, tokens, found);
    if (tokens >= work.m) break;
  }
  std::vector<std::pair<double, Algorithm>> timed;
  timed.reserve(found.size());
  for (const Algorithm& algorithm : found) timed.emplace_back(estimate(work, algorithm, gpu), algorithm);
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

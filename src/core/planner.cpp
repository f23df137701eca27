#include "core/planner.h"

#include "core/cost_model.h"
#include "core/enumerate.h"
#include "core/invariance.h"

namespace blockscale {
namespace {

struct Answer {
  Workload work;
  Gpu gpu;
  Algorithm algorithm;
  std::vector<std::pair<std::string, Algorithm>> named{};  ///< empty until a call names an algorithm
};

Answer& answer_for(const Workload& work, const Gpu& gpu) {
  constexpr int kSlotBits = 10;
  thread_local std::vector<Answer> answers(1 << kSlotBits);
  uint64_t hash =
      (static_cast<uint64_t>(work.format) * 4 + static_cast<uint64_t>(work.fp8_x)) * 2 + (work.prepared ? 1 : 0);
  const int64_t options = (work.ending.exists ? 1 : 0) + (work.ending.is_gated ? 2 : 0) +
                          (work.is_batch_invariant ? 4 : 0) + work.ending.block;
  for (const int64_t size : {work.batch, work.m, work.n, work.k, work.expected_rows, options})
    hash = (hash ^ hash >> 32 ^ size) * 0x9E3779B97F4A7C15;
  Answer& answer = answers[hash >> (64 - kSlotBits)];
  if (answer.work != work || answer.gpu != gpu) answer = {work, gpu, candidates(work, gpu).at(0)};
  return answer;
}

}  // namespace

std::vector<Algorithm> candidates(const Workload& work, const Gpu& gpu) {
  std::vector<Algorithm> found = enumerate(work, gpu);
  if (work.is_batch_invariant) {
    const SumOrder order = invariant_order(work, gpu);
    std::erase_if(found, [&](const Algorithm& algorithm) { return SumOrder::of(algorithm) != order; });
  }
  std::vector<std::pair<double, Algorithm>> timed;
  timed.reserve(found.size());
  for (const Algorithm& algorithm : found) timed.emplace_back(CostModel{}.estimate(work, algorithm, gpu), algorithm);
  std::ranges::stable_sort(timed, {}, &std::pair<double, Algorithm>::first);
  std::ranges::transform(timed, found.begin(), &std::pair<double, Algorithm>::second);
  if (gpu.is_hopper()) {
    // There the portable kernel is only for comparison.
    constexpr int kMostPortable = 4;
    const auto portable =
        std::ranges::stable_partition(found, [](const Algorithm& a) { return a.kernel != Kernel::kMma; });
    found.erase(portable.begin() + std::min<int64_t>(kMostPortable, std::ssize(portable)), portable.end());
  }
  return found;
}

Algorithm plan(const Workload& work, const Gpu& gpu) { return answer_for(work, gpu).algorithm; }

std::optional<Algorithm> candidate_named(const Workload& work, const Gpu& gpu, std::string_view name) {
  auto& named = answer_for(work, gpu).named;
  if (named.empty()) {
    for (const Algorithm& algorithm : candidates(work, gpu)) named.emplace_back(algorithm.name(), algorithm);
  }
  const auto found = std::ranges::find(named, name, &std::pair<std::string, Algorithm>::first);
  return found != named.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace blockscale

#include "core/invariance.h"

#include <map>
#include <numeric>

#include "core/cost_model.h"
#include "core/enumerate.h"

namespace blockscale {
namespace {

constexpr std::array<int64_t, 7> kUsualRows = {1, 4, 16, 64, 256, 1024, 4096};

/// What all the calls that must agree have in common.
Workload common_to_batches(const Workload& work) {
  const bool has_fp8_x = work.fp8_x != Fp8Source::kNone;
  return {.format = work.format,
          .x_dtype = work.x_dtype,
          .out_dtype = work.out_dtype,
          .out_order = size_of(work.out_dtype) == 2 ? OutputOrder::kRows : OutputOrder::kNeither,
          .prepared = work.prepared.value_or(has_fp8_x ? Order::k8Bit : Order::k16Bit),
          .terms = work.terms,
          .fp8_x = has_fp8_x ? Fp8Source::kInPlace : Fp8Source::kNone,
          .batch = work.w_matrices,
          .n = work.n,
          .k = work.k,
          .arrangement = work.is_grouped() ? Arrangement::kOffsets : Arrangement::kDense,
          .ending = work.ending.transforms() ? work.ending : EndingKind{},
          .is_batch_invariant = true};
}

/// The call that leaves the fewest orders, as a pass over x and an epilogue both take shared memory. An order that
/// serves one row has a narrowest tile, which serves any number.
Workload most_demanding(Workload work) {
  work.m = work.expected_rows = 1;
  work.stages_x = true;
  if (work.fp8_x != Fp8Source::kNone) work.fp8_x = Fp8Source::kCopied;
  work.ending.exists = true;
  return work;
}

SumOrder best_order(Workload work, const Gpu& gpu) {
  using Times = std::array<double, kUsualRows.size()>;
  std::map<SumOrder, Times> orders;
  Times never;
  never.fill(INFINITY);
  for (const Algorithm& algorithm : enumerate(most_demanding(work), gpu)) orders[SumOrder::of(algorithm)] = never;
  for (size_t i = 0; i < kUsualRows.size(); ++i) {
    work.m = work.expected_rows = kUsualRows[i] * (work.is_grouped() ? kUsualTopK : 1);
    for (const Algorithm& algorithm : enumerate(work, gpu)) {
      if (const auto found = orders.find(SumOrder::of(algorithm)); found != orders.end())
        found->second[i] = std::min(found->second[i], CostModel{}.estimate(work, algorithm, gpu));
    }
  }
  const auto product = [](const auto& entry) {
    return std::reduce(entry.second.begin(), entry.second.end(), 1.0, std::multiplies());
  };
  return std::ranges::min_element(orders, {}, product)->first;
}

}  // namespace

SumOrder invariant_order(const Workload& work, const Gpu& gpu) {
  struct Known {
    Workload work;
    Gpu gpu;
    SumOrder order;
  };
  constexpr size_t kMostKnown = 256;
  thread_local std::vector<Known> known;
  const Workload common = common_to_batches(work);
  for (const Known& entry : known) {
    if (entry.work == common && entry.gpu == gpu) return entry.order;
  }
  if (known.size() == kMostKnown) known.clear();
  return known.emplace_back(Known{common, gpu, best_order(common, gpu)}).order;
}

}  // namespace blockscale

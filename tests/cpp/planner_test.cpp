// Planning is a pure function, so every GPU's plans can be checked without one.
#include "core/planner.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

#include "core/invariance.h"

namespace blockscale {
namespace {

// Other sizes of GPU, with plausible cluster counts.
constexpr Gpu kH100Pcie{90, 114, 233472, {0, 114, 57, 35, 27, 21, 14, 14, 13}};
constexpr Gpu kSmallSlice{90, 16, 233472, {0, 16, 8, 5, 4, 3, 2, 2, 0}};

Workload random_workload(std::mt19937& random) {
  const auto pick = [&](int count) { return static_cast<int>(random() % count); };
  const auto size = [&](int bits) { return int64_t{1} + pick(1 << pick(bits + 1)); };
  Workload work;
  work.format = static_cast<Format>(pick(6));
  work.x_dtype = static_cast<DType>(pick(2));
  work.out_dtype = static_cast<DType>(pick(3));
  work.out_order = work.out_dtype != DType::kFloat32 ? static_cast<OutputOrder>(pick(3)) : OutputOrder::kNeither;
  if (pick(2) == 0) work.prepared = std::nullopt;
  work.has_fp8_boxes = !work.prepared && info(work.format).is_blockwise() && pick(2) == 0;
  if (suits_fp8_cores(work.format)) work.fp8_x = static_cast<Fp8Source>(pick(4));
  work.terms = pick(4) == 0 ? 3 : 1;
  work.stages_x = work.terms > 1 || pick(2) == 0;
  work.can_stream = work.terms == 1 && pick(4) > 0;
  work.batch = size(pick(2) * 8);
  work.m = size(14);
  work.n = size(17);
  work.k = 32 * size(14);
  if (pick(3) == 0) {
    work.arrangement = pick(2) == 0 ? Arrangement::kOffsets : Arrangement::kCounts;
    work.expected_rows = 1 + pick(static_cast<int>(work.m));
    if (work.out_order == OutputOrder::kColumns) work.out_order = OutputOrder::kNeither;
  } else if (pick(8) == 0 && work.has_fp8_boxes) {
    work.arrangement = Arrangement::kAlongK;
    work.fp8_x = Fp8Source::kInPlace;
  }
  if (work.arrangement != Arrangement::kAlongK && pick(3) == 0) {
    const bool is_gated = pick(2) == 0;
    if (pick(2) == 0) work.n = round_up(work.n, kGroupRows);
    work.ending = {true, is_gated, is_gated && work.n % kGroupRows == 0, false, std::array{0, 16, 32, 128}[pick(4)]};
    work.ending.can_be_direct =
        !work.ending.transforms() && !work.is_grouped() && work.out_order == OutputOrder::kRows && pick(2) == 0;
  }
  return work;
}

void expect_launchable(const Workload& work, const Algorithm& algorithm, const Gpu& gpu) {
  EXPECT_EQ(algorithm.ends != Ends::kPlainly, work.ending.exists);
  EXPECT_TRUE(algorithm.ends != Ends::kInPass || work.ending.transforms());
  EXPECT_TRUE(gpu.is_hopper() || algorithm.kernel == Kernel::kMma);
  if (algorithm.kernel == Kernel::kMma) {
    const MmaLaunch launch = mma_launch(work, algorithm, gpu);
    EXPECT_GE(launch.stages, 2);
    EXPECT_LE(launch.shared_bytes, gpu.shared_bytes_per_sm - 1024);
    EXPECT_LE(algorithm.groups * algorithm.ways, kMaxMmaWarps);
    return;
  }
  if (algorithm.kernel == Kernel::kStream) {
    const StreamLaunch launch = stream_launch(work, algorithm, gpu);
    EXPECT_LE(work.m, algorithm.tokens);
    EXPECT_GE(launch.w_stages, 2);
    EXPECT_TRUE(algorithm.split == 1 || launch.passes == 1);
    EXPECT_LE(launch.strips_per_pass * 8, kStreamWarps * 32);
    return;
  }
  const WgmmaLaunch launch = wgmma_launch(work, algorithm, gpu);
  EXPECT_LE(launch.shared_bytes, shared_budget(work, algorithm, gpu));
  EXPECT_GT(gpu.clusters[algorithm.cluster()], 0);
  EXPECT_GE(work.x_chunks(algorithm), algorithm.split * algorithm.ways);
  EXPECT_LE(std::max(launch.x_stages, launch.w_stages), kMaxStages);
  EXPECT_EQ(launch.x_stages % algorithm.ways + launch.w_stages % algorithm.ways, 0);
  EXPECT_TRUE(!launch.exchanges() || !algorithm.is_pair);
  EXPECT_TRUE(!launch.stores_boxes || launch.x_stages > algorithm.groups * WgmmaShape::of(algorithm).lent_stages());
  EXPECT_TRUE(!launch.exchanges() || launch.blocks == launch.tiles * algorithm.split);
}

TEST(Planner, EveryCandidateCanBeLaunched) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the same cases on every run
  for (int i = 0; i < 1500 && !HasFailure(); ++i) {
    const Workload work = random_workload(random);
    for (const Gpu& gpu : {kH100Sxm, kH100Pcie, kSmallSlice, kA100, kRtx3090}) {
      SCOPED_TRACE(testing::Message() << "case " << i << " on " << gpu.sms << " SMs");
      const std::vector<Algorithm> found = candidates(work, gpu);
      ASSERT_FALSE(found.empty());
      EXPECT_EQ(plan(work, gpu).name(), found.front().name());
      EXPECT_EQ(found.front().kernel == Kernel::kMma, !gpu.is_hopper());
      std::set<std::string> names;
      for (const Algorithm& algorithm : found) {
        EXPECT_TRUE(names.insert(algorithm.name()).second) << algorithm.name();
        expect_launchable(work, algorithm, gpu);
      }
    }
  }
}

TEST(Planner, BatchInvariantCallsAddUpKInOneOrder) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): the same cases on every run
  for (int i = 0; i < 400 && !HasFailure(); ++i) {
    Workload work = random_workload(random);
    if (work.arrangement == Arrangement::kAlongK || work.fp8_x == Fp8Source::kFolded) continue;
    work.is_batch_invariant = true;
    work.w_matrices = work.is_grouped() ? work.batch : 1;
    for (const Gpu& gpu : {kH100Sxm, kSmallSlice, kA100, kRtx3090}) {
      std::set<SumOrder> orders;
      for (const int64_t rows : {1, 16, 17, 100, 129, 1000, 70000}) {
        SCOPED_TRACE(testing::Message() << "case " << i << " with " << rows << " rows on " << gpu.sms << " SMs");
        work.m = work.expected_rows = rows;
        work.stages_x = work.terms > 1 || random() % 2 == 0;
        const std::vector<Algorithm> found = candidates(work, gpu);
        ASSERT_FALSE(found.empty());
        for (const Algorithm& algorithm : found) {
          EXPECT_TRUE(algorithm.kernel != Kernel::kStream && !algorithm.folds_w);
          expect_launchable(work, algorithm, gpu);
          orders.insert(SumOrder::of(algorithm));
        }
        EXPECT_EQ(orders.size(), 1);
      }
    }
  }
}

TEST(Planner, TheInvariantOrderLeavesRoomForAPassOverXAndAnEpilogue) {
  Workload work{.format = Format::kMxfp4, .stages_x = true, .terms = 3, .m = 4, .n = 1088, .k = 98304};
  work.is_batch_invariant = true;
  const SumOrder plain = SumOrder::of(plan(work, kH100Sxm));
  work.ending.exists = true;
  ASSERT_FALSE(candidates(work, kH100Sxm).empty());
  EXPECT_EQ(SumOrder::of(plan(work, kH100Sxm)), plain);
}

TEST(Planner, OneTokenStreamsAndManyUseWideTiles) {
  EXPECT_EQ(plan({.m = 1, .n = 4096, .k = 4096}, kH100Sxm).kernel, Kernel::kStream);
  const Algorithm many = plan({.m = 4096, .n = 8192, .k = 8192}, kH100Sxm);
  EXPECT_GE(many.tokens * many.groups, 512);
  EXPECT_EQ(many.split, 1);
}

TEST(Planner, QuantizedActivationsUseTheFp8Cores) {
  const Workload work{.format = Format::kMxfp8,
                      .prepared = Order::k8Bit,
                      .can_stream = false,
                      .stages_x = true,
                      .fp8_x = Fp8Source::kFolded,
                      .m = 4096,
                      .n = 8192,
                      .k = 8192};
  EXPECT_TRUE(plan(work, kH100Sxm).is_fp8());
  EXPECT_FALSE(std::ranges::all_of(candidates(work, kH100Sxm), &Algorithm::is_fp8));
}

TEST(Planner, ExpertsWithMoreRowsGetWiderTiles) {
  const auto tokens_for = [](int64_t rows) {
    return plan({.batch = 128,
                 .m = rows,
                 .n = 5760,
                 .k = 2880,
                 .arrangement = Arrangement::kOffsets,
                 .expected_rows = rows},
                kH100Sxm)
        .tokens;
  };
  EXPECT_EQ(tokens_for(4), 16);
  EXPECT_GE(tokens_for(65536), 128);
}

TEST(Planner, SplitsKWhenThereAreFewTiles) { EXPECT_GT(plan({.m = 64, .n = 512, .k = 16384}, kH100Sxm).split, 3); }

}  // namespace
}  // namespace blockscale

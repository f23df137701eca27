// The tuning file, and how calls follow it.
#include <blockscale/algorithms.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <thread>

#include "core/tuning_file.h"

namespace blockscale {
namespace {

/// Keeps every test of this program away from the user's file.
class OwnCache : public testing::Environment {
 public:
  void SetUp() override { setenv("BLOCKSCALE_CACHE", folder_.c_str(), 1); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

 private:
  std::string folder_ = testing::TempDir() + "blockscale-" + std::to_string(getpid());
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it must be registered before main
[[maybe_unused]] const auto* const kOwnCache = testing::AddGlobalTestEnvironment(new OwnCache);

class Tuning : public testing::Test {
 protected:
  void TearDown() override {
    std::filesystem::remove(tuning_path());
    read_tuning_file();
  }
};

TEST_F(Tuning, ARememberedAlgorithmBecomesTheDefault) {
  // Only the reference, in float64, keeps the 1.
  std::vector<float> x(32, 0);
  x[0] = 0x1p30F;
  x[1] = 1;
  x[16] = -0x1p30F;
  x[17] = 0x1p30F;
  x[18] = -0x1p30F;
  const std::vector<uint8_t> codes(16, 0x22);
  const uint8_t scale = 127;
  float y = 0;
  const View in = View::contiguous(x.data(), DType::kFloat32, {1, 32});
  const View out = View::contiguous(&y, DType::kFloat32, {1, 1});
  const QuantizedTensor w{View::contiguous(codes.data(), DType::kUInt8, {1, 16}),
                          View::contiguous(&scale, DType::kUInt8, {1, 1}), Format::kMxfp4};
  linear(in, w, out);
  EXPECT_NE(y, 1);
  EXPECT_FALSE(survey(in, w, out).candidates.front().is_tuned);

  EXPECT_THROW(remember_algorithm(in, w, out, {.algorithm = "none"}), ValueError);
  EXPECT_THROW(remember_algorithm(in, w, out, {}), ValueError);
  remember_algorithm(in, w, out, {.algorithm = "reference"});
  linear(in, w, out);
  EXPECT_EQ(y, 1);
  EXPECT_EQ(algorithms(in, w, out).front(), "reference");
  EXPECT_TRUE(survey(in, w, out).candidates.front().is_tuned);
  EXPECT_EQ(read_tuning_file().winners, 1);
}

TEST_F(Tuning, WritersLoseNothingAndReadersSeeWholeFiles) {
  constexpr int kWriters = 4;
  constexpr int kEach = 10;
  std::atomic<int> writing = kWriters;
  std::vector<std::jthread> writers;
  writers.reserve(kWriters);
  for (int writer = 0; writer < kWriters; ++writer) {
    writers.emplace_back([&, writer] {
      for (int i = 0; i < kEach; ++i)
        store_winner(tuning_path(), {"1", std::to_string(writer), std::to_string(i)}, "a");
      --writing;
    });
  }
  for (size_t seen = 0; writing > 0; std::this_thread::yield()) {
    const Winners winners = read_winners(tuning_path());
    ASSERT_EQ(winners.complaint, "");
    ASSERT_GE(winners.algorithms.size(), seen);
    seen = winners.algorithms.size();
  }
  EXPECT_EQ(read_winners(tuning_path()).algorithms.size(), kWriters * kEach);
}

Winners read_text(const std::string& text) {
  std::filesystem::create_directories(tuning_path().parent_path());
  std::ofstream(tuning_path()) << text;
  return read_winners(tuning_path());
}

TEST_F(Tuning, BlanksThatEditorsLeaveChangeNothing) {
  const Winners clean = read_text("blockscale tuning 1\n1\tsome cpu\tdense 1\tportable\n");
  ASSERT_EQ(clean.algorithms.size(), 1);
  const Winners edited =
      read_text("\xEF\xBB\xBF\r\nblockscale tuning 1\t\t\t\r\n \r\n 1\t some cpu \tdense 1\tportable \t\r\n\t\t\t");
  EXPECT_EQ(edited.complaint, "");
  EXPECT_EQ(edited.algorithms, clean.algorithms);
}

TEST_F(Tuning, TheFileKeepsToItsLimit) {
  const std::string start = "blockscale tuning 1\n1\t2\t3\t";
  const std::string full = start + std::string((16 << 20) - start.size() - 1, 'a') + "\n";
  EXPECT_EQ(read_text(full + "\n").complaint, "it is larger than 16 MiB");
  EXPECT_EQ(read_text(full).complaint, "");
  EXPECT_THROW(store_winner(tuning_path(), {"1", "2", "4"}, "a"), std::runtime_error);
  EXPECT_EQ(std::filesystem::file_size(tuning_path()), full.size());
}

}  // namespace
}  // namespace blockscale

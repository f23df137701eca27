// The GPU kernels on offer, and the grid and shared memory that each takes for a workload.
#pragma once

#include <string>

#include "core/prepared.h"

namespace blockscale {

constexpr int kMaxSplit = 8;

/// All that planning knows of a GPU.
struct Gpu {
  int capability = 0;  ///< 90 for Hopper
  int sms = 0;
  int shared_bytes_per_sm = 0;
  /// How many clusters of each size run at once with one block an SM. A cluster cannot span two GPCs.
  std::array<int, kMaxSplit + 1> clusters{};

  bool operator==(const Gpu&) const = default;
};

/// All that planning knows of a call.
struct Workload {
  Format format = Format::kNvfp4;
  DType x_dtype = DType::kBFloat16;  ///< as the kernel reads it
  DType out_dtype = DType::kBFloat16;
  bool can_store_boxes = true;  ///< whether the output is 16-bit with aligned rows, and x has no tensor scale
  bool is_prepared = true;
  bool can_stream = true;  ///< whether the streaming kernel can read both operands
  int terms = 1;           ///< how many bf16 values each value of x was split into
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;

  PreparedLayout layout() const { return PreparedLayout::of(format, n, k); }
  bool operator==(const Workload&) const = default;
};

enum class Kernel : uint8_t { kStream, kWgmma };

/// Rows of x are called tokens, to tell them from the rows of w, which are the columns of the output.
struct Algorithm {
  Kernel kernel = Kernel::kStream;
  int tokens = 0;         ///< in a tile
  int groups = 0;         ///< warpgroups that multiply; for wgmma each takes 64 rows of w
  int split = 1;          ///< blocks of a cluster that share a tile along K
  bool half_sm = false;   ///< leaves room for a second block on the SM, of this call or of the next
  bool is_exact = false;  ///< adds up each 32 columns in fp32, for a K too long for the tensor cores' own sums
  int knob[4] = {};
  unsigned long long* trace = nullptr;

  std::string name() const;
};

constexpr int kGroupThreads = 128;
constexpr int kGroupRows = 64;
constexpr int kMaxGroups = 4;

inline constexpr std::array kStreamTokens = {8, 16};
inline constexpr std::array kWgmmaTokens = {16, 32, 48, 64, 96, 128, 160, 192, 224, 256};

/// What follows from the tokens in a wgmma tile. A thread holds `tokens / 2` sums.
struct WgmmaShape {
  int tokens;

  /// Sums, two sets of fragments and addresses must fit 112 registers with four groups, and 160 with three.
  constexpr int max_groups() const { return tokens <= 128 ? 4 : tokens <= 192 ? 3 : 2; }
  /// These tiles fit 96 registers, so two blocks of two groups and a loading warp fit an SM.
  constexpr bool is_light() const { return tokens <= 64; }
  constexpr int loader_threads() const { return is_light() ? 64 : kGroupThreads; }
  /// Columns of x in a stage: one or two slabs of 64, which is the width of the 128-byte swizzle.
  constexpr int x_stage_cols() const { return is_light() ? 128 : 64; }
  constexpr int x_stage_bytes() const { return tokens * x_stage_cols() * 2; }
};

constexpr int kMaxStages = 16;

/// How a block paces the loading of its weights, in stages of its ring.
struct Pacing {
  /// Enough to keep the memory busy. More only lengthens the queues that x, the output and the signal that a kernel
  /// has ended all wait in.
  int in_flight;
  /// The next kernel is let in when this many are left to request, so that its first loads follow the last of these.
  int lead;
};

constexpr int kWgmmaHeaderBytes = 3072;

struct WgmmaLaunch {
  int col_tiles;
  int token_tiles;
  int64_t tiles;
  int64_t blocks;
  bool stores_boxes;  ///< the output leaves by TMA, and a block may take several tiles
  int x_stages;
  int w_stages;
  int w_stage_bytes;
  Pacing pacing;
  int shared_bytes;
};
WgmmaLaunch wgmma_launch(const Workload& work, const Algorithm& algorithm, const Gpu& gpu);

constexpr int kStreamHeaderBytes = 640;

/// What follows from the warps that multiply in the streaming kernel. Each takes one atom of a stage.
struct StreamShape {
  int warps;

  /// Bytes between tokens in a stage of x, and between rows of standard scales. The 16 spreads them over the banks.
  constexpr int x_pitch() const { return warps * kAtomCols * 2 + 16; }
  constexpr int scale_pitch() const { return warps * 8 + 16; }
};

struct StreamLaunch {
  int blocks_per_matrix;
  int strips_per_pass;
  int x_stages;
  int w_stages;
  int w_stage_bytes;
  Pacing pacing;
  int shared_bytes;
};
StreamLaunch stream_launch(const Workload& work, const Algorithm& algorithm, const Gpu& gpu);

}  // namespace blockscale

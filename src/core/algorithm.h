// The GPU kernels on offer, and the grid and shared memory that each takes for a workload.
#pragma once

#include <string>

#include "core/folded.h"

namespace blockscale {

constexpr int kMaxSplit = 8;

/// All that planning knows of a GPU.
struct Gpu {
  int capability = 0;  ///< 90 for Hopper
  int sms = 0;
  int shared_bytes_per_sm = 0;
  /// How many clusters of each size run at once with one block an SM. A cluster cannot span two GPCs.
  std::array<int, kMaxSplit + 1> clusters{};

  /// The others have only the portable kernel, and no clusters or dependent launch.
  bool is_hopper() const { return capability == 90; }
  bool operator==(const Gpu&) const = default;
};

/// The GPU that the cost model was fitted on.
inline constexpr Gpu kH100Sxm{90, 132, 233472, {0, 132, 66, 39, 30, 22, 17, 15, 15}};

inline constexpr Gpu kA100{80, 108, 167936, {0, 108}};
inline constexpr Gpu kRtx3090{86, 82, 102400, {0, 82}};

enum class Kernel : uint8_t { kStream, kWgmma, kWgmma8, kMma };

/// Where an `Ending` runs. A plain dense wgmma kernel applies a `UsualEpilogue` directly, to its registers.
enum class Ends : uint8_t { kPlainly, kDirectly, kFused, kInPass };

/// Rows of x are called tokens, to tell them from the rows of w, which are the columns of the output.
struct Algorithm {
  Kernel kernel = Kernel::kStream;
  int tokens = 0;           ///< in a tile
  int groups = 0;           ///< for wgmma, the rows of w in a tile, in groups of 64; for mma, in warps of 32
  int ways = 1;             ///< warps that share the same rows, and take its chunks in turn
  int split = 1;            ///< blocks of a cluster that share a tile along K
  bool half_sm = false;     ///< leaves room for a second block on the SM, of this call or of the next
  bool is_exact = false;    ///< adds up each 32 columns in fp32, for a K too long for the tensor cores' own sums
  bool is_pair = false;     ///< two blocks take the same tokens, and each loads half of them for both
  bool is_swapped = false;  ///< w takes the place of the tokens, where a scale that 128 rows share costs least

  bool folds_w = false;  ///< a pass folds w as one does x, so that the kernel need not decode it
  Ends ends = Ends::kPlainly;

  bool is_fp8() const { return kernel == Kernel::kWgmma8; }
  int rows() const;  ///< of w in a block's tile
  int cluster() const { return is_pair ? 2 : split; }
  /// The most rows of a group that a cluster takes.
  int group_tile_rows() const;
  std::string name() const;
};

/// Which axis of a 16-bit output is contiguous and aligned, so that TMA can store it.
enum class OutputOrder : uint8_t { kNeither, kRows, kColumns };

/// How the FP8 tensor cores would get x.
enum class Fp8Source : uint8_t {
  kNone,
  kInPlace,  ///< blockwise FP8
  kCopied,   ///< blockwise FP8, which is first quantized or copied
  kFolded,
};

/// All that planning knows of an `Ending`.
struct EndingKind {
  bool exists = false;
  bool is_gated = false;
  bool can_pair_rows = false;  ///< whether a tile can load the same rows of both halves of w
  bool can_be_direct = false;
  int block = 0;  ///< the columns that share a scale of a quantized result

  bool transforms() const { return is_gated || block > 0; }
  bool operator==(const EndingKind&) const = default;
};

/// All that planning knows of a call.
struct Workload {
  Format format = Format::kNvfp4;
  DType x_dtype = DType::kBFloat16;  ///< as the 16-bit kernels read it
  DType out_dtype = DType::kBFloat16;
  OutputOrder out_order = OutputOrder::kRows;
  std::optional<Order> prepared = Order::k16Bit;
  bool can_stream = true;      ///< whether the streaming kernel can read w, and x in one term
  bool has_fp8_boxes = false;  ///< whether w is standard blockwise FP8 that the FP8 kernel can read
  bool stages_x = false;       ///< whether the 16-bit kernels need x converted
  int terms = 1;               ///< how many bf16 values each value of x is then split into
  Fp8Source fp8_x = Fp8Source::kNone;
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  /// With groups of rows, each is a matrix of the batch, and `m` is the most rows that it can have.
  Arrangement arrangement = Arrangement::kDense;
  int64_t expected_rows = 0;  ///< in all the groups together
  EndingKind ending{};

  bool is_batch_invariant = false;
  int64_t w_matrices = 1;          ///< unlike `batch`, it cannot grow with x
  bool has_tensor_scales = false;  ///< a swapped tile applies those of x and w in the other order

  bool is_grouped() const { return arrangement != Arrangement::kDense; }
  bool has_row_groups() const { return is_grouped() && arrangement != Arrangement::kAlongK; }

  /// In which an algorithm reads w.
  PreparedLayout layout(const Algorithm& algorithm) const {
    return PreparedLayout::of(
        format, n, k,
        algorithm.is_fp8() && (suits_fp8_cores(format) || algorithm.folds_w) ? Order::k8Bit : Order::k16Bit);
  }
  bool reads_prepared(const Algorithm& algorithm) const {
    return !algorithm.folds_w && prepared == layout(algorithm).order;
  }
  bool reads_standard(const Algorithm& algorithm) const {
    return !prepared && (algorithm.is_fp8() ? has_fp8_boxes : algorithm.kernel == Kernel::kStream);
  }
  bool converts_x(const Algorithm& algorithm) const {
    return algorithm.is_fp8() ? fp8_x != Fp8Source::kInPlace : stages_x;
  }
  bool converts_w(const Algorithm& algorithm) const { return !reads_prepared(algorithm) && !reads_standard(algorithm); }

  /// Chunks of x that a wgmma kernel goes through.
  int x_chunks(const Algorithm& algorithm) const { return layout(algorithm).chunks * (algorithm.is_fp8() ? 1 : terms); }

  /// As the kernel of an algorithm sees it.
  Workload seen_by(const Algorithm& algorithm) const;

  bool operator==(const Workload&) const = default;
};

constexpr int kGroupThreads = 128;
constexpr int kGroupRows = 64;
constexpr int kMaxGroups = 4;

inline constexpr std::array kStreamTokens = {8, 16};
inline constexpr std::array kWgmmaTokens = {16, 32, 48, 64, 96, 128, 160, 176, 192, 224, 256};

inline constexpr std::array kWgmma8Tokens = {16, 32, 48, 64, 96, 128, 160, 192, 224, 256};

/// With an ending, for either type.
inline constexpr std::array kFusedTokens = {16, 32, 64, 128, 192, 256};

inline constexpr std::array kSwappedFusedTokens = {256};

/// A tile of a group has up to this many tokens, and a main loop for each `width_step` up to that.
inline constexpr std::array kGroupedTokens = {16, 64, 128, 192};
/// For groups whose tiles always have all their tokens: swapped ones, and those along K.
inline constexpr std::array kWholeGroupedTokens = {128, 192, 256};

/// What differs between the tiles of a wgmma kernel with groups.
enum class Ragged : uint8_t { kNothing, kTokens, kRows, kChunks };

constexpr int kLeastTokensToFoldWeights = 128;

/// What follows from the tokens in a wgmma tile. A thread holds `tokens / 2` sums. With FP8 it also holds those of the
/// current chunk, for one part of the tokens.
struct WgmmaShape {
  int tokens;
  bool is_fp8 = false;
  Ragged ragged = Ragged::kNothing;
  bool is_fused = false;

  static constexpr WgmmaShape of(const Algorithm& algorithm, Arrangement arrangement = Arrangement::kDense) {
    return {algorithm.tokens, algorithm.kernel == Kernel::kWgmma8,
            arrangement == Arrangement::kDense    ? Ragged::kNothing
            : arrangement == Arrangement::kAlongK ? Ragged::kChunks
            : algorithm.is_swapped                ? Ragged::kRows
                                                  : Ragged::kTokens,
            algorithm.ends == Ends::kFused};
  }

  constexpr int width_step() const { return is_light() ? 16 : 32; }
  /// With groups it also has a list of tiles.
  constexpr int header_bytes() const { return ragged == Ragged::kNothing ? 4096 : 7168; }

  /// Sums, fragments and addresses must fit 112 registers with four groups, and 160 with three.
  constexpr int max_groups() const { return tokens <= (is_fp8 ? 64 : 128) ? 4 : tokens <= (is_fp8 ? 96 : 192) ? 3 : 2; }

  /// Of the tokens in an FP8 tile, which are multiplied one after the other.
  constexpr int parts(bool decodes) const { return tokens > 192 || (tokens == 64 && decodes) ? 2 : 1; }
  /// Light tiles need no registers from a loading warpgroup, and can share an SM with a second block.
  constexpr bool is_light() const { return tokens <= 64; }
  /// Two blocks leave a thread 56 registers with four warpgroups each, and 96 with two.
  constexpr int max_groups_in_half_sm() const { return tokens == 16 && !is_fused ? 4 : is_light() ? 2 : 0; }
  /// Whether two groups with fp32 scales issue their MMAs in turn. Narrow tiles would then wait for decoding.
  constexpr bool takes_turns() const { return tokens >= 160; }
  /// Whether x and w share their barriers, which saves instructions where a wide FP8 tile has none to spare.
  constexpr bool has_one_ring() const { return is_fp8 && !is_light(); }
  /// Whether the threads of a fused tile have the registers for half their sums while they finish the rest.
  constexpr bool keeps_half() const { return max_groups() == 2; }
  /// To each group, for its output.
  constexpr int lent_stages() const {
    return is_fused && !keeps_half() && x_stage_bytes() < tokens * kGroupRows * 4 ? 2 : 1;
  }
  constexpr int loader_threads() const { return is_light() ? 64 : kGroupThreads; }
  /// Columns of x in a stage: one or two slabs of 128 bytes, which is the width of the swizzle.
  constexpr int x_stage_cols() const { return is_light() || is_fp8 ? 128 : 64; }
  constexpr int x_stage_bytes() const { return tokens * x_stage_cols() * (is_fp8 ? 1 : 2); }
  constexpr int record_bytes() const { return is_fp8 ? ScaleRecord::bytes(tokens) : 0; }
  /// The tokens in each box of an output whose columns are contiguous; zero if the tile cannot store such boxes.
  constexpr int column_box_tokens() const { return is_light() || tokens % 32 != 0 ? 0 : tokens % 64 == 0 ? 64 : 32; }
};

/// The shared memory that a block may take. The system keeps 1 KB for each.
int shared_budget(const Workload& work, const Algorithm& algorithm, const Gpu& gpu);

constexpr int kMaxStages = 16;

struct WgmmaLaunch {
  int col_tiles;    ///< here a tile is what a cluster takes
  int token_tiles;  ///< on the axis of a group's rows, these two are what is expected
  int64_t tiles;    ///< the most that there can be
  int64_t blocks;
  bool stores_boxes;   ///< the output leaves by lent stages, and a block may take several tiles
  bool stores_floats;  ///< the same, but an fp32 output leaves straight from the registers
  int x_stages;
  int w_stages;
  int w_stage_bytes;
  int atom_bytes;  ///< from one warp's codes to the next
  int in_flight;   ///< stages of w
  int lead;        ///< the next kernel is let in when this many stages of w are left to request
  int shared_bytes;

  BLOCKSCALE_HD bool exchanges() const { return !stores_boxes && !stores_floats; }
};
WgmmaLaunch wgmma_launch(const Workload& work, const Algorithm& algorithm, const Gpu& gpu);

constexpr int kStreamHeaderBytes = 640;

constexpr int kStreamWarps = 8;

/// What follows from the operands of the streaming kernel.
struct StreamShape {
  int tokens;
  int code_bits;
  bool is_fp16;

  /// Atoms that a warp takes from a stage. A second one fills the waits of the first, which matters for FP4, but its
  /// x takes 16 more registers for each 8 tokens and term.
  constexpr int depth() const { return code_bits == 4 && tokens == 8 && !is_fp16 ? 2 : 1; }
  constexpr int stage_atoms() const { return kStreamWarps * depth(); }
  /// Bytes between tokens in a stage of x. A bulk copy is much slower to an address that is not a multiple of 128.
  constexpr int x_pitch() const { return stage_atoms() * kAtomCols * 2; }
  /// Bytes between rows of standard scales. The 16 spreads them over the banks.
  constexpr int scale_pitch() const { return stage_atoms() * 8 + 16; }
};

/// A block's share of K is whole rounds of its warps.
struct StreamLaunch {
  int clusters_per_matrix;
  int chunks_per_block;
  int passes;
  int strips_per_pass;
  int x_stages;
  int w_stages;
  int w_stage_bytes;
  int in_flight;  ///< stages of w
  int shared_bytes;
};
StreamLaunch stream_launch(const Workload& work, const Algorithm& algorithm, const Gpu& gpu);

/// The tensor cores cut each product off 25 bits below the running sum, so a sum of K terms can lose K times 2^-25
/// of itself. Up to these lengths that stays within the contract for fp32, and within the rounding of a 16-bit output.
constexpr int64_t longest_sum(DType out_dtype) {
  return out_dtype == DType::kFloat32 ? 4096 : out_dtype == DType::kFloat16 ? 16384 : 65536;
}

inline constexpr std::array kMmaTokens = {16, 32, 64, 128};
constexpr int kMmaWarpStrips = 2;
constexpr int kMmaWarpRows = kMmaWarpStrips * kStripRows;
constexpr int kMaxMmaWarps = 8;
constexpr int kMaxMmaStages = 6;
/// Wider tiles have too many registers for two blocks of all the warps to share an SM.
constexpr int kMostHalfSmMmaTokens = 32;

/// Tokens whose MMAs are interleaved. A tile skips those runs that it lacks.
constexpr int mma_run(int tokens) { return tokens == 16 ? 8 : tokens == 32 ? 16 : 32; }

struct MmaLaunch {
  int col_tiles;
  int token_tiles;
  int64_t tiles;  ///< the most that there can be
  int stages;     ///< of each way; it cannot run with fewer than two
  int x_bytes;    ///< of a stage
  int stage_bytes;
  int shared_bytes;
  bool may_fold;  ///< whether the tensor cores may keep a way's whole sum
};
MmaLaunch mma_launch(const Workload& work, const Algorithm& algorithm, const Gpu& gpu);

}  // namespace blockscale

// What the 16-bit and the FP8 main loops of the wgmma kernel share.
#pragma once

#include <cute/arch/mma_sm90.hpp>

#include "cuda/codec.cuh"
#include "cuda/sm90/async.cuh"

namespace blockscale::gpu {

/// Named barriers. The first two are for `GroupTurns`.
constexpr int kExchangeBarrier = 2;
constexpr int kJoinBarrier = 3;
constexpr int kTokenScalesBarrier = 4;
constexpr int kListBarrier = 5;
constexpr int kFirstGateBarrier = 6;  ///< one for each warpgroup

/// How finely the FP8 loop scales the sums of a chunk of x. With `kAsRecorded`, each `ScaleRecord` says.
enum class Scaling : uint8_t { kByGroup, kByToken, kAsRecorded };

/// `Shape` sets the warps and the shared memory. A main loop multiplies the first `Width` of its tokens.
template <class Encoding, WgmmaShape Shape, int Width>
struct TileConfig {
  using E = Encoding;
  static constexpr WgmmaShape kShape = Shape;
  static constexpr int kTokens = Width;
  static constexpr int kSums = kTokens / 2;
  static constexpr bool kIsFp8 = Shape.is_fp8;
  static constexpr Ragged kRagged = Shape.ragged;
  static constexpr bool kIsGrouped = kRagged != Ragged::kNothing;
  static constexpr bool kIsFused = Shape.is_fused;
  /// Whether it has the gate of `moe`, which takes 16-bit values and needs no `Ending`.
  static constexpr bool kGatesExperts = !kIsFused && kRagged == Ragged::kTokens && !(kIsFp8 && E::kIsBlockwise);
  static constexpr bool kMayGate = kIsFused || kGatesExperts;
  static constexpr bool kMayEndDirectly = !kIsFused && !kIsGrouped;
  static constexpr bool kEndsSwapped = false;
  static constexpr bool kIsLight = Shape.is_light();
  static constexpr bool kHasOneRing = Shape.has_one_ring();
  /// In the FP8 loop every lane releases a stage. That costs nothing there, and racecheck can follow it.
  static constexpr int kWarpArrivals = kIsFp8 ? 32 : 1;
  static constexpr int kLoaderThreads = Shape.loader_threads();
  static constexpr int kMaxThreads = Shape.max_groups() * kGroupThreads + kLoaderThreads;

  static constexpr int kBlocksPerSm = Shape.max_groups_in_half_sm() == Shape.max_groups() ? 2 : 1;

  /// What the loading warpgroup gives up, the others share.
  static constexpr bool kIsTight = kIsFp8 && !E::kIsBlockwise && (Shape.tokens == 192 || Shape.tokens == 256);
  static constexpr int kLoaderRegisters = Shape.max_groups() > 2 ? 32 : kIsTight ? 24 : 40;
  static constexpr int kMathRegisters = Shape.max_groups() == 2   ? (kIsTight ? 240 : 232)
                                        : Shape.max_groups() == 3 ? 160
                                                                  : 112;

  /// A slab is 128 bytes of each token.
  static constexpr int kSlabCols = kIsFp8 ? 128 : 64;
  static constexpr int kSlabBytes = Shape.tokens * 128;
  static constexpr int kXStageBytes = Shape.x_stage_bytes();
  static constexpr int kRecordBytes = Shape.record_bytes();
};

/// Where the FP8 loop finds the scales of a warp's rows of w.
struct RowScales {
  int start;      ///< from the codes that it reads to the scales of some rows
  int rows;       ///< how many those are
  int first_row;  ///< the warp's, among them
};

/// A warp's share of a tile.
template <int Tokens>
struct TileSums {
  /// Sum 4i + 2h + j is of token 8i + 2t + j and row g + 8h.
  float sums[Tokens / 2] = {};
  /// What the sums of the top and the bottom row must still be multiplied by.
  float2 factor{1, 1};

  __device__ __forceinline__ float scaled(int i) const { return sums[i] * (i / 2 % 2 == 0 ? factor.x : factor.y); }

  template <int Fewer>
  __device__ __forceinline__ void take(const TileSums<Fewer>& other) {
#pragma unroll
    for (int i = 0; i < Fewer / 2; ++i) sums[i] = other.scaled(i);
  }

  __device__ __forceinline__ void apply_factor() {
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) sums[i] = scaled(i);
    factor = {1, 1};
  }
};

/// Two groups that share the tensor cores evenly reach the end of a chunk together, and leave them idle while both
/// rescale. Issuing whole chunks in turn hides the rescaling of one under the MMAs of the other.
template <bool Pays>
struct GroupTurns {
  int group;
  bool are_taken;

  /// Once for each kernel. The first turn is the first group's.
  __device__ void start() const {
    if (group == 1) pass();
  }
  __device__ void wait() const {
    if (Pays && are_taken) cutlass::arch::NamedBarrier::sync(2 * kGroupThreads, group);
  }
  __device__ void pass() const {
    if (Pays && are_taken) cutlass::arch::NamedBarrier::arrive(2 * kGroupThreads, group ^ 1);
  }
};

template <class A, class B, int Tokens, int Cols>
using RegisterMma =
    decltype(cute::SM90::GMMA::rs_op_selector<A, B, float,
                                              cute::Shape<cute::_64, cute::Int<Tokens>, cute::Int<Cols>>>());

template <class A, class B, int Tokens, int Cols>
using SharedMma =
    decltype(cute::SM90::GMMA::ss_op_selector<A, B, float,
                                              cute::Shape<cute::_64, cute::Int<Tokens>, cute::Int<Cols>>>());

__device__ inline uint32_t slab_start(const uint8_t* stage) {
  return (cute::cast_smem_ptr_to_uint(stage) & 0x3FFFF) / 16;
}

/// K-major with the 128-byte swizzle: 1024 bytes from eight tokens to the next eight.
__device__ inline uint64_t slab_descriptor(uint32_t start, int offset) {
  constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32;
  return kLayout | (start + offset / 16);
}

/// `a` is a `Fragment` or a descriptor.
template <class Mma, class A, int Count>
__device__ __forceinline__ void issue(const A& a, uint64_t b, float (&sums)[Count], bool adds = true) {
  static_assert(sizeof(typename Mma::CRegisters) == sizeof sums);
  [&]<size_t... I>(std::index_sequence<I...>) {
    const auto keeps = static_cast<cute::SM90::GMMA::ScaleOut>(adds);
    if constexpr (std::is_same_v<A, Fragment>) {
      Mma::fma(a.reg[0], a.reg[1], a.reg[2], a.reg[3], b, sums[I]..., keeps);
    } else {
      Mma::fma(a, b, sums[I]..., keeps);
    }
  }(std::make_index_sequence<Count>());
}

template <int Count>
__device__ __forceinline__ void finish_mmas(float (&sums)[Count]) {
  cute::warpgroup_wait<0>();
#pragma unroll
  for (float& sum : sums) cute::warpgroup_fence_operand(sum);
}

}  // namespace blockscale::gpu

// How a warp of the FP8 main loop reads the rings.
#pragma once

#include "cuda/codec_fp8.cuh"
#include "cuda/sm90/wgmma_tile.cuh"

namespace blockscale::gpu {

/// Keeps the compiler from moving the decoding between the MMAs' fence and the MMAs.
__device__ inline Fragment in_registers(Fragment fragment) {
#pragma unroll
  for (uint32_t& reg : fragment.reg) cute::warpgroup_fence_operand(reg);
  return fragment;
}

/// The warp's place in the rings, and what it has read of the chunk there.
template <class Config>
struct Fp8Cursor {
  using E = typename Config::E;
  using Decode = typename Config::Decode;
  static constexpr int kBlocks = 4;
  static constexpr bool kIsFolded = std::is_same_v<E, Folded>;
  static constexpr bool kIsLowered = std::is_same_v<E, Mxfp8>;
  static constexpr bool kIsRecorded = Config::kScaling == Scaling::kAsRecorded;
  static constexpr int kBlocksPerLoad = 8 / E::kBits;

  /// The descriptors of a chunk's operands in shared memory.
  struct Slabs {
    uint32_t w;
    uint32_t x;

    __device__ void multiply(const Fragment& a, int part, int block, float (&sums)[Config::kPartTokens / 2],
                             bool adds) const {
      const uint64_t b = slab_descriptor(x, part * Config::kPartTokens * 128 + 32 * block);
      if constexpr (Config::kDecodes) {
        issue<typename Config::Mma>(a, b, sums, adds);
      } else {
        issue<typename Config::Mma>(slab_descriptor(w, 32 * block), b, sums, adds);
      }
    }
  };

  struct Stages {
    int w;
    int x;
  };

  Ring& w;
  Ring& x;
  int left;  ///< chunks
  const uint8_t* records;
  RowScales w_scales;
  uint32_t tops;
  /// Whether the matrix has strip `lane / 8` of the warpgroup. If not, that atom is the next matrix's or is unwritten,
  /// and must not choose the loop, on which the bits depend.
  bool has_guards;

  int cell_offset;
  int scale_offset;
  int token_offset;

  Slabs slabs;
  Decode decode{{}, 0};
  float2 groups;
  uint32_t guard = 0;  ///< nonzero in some lane if the warpgroup must scale w by block
  bool wraps = false;

  __device__ Fp8Cursor(Ring& w, Ring& x, int chunks, const uint8_t* records, RowScales w_scales, uint32_t tops,
                       bool has_guards)
      : w(w), x(x), left(chunks), records(records), w_scales(w_scales), tops(tops), has_guards(has_guards) {
    const int lane = threadIdx.x % 32;
    // ldmatrix takes the address of one cell from each lane.
    cell_offset = pinned(E::kBits == 4 ? Atom<E>::cell_offset(lane / 8, 0, lane % 8)
                                       : Atom<E>::cell_offset(Order::k8Bit, lane / 16, lane / 8 % 2, lane % 8));
    token_offset = ScaleRecord::kFirstBlock + lane % 4 * 16;
    if (Config::kScaling == Scaling::kByToken) token_offset = pinned(token_offset);
    scale_offset = pinned(w_scales.start +
                          (kIsFolded     ? ScaleRecord::kFirstBlock + ScaleRecord::offset(w_scales.first_row + lane / 4)
                           : E::kIsNvfp4 ? 2 * lane
                                         : 4 * w_scales.first_row + (lane & -4)));
  }

  __device__ const uint8_t* record() const { return records + x.position.stage * Config::kRecordBytes; }

  __device__ const uint8_t* atoms() const {
    return w.data + (Config::kHasOneRing ? x : w).position.stage * w.stage_bytes;
  }
  __device__ float least_group() const { return fminf(groups.x, groups.y); }

  /// Moves on once the chunk's MMAs are issued, and returns the stages that they still need.
  __device__ Stages advance() {
    --left;
    Stages held{Config::kHasOneRing ? -1 : w.advance(), x.advance()};
    if (Config::kDecodes && !Config::kHasOneRing) w.release_by_lane_if(true, held.w);
    return held;
  }

  /// Once the load that `loaded` comes from has returned.
  __device__ void release(Stages held, uint32_t loaded) const {
    if (!Config::kDecodes && !Config::kHasOneRing) w.release_by_lane_if(true, held.w);
    const int stage = held.x + (loaded & x.unknown_zero());
    x.release_by_lane_if(!Config::kRotates || held.x >= 0, stage);
  }

  __device__ Decode load_scales(int offset = 0) const {
    const uint8_t* top = atoms() + scale_offset + offset;
    return {E::kIsNvfp4
                ? RawScales{load_as<uint16_t>(top), load_as<uint16_t>(top + 64)}
                : RawScales{load_as<uint32_t>(top), load_as<uint32_t>(top + (kIsFolded ? ScaleRecord::offset(8) : 32))},
            tops};
  }

  /// Waits for the chunk, and reads its scales.
  __device__ void open() {
    Config::kHasOneRing ? x.wait_until_full() : wait_until_full(w, x);
    slabs = {slab_start(atoms()), slab_start(x.stage())};
    decode = load_scales();
    if constexpr (kIsRecorded) groups = load_as<float2>(record());
    if constexpr (kIsFolded) {
      const auto common = load_as<float2>(atoms() + w_scales.start);
      guard = fminf(common.x, common.y) < ScaleRecord::kByToken;
    } else if constexpr (kIsLowered) {
      // Between them the lanes read those of all four atoms of the warpgroup.
      constexpr int kAtomBytes = Atom<E>::kGuardOffset + kGuardBytes;
      const int atoms_away = threadIdx.x / 8 % 4 - threadIdx.x / 32 % 4;
      const auto guards =
          load_as<uint32_t>(atoms() + atoms_away * kAtomBytes + Atom<E>::kGuardOffset + threadIdx.x % 8 * 4);
      guard = has_guards ? guards & lowering::kBare : 0;
      wraps = __any_sync(~0U, atoms_away == 0 && (guards & lowering::kWraps * lowering::kEachByte) != 0);
    }
  }

  /// As far as this lane can see.
  template <Scaling Way>
  __device__ bool is_scaled() const {
    if (!kIsRecorded) return guard == 0;
    return guard == 0 && (Way == Scaling::kByGroup ? least_group() > 0 : least_group() == ScaleRecord::kByToken);
  }

  __device__ const uint8_t* cells(int block) const {
    return atoms() + (E::kBits == 4 ? cell_offset + block * 256 : cell_offset ^ block * 32);
  }

  __device__ void decode_blocks(Fragment (&to)[kBlocks]) const {
    BlockWords<E> blocks[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; block += kBlocksPerLoad) {
      const Words words = load_matrices(cells(block));
#pragma unroll
      for (int i = 0; i < 4; ++i) blocks[block + i * kBlocksPerLoad / 4].word[i % (4 / kBlocksPerLoad)] = words.word[i];
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) to[block] = decode.folded(blocks[block], block);
    if constexpr (kIsLowered) {
      if (wraps) [[unlikely]] {
        const Decode again = load_scales();
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) again.clear_wrapped(to[block], block);
      }
    }
#pragma unroll
    for (Fragment& fragment : to) fragment = in_registers(fragment);
  }

  __device__ BlockWords<E> load_block(int block) const {
    const Words words = load_matrices(cells(block & -kBlocksPerLoad));
    if constexpr (E::kBits == 8) {
      return bits_as<BlockWords<E>>(words);
    } else {
      return {block % 2 == 0 ? words.word[0] : words.word[2], block % 2 == 0 ? words.word[1] : words.word[3]};
    }
  }
};

}  // namespace blockscale::gpu

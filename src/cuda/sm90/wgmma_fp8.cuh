// The FP8 main loop of the wgmma kernel.
//
// The FP8 tensor cores keep only about 13 bits of a sum, so each chunk is summed afresh, then scaled and added to the
// totals in fp32. Wide tiles do that for half their tokens at a time, with the same fragments. Meanwhile the other
// warpgroups have the tensor cores.
#pragma once

#include "cuda/codec_fp8.cuh"
#include "cuda/sm90/wgmma_tile.cuh"

#ifndef BATCH
#define BATCH 1
#endif

namespace blockscale::gpu {

template <class Config>
class Fp8WarpTile;

template <class Encoding, int Tokens>
struct Fp8Config : TileConfig<Encoding, WgmmaShape{Tokens, true}> {
  using Tile = Fp8WarpTile<Fp8Config>;
  using Decode = Fp8Codec<Encoding>;
  static constexpr bool kTakesTurns = WgmmaShape{Tokens}.takes_turns();
  static constexpr int kParts = WgmmaShape{Tokens, true}.parts();
  static constexpr int kPartTokens = Tokens / kParts;

  static constexpr bool kHasRowTops = Encoding::kBits == 4;
  static constexpr int kFixedTop = 0;
  static constexpr bool kReadsStates = !Encoding::kIsBlockwise;
  static constexpr bool kHasWideRows = std::is_same_v<Encoding, Mxfp4>;

  /// Blocks decoded and issued together. The tensor cores run one batch while the warp decodes the next.
  static constexpr int kBatchBlocks = Encoding::kIsBlockwise || Tokens <= 64 ? 4 : BATCH;

  using Operand =
      std::conditional_t<std::is_same_v<typename Decode::Operand, E4M3>, cute::float_e4m3_t, cute::float_e5m2_t>;
  using Mma = RegisterMma<Operand, cute::float_e4m3_t, kPartTokens, 32>;
};

/// The coarsest way in which a `ScaleRecord` gives the scales of a chunk of x.
enum class Scaling : int { kByGroup, kByToken, kByBlock, kAsRecorded };

/// Where a warp finds the scales of a chunk.
struct Fp8Scales {
  const uint8_t* records;  ///< one for each stage of x
  int w_offset;            ///< from the warp's codes to the scale of its first row
  int w_bytes;             ///< after which the scales of its rows repeat
  Scaling x_scaling;
};

template <class Config>
class Fp8WarpTile : public TileSums<Config::kTokens> {
 public:
  using E = typename Config::E;
  using Decode = typename Config::Decode;
  using Turns = GroupTurns<Config::kTakesTurns>;

  /// `is_wide` says that some row of the warpgroup cannot be folded.
  __device__ void multiply(Ring& w, Ring& x, int chunks, const Fp8Scales& scales, uint32_t tops, bool is_wide,
                           Turns turns) {
    const Reader reader(scales, is_wide);
    Scaling next = reader.wait(w, x);
    Loaded loaded = reader.load(w.stage());
    int x_in_use = -1;
#pragma unroll 1
    for (int left = chunks - 1; left >= 0; --left) {
      const Decode decode(loaded.scales, tops);
      const uint32_t slab = cute::cast_smem_ptr_to_uint(x.stage());
      const uint8_t* record = reader.record(x);
      const Scaling scaling = next;
      const int x_before = x_in_use;
      x_in_use = x.advance();
      float partial[kPartSums];

      if (scaling == Scaling::kByBlock) [[unlikely]] {
        for (int part = 0; part < kParts; ++part) {
          turns.wait();
          turns.pass();
        }
        add_by_block(reader, w.stage(), decode, slab, record, partial);
        w.finish_reading();
        if (x_before >= 0) x.release(x_before);
        if (left > 0) {
          next = reader.wait(w, x);
          loaded = reader.load(w.stage());
        }
        continue;
      }

      Fragment a[kBlocks];
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          if (part == 0 && block % Config::kBatchBlocks == 0) {
#pragma unroll
            for (int i = block; i < block + Config::kBatchBlocks; ++i)
              a[i] = in_registers(decode.folded(loaded.blocks[i], i));
          }
          if (block == 0) turns.wait();
          if (block % (part == 0 ? Config::kBatchBlocks : kBlocks) == 0) cute::warpgroup_arrive();
          issue<Mma>(a[block], slab_descriptor(slab, part * kPartBytes + 32 * block), partial, block > 0);
        }
        cute::warpgroup_commit_batch();
        turns.pass();
        if (part == 0) {
          // These MMAs have waited for every load from both stages.
          w.release(w.advance());
          if (x_before >= 0) x.release(x_before);
        }
        const bool looks_ahead = part == kParts - 1 && left > 0;
        if (looks_ahead) next = reader.wait(w, x);
        const int first = part * kPartGroups;
        const float4 first_scales =
            load_now(scaling == Scaling::kByGroup ? record + first / 4 * 16 : reader.tokens(record, first));
        finish_mmas(partial);
        if (looks_ahead) loaded = reader.load(w.stage());
        if (scaling == Scaling::kByGroup) {
          float4 four = first_scales;
          float4 following;
          add(part, partial, decode.scale, [&](int group) {
            if (group != first && group % 4 == 0) four = following;
            if ((group == first || group % 4 == 0) && group / 4 * 4 + 4 < first + kPartGroups)
              following = load_now(record + group / 4 * 16 + 16);
            const float own = group % 4 == 0 ? four.x : group % 4 == 1 ? four.y : group % 4 == 2 ? four.z : four.w;
            return float4{own, own, own, own};
          });
        } else {
          add(part, partial, decode.scale,
              [&](int group) { return group == first ? first_scales : load_as<float4>(reader.tokens(record, group)); });
        }
      }
    }
    this->x_in_use = x_in_use;
  }

 private:
  using Mma = typename Config::Mma;
  static constexpr int kBlocks = 4;
  static constexpr int kParts = Config::kParts;
  static constexpr int kPartSums = Config::kPartTokens / 2;
  static constexpr int kPartGroups = Config::kPartTokens / 16;
  static constexpr int kPartBytes = Config::kPartTokens * 128;

  /// A lane's share of an atom.
  struct Loaded {
    BlockWords<E> blocks[kBlocks];
    RawScales scales;
  };

  /// A lane's offsets into the stages.
  class Reader {
   public:
    __device__ Reader(const Fp8Scales& scales, bool is_wide) : scales_(scales), is_wide_(is_wide) {
      const int lane = threadIdx.x % 32;
      // ldmatrix takes the address of one cell from each lane.
      cell_ = pinned(E::kBits == 4 ? Atom<E>::cell_offset(lane / 8, 0, lane % 8)
                                   : Atom<E>::cell_offset(Order::k8Bit, lane / 16, lane / 8 % 2, lane % 8));
      scale_ = pinned(scales.w_offset - Atom<E>::kCodeBytes +
                      Atom<E>::scale_offset(lane / 4, E::kIsNvfp4 ? lane % 4 : 0, scales.w_bytes));
      tokens_ = pinned(ScaleRecord::kFirstBlock + lane % 4 * 16);
    }

    __device__ const uint8_t* record(const Ring& x) const {
      return scales_.records + x.position.stage * Config::kRecordBytes;
    }
    __device__ const uint8_t* tokens(const uint8_t* record, int group) const { return record + tokens_ + 64 * group; }
    __device__ bool has_block_scales() const { return scales_.x_scaling == Scaling::kAsRecorded; }

    /// Waits for the current chunk. The result is the same in the whole warpgroup.
    __device__ Scaling wait(const Ring& w, const Ring& x) const {
      const int lane = threadIdx.x % 32;
      bool by_block = is_wide_;
      w.wait_until_full();
      if constexpr (std::is_same_v<E, Mxfp8>) {
        const int atoms_away = lane / 8 - threadIdx.x / 32 % 4;
        by_block =
            load_as<uint32_t>(w.stage() + atoms_away * kGuardedAtomBytes + Decode::kGuardOffset + lane % 8 * 4) != 0;
      }
      x.wait_until_full();
      if (!has_block_scales()) return __any_sync(~0U, by_block) ? Scaling::kByBlock : scales_.x_scaling;
      const float common = load_as<float>(record(x) + 4 * min(lane, Config::kTokens / 16 - 1));
      if (__any_sync(~0U, by_block || common == ScaleRecord::kByBlock)) return Scaling::kByBlock;
      return __any_sync(~0U, common == ScaleRecord::kByToken) ? Scaling::kByToken : Scaling::kByGroup;
    }

    __device__ Loaded load(const uint8_t* atom) const {
      Loaded loaded;
      if constexpr (E::kIsMx) {
        loaded.scales = {load_as<uint32_t>(atom + scale_), load_as<uint32_t>(atom + scale_ + 32)};
      } else {
        loaded.scales = prepared_scales<E>(atom + scale_, scales_.w_bytes);
      }
#pragma unroll
      for (int block = 0; block < kBlocks; block += kBlocksPerLoad) {
        const Words words = load_matrices(cells(atom, block));
#pragma unroll
        for (int i = 0; i < 4; ++i)
          loaded.blocks[block + i * kBlocksPerLoad / 4].word[i % (4 / kBlocksPerLoad)] = words.word[i];
      }
      return loaded;
    }

    __device__ BlockWords<E> load_block(const uint8_t* atom, int block) const {
      const Words words = load_matrices(cells(atom, block & -kBlocksPerLoad));
      if constexpr (E::kBits == 8) {
        return bits_as<BlockWords<E>>(words);
      } else {
        return {block % 2 == 0 ? words.word[0] : words.word[2], block % 2 == 0 ? words.word[1] : words.word[3]};
      }
    }

   private:
    static constexpr int kBlocksPerLoad = 8 / E::kBits;
    static constexpr int kGuardedAtomBytes = PreparedLayout::of(Format::kMxfp8, 1, 1, Order::k8Bit).atom_bytes;

    __device__ const uint8_t* cells(const uint8_t* atom, int block) const {
      return atom + (E::kBits == 4 ? cell_ + block * 256 : cell_ ^ block * 32);
    }

    Fp8Scales scales_;
    bool is_wide_;
    int cell_;
    int scale_;
    int tokens_;
  };

  /// Keeps the compiler from splitting the load and moving the pieces to their uses.
  __device__ static float4 load_now(const uint8_t* from) {
    float4 four;
    asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
                 : "r"(cute::cast_smem_ptr_to_uint(from)));
    return four;
  }

  /// Keeps the compiler from moving the decoding between the MMAs' fence and the MMAs.
  __device__ static Fragment in_registers(Fragment fragment) {
#pragma unroll
    for (uint32_t& reg : fragment.reg) cute::warpgroup_fence_operand(reg);
    return fragment;
  }

  /// `scales_of(group)` gives those of the lane's four tokens in a group of 16.
  template <class ScalesOf>
  __device__ __forceinline__ void add(int part, const float (&partial)[kPartSums], float2 rows, ScalesOf scales_of) {
#pragma unroll
    for (int group = 0; group < kPartGroups; ++group) {
      const float4 four = scales_of(part * kPartGroups + group);
      const float tokens[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = this->sums[part * kPartSums + 8 * group + i];
        sum = fmaf(partial[8 * group + i], tokens[i / 4 * 2 + i % 2] * (i / 2 % 2 == 0 ? rows.x : rows.y), sum);
      }
    }
  }

  /// For scales of any span: multiplies the bare codes of one block at a time.
  __device__ __forceinline__ void add_by_block(const Reader& reader, const uint8_t* atom, const Decode& decode,
                                               uint32_t slab, const uint8_t* record, float (&partial)[kPartSums]) {
#pragma unroll 1
    for (int block = 0; block < kBlocks; ++block) {
      const ScaledFragment bare = decode.bare(reader.load_block(atom, block), block);
      const Fragment a = in_registers(bare.fragment);
      const bool is_packed = block > 0 && reader.has_block_scales();
      const uint8_t* words =
          record + (is_packed ? ScaleRecord::other_blocks(Config::kTokens) - ScaleRecord::kFirstBlock : 0);
      const int shift = is_packed ? ScaleRecord::shift(block) : 0;
      const uint32_t mask = is_packed ? ScaleRecord::kPowerBits : ~0U;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        cute::warpgroup_arrive();
        issue<Mma>(a, slab_descriptor(slab, part * kPartBytes + 32 * block), partial, false);
        cute::warpgroup_commit_batch();
        finish_mmas(partial);
        add(part, partial, bare.scale, [&](int group) {
          Words four = load_as<Words>(reader.tokens(words, group));
#pragma unroll
          for (uint32_t& word : four.word) word = word << shift & mask;
          return bits_as<float4>(four);
        });
      }
    }
  }
};

}  // namespace blockscale::gpu

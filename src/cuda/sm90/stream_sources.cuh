// Where the streaming kernel's atoms come from: a prepared weight, or one in a standard layout.
//
// In both, lane (g, t) takes quarter t of rows g and g + 8, as two steps of 16 columns. The four lanes of a row thus
// feed one MMA from four different places along K, which is right as long as x is read in the same order.
#pragma once

#include "cuda/codec.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/sm90/async.cuh"

namespace blockscale::gpu {

struct AtomIndex {
  int batch;
  int strip;
  int chunk;
};

/// A lane's share of an atom, in registers.
template <class E>
struct Share {
  Words codes[2][E::kBits / 4];
  RawScales scales;
};

template <class E>
struct PreparedSource {
  using Decode = Codec<E, BFloat16>;
  static constexpr int kArrivals = 1;

  CUtensorMap map;
  const uint8_t* row_states;
  int batch_strips;  ///< zero if the batch shares one weight
  int atom_bytes;
  int scale_bytes;

  static PreparedSource of(const PreparedMatrix& w) {
    return {AtomBoxes<E>::map(w, 1), w.row_states, w.shape.batch > 1 ? w.layout.strips : 0, w.layout.atom_bytes,
            w.layout.scale_bytes};
  }

  __device__ int3 box(AtomIndex at) const { return AtomBoxes<E>::at(at.batch * batch_strips + at.strip, at.chunk); }

  __device__ void prefetch(AtomIndex at, int /*lane*/) const {
    if (cute::elect_one_sync()) prefetch_box(map, box(at));
  }

  __device__ void fetch(AtomIndex at, uint8_t* slot, FullBarrier& full, int /*lane*/) const {
    if (cute::elect_one_sync()) {
      full.arrive_and_expect_tx(atom_bytes);
      copy_box(map, box(at), slot, full, CacheHint::EVICT_FIRST);
    }
  }

  /// Which of its two steps a lane takes first. This order halves the bank conflicts of reading x.
  __device__ static int first_step(int t) { return t >> 1; }

  /// `codes[h]` is the step that the lane takes as its `h`th.
  __device__ Share<E> load(const uint8_t* slot, int g, int t) const {
    Share<E> share;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int half = 0; half < Atom<E>::kCellsPerStep; ++half) {
        share.codes[h][half] = load_as<Words>(slot + Atom<E>::cell_offset(2 * t + (h ^ first_step(t)), half, g));
      }
    }
    share.scales = prepared_scales<E>(slot, scale_bytes, g, t);
    return share;
  }

  /// The `i`th of the four MMAs of a step: its weights, and the two registers of x that go with them.
  __device__ static Fragment weights(const Share<E>& share, int h, int i) {
    if constexpr (E::kBits == 4) {
      return Decode::from_fp4(share.codes[h][0].word[i]);
    } else {
      return Decode::from_fp8(share.codes[h][0].word[i], share.codes[h][1].word[i]);
    }
  }
  __device__ static uint2 activations(const uint32_t (&x)[8], int i) { return {x[i], x[i + 4]}; }

  /// Bits that make the multiplier of a row NaN if it holds a code that is not finite. Here `is_broken` tells.
  __device__ static uint32_t poison(const Share<E>& /*share*/) { return 0; }

  __device__ const uint8_t& state(int batch, int n) const {
    return row_states[int64_t{batch} * batch_strips * kStripRows + n];
  }
  __device__ bool is_broken(int batch, int n) const { return E::kBits == 8 && state(batch, n) == kNonFinite; }
  __device__ void prefetch_column(int batch, int n) const {
    if (E::kBits == 8) prefetch_to_l2(&state(batch, n));
  }

  /// Nonzero if the lane's top or bottom row has a code that is not zero.
  __device__ static uint2 nonzero(const Share<E>& share) {
    uint2 any{};
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const Fragment fragment = weights(share, j / 4, j % 4);
      any.x |= fragment.reg[0] | fragment.reg[2];
      any.y |= fragment.reg[1] | fragment.reg[3];
    }
    return {any.x & 0x7FFF7FFF, any.y & 0x7FFF7FFF};
  }
};

/// A slot holds 16 rows of codes, which TMA brings, and then 8 bytes of scales a row, which the lanes copy as aligned
/// words. Both read zeros past the end of a row.
template <class E>
struct StandardSource {
  using Decode = Codec<E, BFloat16>;
  static constexpr int kArrivals = 1 + 32;
  static constexpr int kRowBytes = kAtomCols * E::kBits / 8;
  static constexpr int kBlocks = kAtomCols / E::kBlock;

  CUtensorMap map;
  QuantizedMatrix w;

  static StandardSource of(const QuantizedMatrix& w) {
    return {encode({w.codes,
                    1,
                    {w.shape.cols * E::kBits / 8, w.shape.rows, w.shape.batch},
                    {w.code_strides.row, w.code_strides.batch},
                    {kRowBytes, kStripRows, 1}}),
            w};
  }

  __device__ int3 box(AtomIndex at) const {
    return {at.chunk * kRowBytes, at.strip * kStripRows, w.shape.batch > 1 ? at.batch : 0};
  }

  /// How far the MX scales of a row start past an aligned word. It repeats every four rows.
  __device__ int skew(int row) const {
    return E::kIsMx && w.layout == ScaleLayout::kLinear ? row * static_cast<int>(w.scale_strides.row) & 3 : 0;
  }

  struct ScaleWord {
    const void* from;
    int bytes;
  };

  /// Lane l copies word l % 2 of row l / 2.
  __device__ ScaleWord scale_word(AtomIndex at, int lane) const {
    const int3 corner = box(at);
    const int row = corner.y + lane / 2;
    const int word = lane % 2;
    const int block = at.chunk * kBlocks + (E::kIsNvfp4 ? 4 * word : 0);
    const int blocks_left = ceil_div(static_cast<unsigned>(w.shape.cols), unsigned{E::kBlock}) - block;
    const auto* first =
        reinterpret_cast<const uint8_t*>(&w.scale<E>(corner.z, E::kIsBlockwise ? w.block_row_of(row) : row, block));
    int bytes = E::kIsBlockwise ? 4 - 4 * word : blocks_left;
    if constexpr (E::kIsMx) {
      bytes = min(blocks_left, kBlocks) + skew(lane / 2) - 4 * word;
      first += 4 * word - skew(lane / 2);
    }
    if (bytes <= 0 || row >= w.shape.rows) return {w.scales, 0};
    return {first, min(bytes, 4)};
  }

  __device__ void prefetch(AtomIndex at, int lane) const {
    if (cute::elect_one_sync()) prefetch_box(map, box(at));
    prefetch_to_l2(scale_word(at, lane).from);
  }

  __device__ void fetch(AtomIndex at, uint8_t* slot, FullBarrier& full, int lane) const {
    if (cute::elect_one_sync()) {
      full.arrive_and_expect_tx(Atom<E>::kCodeBytes);
      copy_box(map, box(at), slot, full, CacheHint::EVICT_FIRST);
    }
    const ScaleWord word = scale_word(at, lane);
    const uint32_t to = cute::cast_smem_ptr_to_uint(slot + Atom<E>::kCodeBytes + 4 * lane);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(word.from), "r"(word.bytes) : "memory");
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<const uint64_t*>(&full));
  }

  __device__ static int first_step(int /*t*/) { return 0; }

  /// `codes[half]` is the top or the bottom row.
  __device__ Share<E> load(const uint8_t* slot, int g, int t) const {
    using Bits = typename Atom<E>::ScaleBits;
    Share<E> share;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < E::kBits / 4; ++i) {
        share.codes[half][i] = load_as<Words>(slot + (g + 8 * half) * kRowBytes + t * (kRowBytes / 4) + 16 * i);
      }
    }
    const uint8_t* scales = slot + Atom<E>::kCodeBytes + 8 * g + (E::kIsBlockwise ? 0 : t * sizeof(Bits) + skew(g));
    share.scales = {load_as<Bits>(scales), load_as<Bits>(scales + 64)};
    return share;
  }

  __device__ static Fragment weights(const Share<E>& share, int h, int i) {
    if constexpr (E::kBits == 4) {
      const int word = 2 * h + i / 2;
      return Decode::from_nibbles(share.codes[0][0].word[word], share.codes[1][0].word[word], i % 2);
    } else {
      return Decode::from_fp8(share.codes[0][h].word[i], share.codes[1][h].word[i]);
    }
  }
  __device__ static uint2 activations(const uint32_t (&x)[8], int i) {
    if constexpr (E::kBits == 8) return {x[2 * i], x[2 * i + 1]};
    const int first = i / 2 * 4 + i % 2;
    return {permute(x[first], x[first + 2], 0x5410), permute(x[first], x[first + 2], 0x7632)};
  }

  template <class Test>
  __device__ static uint2 any_in_rows(const Share<E>& share, Test test) {
    uint32_t any[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int j = 0; j < E::kBits; ++j) any[half] |= test(share.codes[half][j / 4].word[j % 4]);
    }
    return {any[0], any[1]};
  }

  __device__ static uint32_t poison(const Share<E>& share) {
    const uint2 broken = any_in_rows(share, E::nonfinite_codes);
    return (broken.x != 0 ? 0x7FC0 : 0) | (broken.y != 0 ? 0x7FC00000 : 0);
  }

  __device__ bool is_broken(int /*batch*/, int /*n*/) const { return false; }
  __device__ void prefetch_column(int /*batch*/, int /*n*/) const {}

  __device__ static uint2 nonzero(const Share<E>& share) { return any_in_rows(share, E::nonzero_codes); }
};

}  // namespace blockscale::gpu

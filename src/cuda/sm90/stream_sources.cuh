// Where the streaming kernel's atoms come from: a prepared weight, or one in a standard layout.
//
// In both, lane (g, t) takes quarter t of rows g and g + 8, as two steps of 16 columns. The four lanes of a row thus
// feed one MMA from four different places along K, which is right as long as x is read in the same order.
#pragma once

#include "cuda/codec.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/sm90/async.cuh"

namespace blockscale::gpu {

/// A stage is consecutive atoms of one strip, one or two for each warp.
struct StageIndex {
  int batch;
  int strip;
  int chunk;
  int atoms;
};

/// Where a lane's share is in a stage.
struct ShareOffsets {
  int codes[2];
  int scales;
};

/// A lane's share of an atom, in registers.
template <class E>
struct Share {
  Words codes[2][E::kBits / 4];
  RawScales scales;
};

template <class E, StreamShape Shape>
struct PreparedSource {
  using Decode = Codec<E, BFloat16>;
  static constexpr bool kIsPrepared = true;
  static constexpr int kArrivals = 1;

  const uint8_t* atoms;
  const uint8_t* row_states;
  PreparedLayout layout;
  int batch_strips;  ///< zero if the batch shares one weight

  static PreparedSource of(const PreparedMatrix& w) {
    return {w.atoms, w.row_states, w.layout, w.shape.batch > 1 ? w.layout.strips : 0};
  }

  __device__ void fetch(StageIndex at, const Ring& ring, int /*lane*/) const {
    const int64_t atom = (int64_t{at.batch} * batch_strips + at.strip) * layout.chunks + at.chunk;
    const int bytes = at.atoms * layout.atom_bytes;
    if (cute::elect_one_sync()) {
      ring.full().arrive_and_expect_tx(bytes);
      copy_bytes(atoms + atom * layout.atom_bytes, ring.stage(), bytes, ring.full(), CacheHint::EVICT_FIRST);
    }
  }

  /// Which of its two steps a lane takes first. In this order the cells have no bank conflicts.
  __device__ static int first_step(int t) { return t >> 1; }

  __device__ ShareOffsets locate(int warp, int g, int t) const {
    const int atom = warp * layout.atom_bytes;
    const int step = 2 * t + first_step(t);
    return {{atom + Atom<E>::cell_offset(step, 0, g), atom + Atom<E>::cell_offset(step ^ 1, 0, g)},
            atom + Atom<E>::scale_offset(g, t, layout.scale_bytes)};
  }

  /// `codes[h]` is the step that the lane takes as its `h`th.
  __device__ Share<E> load(const uint8_t* stage, ShareOffsets offsets, int atom) const {
    stage += atom * kStreamWarps *
             (Atom<E>::kCodeBytes + (E::kIsBlockwise ? layout.scale_bytes : kStripRows * kAtomCols / E::kBlock));
    Share<E> share;
    share.scales = prepared_scales<E>(stage + offsets.scales, layout.scale_bytes);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int half = 0; half < Atom<E>::kCellsPerStep; ++half) {
        share.codes[h][half] = load_as<Words>(stage + offsets.codes[h] + Atom<E>::cell_offset(0, half, 0));
      }
    }
    return share;
  }

  __device__ static Fragment decode_word(const Share<E>& share, int h, int word) {
    if constexpr (E::kBits == 4) {
      return Decode::from_fp4(share.codes[h][0].word[word]);
    } else {
      return Decode::from_fp8(share.codes[h][0].word[word], share.codes[h][1].word[word]);
    }
  }

  /// The `i`th of the four MMAs of a step: its weights, and the two registers of x that go with them. Taking half of
  /// each of two words gives four consecutive columns, so x needs no rearranging.
  __device__ static Fragment weights(const Share<E>& share, int h, int i) {
    const Fragment first = decode_word(share, h, i % 2 * 2);
    const Fragment second = decode_word(share, h, i % 2 * 2 + 1);
    const int half = i / 2 * 2;
    return {first.reg[half], first.reg[half + 1], second.reg[half], second.reg[half + 1]};
  }
  __device__ static uint2 activations(const uint32_t (&x)[8], int i) { return {x[2 * i], x[2 * i + 1]}; }

  /// Bits that make the multiplier of a row NaN if it holds a code that is not finite. Here `is_broken` tells.
  __device__ static uint32_t poison(const Share<E>& /*share*/) { return 0; }

  __device__ const uint8_t& state(int batch, int n) const {
    return row_states[int64_t{batch} * batch_strips * kStripRows + n];
  }
  __device__ bool is_broken(int batch, int n) const { return !E::kIsNvfp4 && state(batch, n) == kNonFinite; }
  /// Run by a warp. Whether any MX scale of these strips, at most 32, may be outside the window.
  __device__ bool needs_care(int batch, int first_strip, int strips, int lane) const {
    if (!E::kIsMx) return false;
    const Words states = lane < strips ? load_as<Words>(&state(batch, (first_strip + lane) * kStripRows)) : Words{};
    uint32_t wide = 0;
#pragma unroll
    for (const uint32_t word : states.word) wide |= __vcmpeq4(word, kTooWideForBoth * 0x01010101U);
    return __any_sync(~0U, wide != 0);
  }

  __device__ void prefetch_states(int batch, int first, int count, int lane) const {
    for (int n = first + lane * kStripRows; !E::kIsNvfp4 && n < first + count; n += 32 * kStripRows)
      prefetch_to_l2(&state(batch, n));
  }

  /// Nonzero if the lane's top or bottom row has a code that is not zero.
  __device__ static uint2 nonzero(const Share<E>& share) {
    // Decoding only moves bits, so it can follow the OR.
    Share<E> merged{};
#pragma unroll
    for (int j = 0; j < 8 * Atom<E>::kCellsPerStep; ++j)
      merged.codes[0][j / 8].word[0] |= share.codes[j / 4 % 2][j / 8].word[j % 4];
    const Fragment any = decode_word(merged, 0, 0);
    return {(any.reg[0] | any.reg[2]) & 0x7FFF7FFF, (any.reg[1] | any.reg[3]) & 0x7FFF7FFF};
  }
};

/// A stage holds 16 rows of codes, which TMA brings, and then 16 rows of scales, which the lanes copy as aligned
/// words. Both read zeros past the end of a row.
template <class E, StreamShape Shape>
struct StandardSource {
  using Decode = Codec<E, BFloat16>;
  static constexpr int kAtoms = Shape.stage_atoms();
  static constexpr bool kIsPrepared = false;
  static constexpr int kArrivals = 1 + 32;
  static constexpr int kAtomRowBytes = kAtomCols * E::kBits / 8;
  static constexpr int kRowBytes = kAtoms * kAtomRowBytes;
  static constexpr int kScalePitch = Shape.scale_pitch();
  static constexpr int kScaleBytes = E::BlockScale::kBits / 8;
  static constexpr int kAtomScaleBytes = kAtomCols / E::kBlock * kScaleBytes;
  /// Lanes that copy one row of scales. MX rows may need one more word than they fill.
  static constexpr int kRowLanes = 2 * kAtoms;
  static constexpr int kRowsAtOnce = 32 / kRowLanes;

  CUtensorMap map;
  QuantizedMatrix w;
  int blocks;
  int64_t scale_row_bytes;  ///< between the rows of one strip

  static StandardSource of(const QuantizedMatrix& w) {
    return {encode({w.codes,
                    4,
                    {w.shape.cols * E::kBits / 32, w.shape.rows, w.shape.batch},
                    {w.code_strides.row, w.code_strides.batch},
                    {kRowBytes / 4, kStripRows, 1}}),
            w, static_cast<int>(ceil_div(w.shape.cols, E::kBlock)),
            w.scale_row_offset(0, w.block_row_of(1)) * kScaleBytes};
  }

  __device__ int3 box(StageIndex at) const {
    return {at.chunk * (kAtomRowBytes / 4), at.strip * kStripRows, w.shape.batch > 1 ? at.batch : 0};
  }

  /// The scale of the strip's first row that is `bytes` into the stage.
  __device__ const uint8_t* scale_at(StageIndex at, int bytes) const {
    const int3 corner = box(at);
    const unsigned block = static_cast<unsigned>(at.chunk * kAtomScaleBytes + bytes) / kScaleBytes;
    return reinterpret_cast<const uint8_t*>(&w.scale<E>(corner.z, w.block_row_of(corner.y), block));
  }

  /// How far the MX scales of a row start past an aligned word. It repeats every four rows.
  __device__ int skew(int row) const { return E::kIsMx ? row * static_cast<int>(scale_row_bytes) & 3 : 0; }

  __device__ void prefetch(StageIndex at, int lane) const {
    const int3 corner = box(at);
    if (cute::elect_one_sync()) cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, corner.x, corner.y, corner.z);
    if (lane < kStripRows && corner.y + lane < w.shape.rows && (scale_row_bytes != 0 || lane == 0)) {
      prefetch_to_l2(scale_at(at, 0) + lane * scale_row_bytes);
    }
  }

  __device__ void fetch(StageIndex at, const Ring& ring, int lane) const {
    if (cute::elect_one_sync()) {
      ring.full().arrive_and_expect_tx(kStripRows * kRowBytes);
      copy_box(map, box(at), ring.stage(), ring.full(), CacheHint::EVICT_FIRST);
    }
    // Rows past the last keep whatever the stage held: their codes are zero.
    const int word = lane % kRowLanes * 4;
    const int bytes_left = blocks * kScaleBytes - at.chunk * kAtomScaleBytes - word;
    const int rows_left = static_cast<int>(w.shape.rows) - at.strip * kStripRows - lane / kRowLanes;
    const uint8_t* from = scale_at(at, word) + lane / kRowLanes * scale_row_bytes;
    const uint32_t to =
        cute::cast_smem_ptr_to_uint(ring.stage() + kStripRows * kRowBytes + lane / kRowLanes * kScalePitch + word);

#pragma unroll
    for (int row = 0; row < kStripRows; row += kRowsAtOnce, from += kRowsAtOnce * scale_row_bytes) {
      const int own_skew = skew(row % 4 + lane / kRowLanes);
      const int bytes = E::kIsBlockwise ? (bytes_left > 0 ? 4 : 0) : __vimin_s32_relu(bytes_left + own_skew, 4);
      const int is_wanted = row < rows_left && word < kAtoms * kAtomScaleBytes + own_skew;
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.ca.shared.global [%0], [%1], 4, %2; }"
                   :
                   : "r"(to + row * kScalePitch), "l"(from - own_skew), "r"(bytes), "r"(is_wanted)
                   : "memory");
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<const uint64_t*>(&ring.full()));
  }

  __device__ static int first_step(int /*t*/) { return 0; }

  __device__ ShareOffsets locate(int warp, int g, int t) const {
    const int codes = g * kRowBytes + warp * kAtomRowBytes + t * (kAtomRowBytes / 4);
    const int in_atom = E::kIsBlockwise ? 0 : t * (kAtomScaleBytes / 4);
    return {{codes, codes}, kStripRows * kRowBytes + g * kScalePitch + skew(g) + warp * kAtomScaleBytes + in_atom};
  }

  /// `codes[half]` is the top or the bottom row.
  __device__ Share<E> load(const uint8_t* stage, ShareOffsets offsets, int atom) const {
    offsets.scales += atom * kStreamWarps * kAtomScaleBytes;
    offsets.codes[0] += atom * kStreamWarps * kAtomRowBytes;
    using Bits = typename Atom<E>::ScaleBits;
    Share<E> share;
    share.scales = {load_as<Bits>(stage + offsets.scales), load_as<Bits>(stage + offsets.scales + 8 * kScalePitch)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < E::kBits / 4; ++i) {
        share.codes[half][i] = load_as<Words>(stage + offsets.codes[0] + half * 8 * kRowBytes + 16 * i);
      }
    }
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
    return {pick_bytes(x[first], x[first + 2], 0x5410), pick_bytes(x[first], x[first + 2], 0x7632)};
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
  __device__ bool needs_care(int /*batch*/, int /*first_strip*/, int /*strips*/, int /*lane*/) const { return true; }
  __device__ void prefetch_states(int /*batch*/, int /*first*/, int /*count*/, int /*lane*/) const {}

  __device__ static uint2 nonzero(const Share<E>& share) { return any_in_rows(share, E::nonzero_codes); }
};

}  // namespace blockscale::gpu

// The inside of an atom, and the conversions to and from it.
//
// An atom holds its codes and then its scales, which are row-major and unchanged. The codes are in 16-byte cells.
// A cell covers 16 columns, a step, of rows g and g + 8 (FP4), or of one of the two (FP8), and its word t is what
// lane (g, t) needs for its A fragment: columns 2t, 2t + 1, 2t + 8 and 2t + 9 in the 16-bit order, and 4t to 4t + 3
// in the 8-bit order.
//
// The wgmma kernel reads the words with ldmatrix. The streaming kernel may take K in any order, so there one lane
// reads a whole cell. The eight cells of a step are rotated against each other so that neither way has a bank
// conflict. FP8 in the 8-bit order is instead row-major with TMA's 128-byte swizzle, so it can be either operand.
#pragma once

#include "core/lowering.h"
#include "core/prepared.h"
#include "core/segment.h"

namespace blockscale {

/// The biased exponent of an MX or fp32 scale.
template <class E>
BLOCKSCALE_HD int exponent_of(uint32_t scale) {
  return static_cast<int>(E::kIsMx ? scale : scale >> 23 & 255);
}

/// A quarter of one row of an atom, in the standard layout. Lane (g, t) converts quarter t of rows g and g + 8.
template <class E>
struct Quarter {
  static constexpr int kCols = kAtomCols / 4;
  static constexpr int kBlocks = E::kIsNvfp4 ? 2 : 1;
  using ScaleBits = std::conditional_t<E::kIsNvfp4, uint16_t, std::conditional_t<E::kIsMx, uint8_t, uint32_t>>;

  Codes<E, kCols> codes;
  uint32_t scales;

  /// Zero past the edges. `IsWhole` promises that the codes are inside them, contiguous and aligned.
  template <bool IsWhole>
  BLOCKSCALE_HD static Quarter load(const QuantizedMatrix& q, Position at) {
    Quarter quarter{};
    if constexpr (IsWhole) {
      const uint8_t* row = q.codes + q.code_strides.offset(at.batch, at.row, 0);
      quarter.codes = *reinterpret_cast<const Codes<E, kCols>*>(row + (at.col >> (E::kBits == 4 ? 1 : 0)));
    } else {
      if (at.row >= q.shape.rows) return quarter;
      if (at.col < q.shape.cols) quarter.codes = load_codes<E, kCols>(q, at);
    }
    BLOCKSCALE_UNROLL
    for (int i = 0; i < kBlocks; ++i) {
      const int64_t block = at.col / E::kBlock + i;
      if (!IsWhole && block * E::kBlock >= q.shape.cols) break;
      quarter.scales |= uint32_t{q.scale<E>(at.batch, q.block_row_of(at.row), block)} << (8 * i);
    }
    return quarter;
  }

  BLOCKSCALE_HD void store(const QuantizedMatrix& q, Position at) const {
    if (at.row >= q.shape.rows || at.col >= q.shape.cols) return;
    store_codes(q, at, codes);
    if (at.col % E::kBlock != 0 || at.row % block_rows(q.format) != 0) return;
    BLOCKSCALE_UNROLL
    for (int i = 0; i < kBlocks; ++i) {
      const int64_t block = at.col / E::kBlock + i;
      if (block * E::kBlock < q.shape.cols) q.scale<E>(at.batch, q.block_row_of(at.row), block) = scales >> (8 * i);
    }
  }
};

/// Gathers a row's `RowState` from its quarters, in any order.
struct RowSummary {
  static constexpr int kSubnormal = -1;
  static constexpr int kBroken = 255;

  int lowest = 255;  ///< block exponent, of the blocks that are not all zero
  int highest = 0;

  BLOCKSCALE_HD void merge(RowSummary other) {
    lowest = std::min(lowest, other.lowest);
    highest = std::max(highest, other.highest);
  }

  template <class E>
  BLOCKSCALE_HD void add(const Quarter<E>& quarter) {
    if constexpr (E::kIsNvfp4) {
      highest =
          std::max({highest, static_cast<int>(quarter.scales >> 3 & 15), static_cast<int>(quarter.scales >> 11 & 15)});
    } else {
      uint32_t any = 0;
      uint32_t nonfinite = 0;
      BLOCKSCALE_UNROLL
      for (const uint32_t word : quarter.codes.word) {
        any |= word;
        nonfinite |= E::nonfinite_codes(word);
      }
      const int exponent = exponent_of<E>(quarter.scales);
      if (nonfinite != 0 || exponent == kBroken) highest = kBroken;
      if (E::nonzero_codes(any) == 0 || (E::kIsBlockwise && (quarter.scales & ~kFloatSign) == 0)) return;
      merge({E::kIsBlockwise && exponent == 0 ? kSubnormal : exponent, exponent});
    }
  }

  template <class E>
  BLOCKSCALE_HD uint8_t state() const {
    // Below this the factor that restores a row's exponent would not be a normal fp32.
    constexpr int kLeastReference = 32;
    using Wide = Window<E, BFloat16>;
    if (E::kIsNvfp4) return highest;
    if (highest == kBroken) return kNonFinite;
    if (lowest > highest) return 127;
    if (lowest < Wide::kBottom || highest > Wide::kTop) return kTooWideForBoth;
    if (highest - lowest > Window<E, Float16>::kSpan || highest < kLeastReference) return kTooWideForFp16;
    return highest;
  }
};

/// Where things are in an atom, and the order of the bits in a cell.
template <class E>
struct Atom {
  static constexpr int kCodeBytes = kStripRows * kAtomCols * E::kBits / 8;
  static constexpr int kGuardOffset = kCodeBytes + kStripRows * 4;
  static constexpr int kCellsPerStep = E::kBits / 4;
  using ScaleBits = Quarter<E>::ScaleBits;

  /// The bits of two E2M1 codes in a pair of bf16: the signs, and the exponent's last two and the fraction's first.
  static constexpr uint32_t kFp4Pair = 0x81C081C0;

  /// `half` is 1 for row g + 8, in FP8 only.
  BLOCKSCALE_HD static constexpr int cell_offset(int step, int half, int g) {
    return ((step * kCellsPerStep + half) * 8 + (g ^ (step & 3) * 2)) * 16;
  }

  BLOCKSCALE_HD static constexpr int cell_offset(Order order, int step, int half, int g) {
    if (E::kBits == 8 && order == Order::k8Bit) return (g + 8 * half) * kAtomCols + (step ^ g) * 16;
    return cell_offset(step, half, g);
  }

  BLOCKSCALE_HD static constexpr int scale_offset(int row, int quarter, int scale_bytes) {
    if constexpr (E::kIsBlockwise) return kCodeBytes + (row * 4 & (scale_bytes - 1));
    return kCodeBytes + (row * 4 + quarter) * static_cast<int>(sizeof(ScaleBits));
  }

  /// Pair `i` of an FP4 word, which is register `i` of the fragment. Three pairs interleave three bits apart. The
  /// fourth fills the gaps, at bits 3, 4, 0 and 1, and one multiplication makes its three shifts.
  BLOCKSCALE_HD static uint32_t fp4_pair(uint32_t word, int i) {
    if (i == 3) return (word & 0x001B001B) * 0x4108 & kFp4Pair;
    return (word >> 3 * i | word << (32 - 3 * i) % 32) & kFp4Pair;
  }

  BLOCKSCALE_HD static bool has_guards(const PreparedLayout& layout) {
    return std::is_same_v<E, Mxfp8> && layout.order == Order::k8Bit;
  }

  /// Writes quarter t of rows g and g + 8. The caller writes any guards.
  BLOCKSCALE_HD static void store(uint8_t* atom, const PreparedLayout& layout, int g, int t,
                                  const Quarter<E> (&rows)[2]) {
    const int scale_bytes = layout.scale_bytes;
    BLOCKSCALE_UNROLL
    for (int s = 0; s < 2; ++s) {
      BLOCKSCALE_UNROLL
      for (int half = 0; half < kCellsPerStep; ++half) {
        Words source;
        BLOCKSCALE_UNROLL
        for (int i = 0; i < 4; ++i) source.word[i] = word_of(rows, s, half, i);
        *reinterpret_cast<Words*>(atom + cell_offset(layout.order, 2 * t + s, half, g)) = to_cell(layout.order, source);
      }
      // Every row and quarter of a 128x128 block holds the same scale, except rows past the edge, which come last.
      const int row = g + 8 * s;
      if (!E::kIsBlockwise || (t == 0 && row * 4 < scale_bytes)) {
        *reinterpret_cast<ScaleBits*>(atom + scale_offset(row, t, scale_bytes)) = rows[s].scales;
      }
    }
  }

  BLOCKSCALE_HD static void load(const uint8_t* atom, const PreparedLayout& layout, int g, int t,
                                 Quarter<E> (&rows)[2]) {
    BLOCKSCALE_UNROLL
    for (int s = 0; s < 2; ++s) {
      BLOCKSCALE_UNROLL
      for (int half = 0; half < kCellsPerStep; ++half) {
        const Words source = from_cell(
            layout.order, *reinterpret_cast<const Words*>(atom + cell_offset(layout.order, 2 * t + s, half, g)));
        BLOCKSCALE_UNROLL
        for (int i = 0; i < 4; ++i) word_of(rows, s, half, i) = source.word[i];
      }
      rows[s].scales = *reinterpret_cast<const ScaleBits*>(atom + scale_offset(g + 8 * s, t, layout.scale_bytes));
    }
    if (!has_guards(layout) || (atom[kGuardOffset + 4 * g + t] & lowering::kBare) != 0) return;
    BLOCKSCALE_UNROLL
    for (int s = 0; s < 2; ++s) {
      const uint32_t drop =
          lowering::drop_of(*reinterpret_cast<const uint32_t*>(atom + scale_offset(g + 8 * s, 0, 0)), t);
      BLOCKSCALE_UNROLL
      for (uint32_t& word : rows[s].codes.word) word = lowering::raise(word, drop);
    }
  }

  /// From the standard words that `word_of` names.
  BLOCKSCALE_HD static Words to_cell(Order order, const Words& source) {
    if constexpr (E::kBits == 8) return order == Order::k8Bit ? source : zip_halves(source);
    if (order == Order::k16Bit) return transpose_bytes(move_fp4_bits<true>(source));
    Words cell = pair_halves(source);
    BLOCKSCALE_UNROLL
    for (uint32_t& word : cell.word) word = with_signs(word, swap_middle_nibbles(pick_bytes(word, 0, 0x3120)));
    return cell;
  }

 private:
  /// The four standard words that make a cell of step `s` of the quarters. In FP4, word `i` supplies pair `i`.
  template <class Rows>
  BLOCKSCALE_HD static auto& word_of(Rows& rows, int s, int half, int i) {
    return E::kBits == 4 ? rows[i % 2].codes.word[2 * s + i / 2] : rows[half].codes.word[4 * s + i];
  }

  /// Moves the FP4 bits to where `fp4_pair` reads them, or back. It works on the four words of a cell at once, one in
  /// each byte: `in` or the result holds their first bytes in word 0, their second bytes in word 1, and so on.
  template <bool ToCell>
  BLOCKSCALE_HD static Words move_fp4_bits(const Words& in) {
    struct Run {
      int pair, code_bit, bits, word_bit;
    };
    constexpr Run kRuns[] = {{0, 0, 2, 6},  {0, 2, 1, 8},  {0, 3, 1, 15}, {1, 0, 3, 9}, {1, 3, 1, 18},
                             {2, 0, 3, 12}, {2, 3, 1, 21}, {3, 0, 2, 3},  {3, 2, 2, 0}};
    Words out{};
    BLOCKSCALE_UNROLL
    for (int i = 0; i < 18; ++i) {
      const Run run = kRuns[i / 2];
      const int code_bit = run.code_bit + i % 2 * 4;
      const int word_bit = (run.word_bit + i % 2 * 16) % 32;
      const int from = ToCell ? code_bit : word_bit % 8;
      const int to = ToCell ? word_bit % 8 : code_bit;
      const uint32_t source = in.word[ToCell ? run.pair : word_bit / 8];
      const uint32_t mask = (((1U << run.bits) - 1) << to) * 0x01010101;
      out.word[ToCell ? word_bit / 8 : run.pair] |= (to > from ? source << (to - from) : source >> (from - to)) & mask;
    }
    return out;
  }

  /// Word i of the result holds 16-bit part i of words 0 and 1, and then that of words 2 and 3.
  BLOCKSCALE_HD static Words zip_halves(const Words& in) {
    const uint32_t (&w)[4] = in.word;
    return {pick_bytes(w[0], w[2], 0x5410), pick_bytes(w[0], w[2], 0x7632), pick_bytes(w[1], w[3], 0x5410),
            pick_bytes(w[1], w[3], 0x7632)};
  }

  BLOCKSCALE_HD static Words transpose_bytes(const Words& in) {
    const uint32_t (&w)[4] = in.word;
    return zip_halves({pick_bytes(w[0], w[1], 0x5140), pick_bytes(w[0], w[1], 0x7362), pick_bytes(w[2], w[3], 0x5140),
                       pick_bytes(w[2], w[3], 0x7362)});
  }

  /// In the 8-bit order an FP4 word holds four magnitudes of the top row and then four of the bottom row, as selectors
  /// for a byte permute. This is its own inverse.
  BLOCKSCALE_HD static Words pair_halves(const Words& in) {
    const uint32_t (&w)[4] = in.word;
    return {pick_bytes(w[0], w[1], 0x5410), pick_bytes(w[0], w[1], 0x7632), pick_bytes(w[2], w[3], 0x5410),
            pick_bytes(w[2], w[3], 0x7632)};
  }

  /// The signs are interleaved: byte i has that of column i of the top row in bit 3, and of the bottom row in bit 7.
  BLOCKSCALE_HD static uint32_t with_signs(uint32_t magnitudes, uint32_t signs) {
    return (magnitudes & 0x77777777) | (signs & 0x88888888);
  }

  BLOCKSCALE_HD static uint32_t swap_middle_nibbles(uint32_t word) {
    return word ^ ((word ^ word >> 4) & 0x00F000F0) * 17;
  }

  BLOCKSCALE_HD static Words from_cell(Order order, Words cell) {
    // Three zips make one round trip.
    if constexpr (E::kBits == 8) return order == Order::k8Bit ? cell : zip_halves(zip_halves(cell));
    if (order == Order::k16Bit) return move_fp4_bits<false>(transpose_bytes(cell));
    BLOCKSCALE_UNROLL
    for (uint32_t& word : cell.word) word = with_signs(word, pick_bytes(swap_middle_nibbles(word), 0, 0x3120));
    return pair_halves(cell);
  }
};

/// One lane's share of one atom.
struct AtomShare {
  int64_t batch;
  int strip;  ///< in its matrix
  int chunk;
  int lane;

  BLOCKSCALE_HD int g() const { return lane / 4; }
  BLOCKSCALE_HD int t() const { return lane % 4; }
  BLOCKSCALE_HD uint8_t* atom(const PreparedMatrix& w) const { return w.atom(batch * w.layout.strips + strip, chunk); }
  BLOCKSCALE_HD Position position(int half) const {
    return {batch, int64_t{strip} * kStripRows + g() + 8 * half, int64_t{chunk} * kAtomCols + t() * (kAtomCols / 4)};
  }
};

template <class E>
BLOCKSCALE_HD void load_share(const QuantizedMatrix& q, AtomShare share, Quarter<E> (&rows)[2]) {
  const Position bottom = share.position(1);
  if (bottom.row < q.shape.rows && bottom.col + Quarter<E>::kCols <= q.shape.cols &&
      q.code_strides.has_aligned_rows(q.codes, 1, 16)) {
    // With no branch between them, all the loads are in flight at once.
    rows[0] = Quarter<E>::template load<true>(q, share.position(0));
    rows[1] = Quarter<E>::template load<true>(q, bottom);
  } else {
    rows[0] = Quarter<E>::template load<false>(q, share.position(0));
    rows[1] = Quarter<E>::template load<false>(q, bottom);
  }
}

template <class E>
BLOCKSCALE_HD void load_share(const PreparedMatrix& w, AtomShare share, Quarter<E> (&rows)[2]) {
  Atom<E>::load(share.atom(w), w.layout, share.g(), share.t(), rows);
}

/// `lower(rows)` runs if the atom has guards. It may lower the rows, and returns the lane's guard.
template <class E, class Lower>
BLOCKSCALE_HD void pack_share(Quarter<E> (&rows)[2], const PreparedMatrix& w, AtomShare share,
                              RowSummary (&summaries)[2], Lower lower) {
  summaries[0].add(rows[0]);
  summaries[1].add(rows[1]);
  if (Atom<E>::has_guards(w.layout)) share.atom(w)[Atom<E>::kGuardOffset + share.lane] = lower(rows);
  Atom<E>::store(share.atom(w), w.layout, share.g(), share.t(), rows);
}

template <class E>
BLOCKSCALE_HD void unpack_share(const PreparedMatrix& w, const QuantizedMatrix& q, AtomShare share) {
  Quarter<E> rows[2];
  load_share(w, share, rows);
  rows[0].store(q, share.position(0));
  rows[1].store(q, share.position(1));
}

}  // namespace blockscale

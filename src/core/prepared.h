// The prepared layout, and the conversions to and from it.
//
// A matrix is cut into strips of 16 rows, and a strip into atoms of 128 columns. The atoms of a strip are
// consecutive, then the strips, then the matrices of a batch; one `RowState` byte a row follows all of them.
// Rows and columns past the edge are zero.
//
// An atom holds its codes and then its scales, which are row-major and unchanged. The codes are in 16-byte cells.
// A cell covers one k16 step of the MMA for rows g and g + 8 (FP4), or for one of the two (FP8), and its word t is
// what lane (g, t) needs for its A fragment: columns 2t, 2t + 1, 2t + 8 and 2t + 9. The wgmma kernel reads the words
// with ldmatrix. The streaming kernel may take K in any order, so there one lane reads a whole cell. The eight cells
// of a step are rotated against each other so that neither way has a bank conflict.
#pragma once

#include "core/segment.h"

namespace blockscale {

constexpr int kStripRows = 16;
constexpr int kAtomCols = 128;
constexpr int kStepCols = 16;
constexpr int kAtomSteps = kAtomCols / kStepCols;

/// The shape of a weight in atoms.
struct PreparedLayout {
  int strips = 0;  ///< in one matrix
  int chunks = 0;  ///< atoms in one strip
  int scale_bytes = 0;
  int atom_bytes = 0;

  static constexpr PreparedLayout of(Format format, int64_t rows, int64_t cols) {
    const FormatInfo f = info(format);
    // 128x128 blocks repeat their one scale to fill a 32-byte sector, which keeps the atoms aligned.
    const int scale_bytes = f.block_rows > 1 ? 32 : kStripRows * kAtomCols / f.block_cols * f.scale_bytes;
    return {static_cast<int>(ceil_div(rows, kStripRows)), static_cast<int>(ceil_div(cols, kAtomCols)), scale_bytes,
            kStripRows * kAtomCols / f.codes_per_byte + scale_bytes};
  }

  BLOCKSCALE_HD constexpr int64_t strip_bytes() const { return int64_t{chunks} * atom_bytes; }
  constexpr int64_t bytes(int64_t batch) const { return batch * strips * (strip_bytes() + kStripRows); }
};

struct PreparedMatrix {
  Format format = Format::kNvfp4;
  Shape shape;  ///< logical
  PreparedLayout layout;
  uint8_t* atoms = nullptr;
  uint8_t* row_states = nullptr;
  Factor tensor_scale;

  static PreparedMatrix at(void* storage, Format format, Shape shape, Factor tensor_scale) {
    const auto layout = PreparedLayout::of(format, shape.rows, shape.cols);
    auto* atoms = static_cast<uint8_t*>(storage);
    return {format, shape, layout, atoms, atoms + shape.batch * layout.strips * layout.strip_bytes(), tensor_scale};
  }

  /// Strips are numbered through the whole batch.
  BLOCKSCALE_HD uint8_t* atom(int64_t strip, int chunk) const {
    return atoms + (strip * layout.chunks + chunk) * layout.atom_bytes;
  }

  /// The rows start a strip. A slice has all the rows of its matrices, or only one matrix.
  PreparedMatrix slice(Range batches, Range rows) const {
    const int64_t strip = batches.first * layout.strips + rows.first / kStripRows;
    return {format,         {batches.count, rows.count, shape.cols}, PreparedLayout::of(format, rows.count, shape.cols),
            atom(strip, 0), row_states + strip * kStripRows,         tensor_scale.from(batches.first, rows.first)};
  }
};

/// Which block exponents can be folded into a 16-bit weight of type `T` with one exact multiplication.
///
/// A code's bits, moved into a `T`, read as its value times 2^-kShortfall. The multiplier makes up for that, and
/// holds the block's exponent. For bf16 the product is the true weight (over 2^7 for FP4, which leaves room for
/// scales above 2). fp16 has too few exponents for that, so each row's largest block gets the largest multiplier.
template <class E, class T>
struct Window {
  using Element = E::Element;
  static constexpr bool kPerRow = T::kExponent < 8 && !E::kIsNvfp4;
  static constexpr int kShortfall = T::kBias - Element::kBias;
  static constexpr int kMaxMultiplier = std::min(T::kMaxExponent, T::kMaxExponent + kShortfall - Element::kMaxExponent);
  static constexpr int kMinMultiplier = std::max(1 - T::kBias, T::kMinExponent + kShortfall - Element::kMinExponent);
  static constexpr int kHeadroom = E::kBits == 4 ? 7 : 0;

  /// For a fixed window: the biased block exponents that fit.
  static constexpr int kTop = kMaxMultiplier - kShortfall + kHeadroom + 127;
  static constexpr int kSpan = kMaxMultiplier - kMinMultiplier;
  static constexpr int kBottom = std::max(kTop - kSpan, 0);
};

/// What the wgmma kernel must know of a whole row. Values below these are the row's largest block exponent.
enum RowState : uint8_t {
  kTooWideForFp16 = 253,
  kTooWideForBoth = 254,
  kNonFinite = 255,  ///< decoding does not keep a NaN code, but every output of such a row is NaN anyway
};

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
    if constexpr (!E::kIsNvfp4) {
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
  static constexpr int kCellsPerStep = E::kBits / 4;
  using ScaleBits = Quarter<E>::ScaleBits;

  /// The bits of two E2M1 codes in a pair of bf16: the signs, and the exponent's last two and the fraction's first.
  static constexpr uint32_t kFp4Pair = 0x81C081C0;

  /// `half` is 1 for row g + 8, in FP8 only.
  BLOCKSCALE_HD static constexpr int cell_offset(int step, int half, int g) {
    return ((step * kCellsPerStep + half) * 8 + (g ^ (step & 3) * 2)) * 16;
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

  /// Writes quarter t of rows g and g + 8.
  BLOCKSCALE_HD static void store(uint8_t* atom, int scale_bytes, int g, int t, const Quarter<E> (&rows)[2]) {
    BLOCKSCALE_UNROLL
    for (int s = 0; s < 2; ++s) {
      BLOCKSCALE_UNROLL
      for (int half = 0; half < kCellsPerStep; ++half) {
        Words source;
        BLOCKSCALE_UNROLL
        for (int i = 0; i < 4; ++i) source.word[i] = word_of(rows, s, half, i);
        *reinterpret_cast<Words*>(atom + cell_offset(2 * t + s, half, g)) = to_cell(source);
      }
      // Every row and quarter of a 128x128 block holds the same scale, except rows past the edge, which come last.
      const int row = g + 8 * s;
      if (!E::kIsBlockwise || (t == 0 && row * 4 < scale_bytes)) {
        *reinterpret_cast<ScaleBits*>(atom + scale_offset(row, t, scale_bytes)) = rows[s].scales;
      }
    }
  }

  BLOCKSCALE_HD static void load(const uint8_t* atom, int scale_bytes, int g, int t, Quarter<E> (&rows)[2]) {
    BLOCKSCALE_UNROLL
    for (int s = 0; s < 2; ++s) {
      BLOCKSCALE_UNROLL
      for (int half = 0; half < kCellsPerStep; ++half) {
        const Words source = from_cell(*reinterpret_cast<const Words*>(atom + cell_offset(2 * t + s, half, g)));
        BLOCKSCALE_UNROLL
        for (int i = 0; i < 4; ++i) word_of(rows, s, half, i) = source.word[i];
      }
      rows[s].scales = *reinterpret_cast<const ScaleBits*>(atom + scale_offset(g + 8 * s, t, scale_bytes));
    }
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

  BLOCKSCALE_HD static Words to_cell(const Words& source) {
    return E::kBits == 4 ? transpose_bytes(move_fp4_bits<true>(source)) : zip_halves(source);
  }

  /// Three zips make one round trip.
  BLOCKSCALE_HD static Words from_cell(const Words& cell) {
    return E::kBits == 4 ? move_fp4_bits<false>(transpose_bytes(cell)) : zip_halves(zip_halves(cell));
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
BLOCKSCALE_HD void pack_share(const QuantizedMatrix& q, const PreparedMatrix& w, AtomShare share,
                              RowSummary (&summaries)[2]) {
  Quarter<E> rows[2];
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
  Atom<E>::store(share.atom(w), w.layout.scale_bytes, share.g(), share.t(), rows);
  summaries[0].add(rows[0]);
  summaries[1].add(rows[1]);
}

template <class E>
BLOCKSCALE_HD void unpack_share(const PreparedMatrix& w, const QuantizedMatrix& q, AtomShare share) {
  Quarter<E> rows[2];
  Atom<E>::load(share.atom(w), w.layout.scale_bytes, share.g(), share.t(), rows);
  rows[0].store(q, share.position(0));
  rows[1].store(q, share.position(1));
}

}  // namespace blockscale

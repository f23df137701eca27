// The prepared layout.
//
// A matrix is cut into strips of 16 rows, and a strip into atoms of 128 columns. The atoms of a strip are
// consecutive, then the strips, then the matrices of a batch; one `RowState` byte a row follows all of them.
// Rows and columns past the edge are zero. atom.h has the inside of an atom.
#pragma once

#include "core/matrix.h"

namespace blockscale {

constexpr int kStripRows = 16;
constexpr int kAtomCols = 128;
constexpr int kStepCols = 16;
constexpr int kAtomSteps = kAtomCols / kStepCols;

/// The tensor cores that an atom's codes are arranged for.
enum class Order : uint8_t { k16Bit, k8Bit };

/// Whether the FP8 tensor cores can take a format within the numerical contract.
constexpr bool suits_fp8_cores(Format format) {
  return format == Format::kMxfp4 || format == Format::kMxfp8 || format == Format::kFp8_1x128 ||
         format == Format::kFp8_128x128;
}

/// The order that suits a weight, given the format of x.
constexpr Order order_for(Format format, std::optional<Format> activations) {
  return suits_fp8_cores(format) && activations && suits_fp8_cores(*activations) ? Order::k8Bit : Order::k16Bit;
}

/// After the scales of an MXFP8 atom in the 8-bit order: a `lowering::Guard` for each lane.
constexpr int kGuardBytes = 32;

/// The shape of a weight in atoms.
struct PreparedLayout {
  int strips = 0;  ///< in one matrix
  int chunks = 0;  ///< atoms in one strip
  int scale_bytes = 0;
  int atom_bytes = 0;
  Order order = Order::k16Bit;

  static constexpr PreparedLayout of(Format format, int64_t rows, int64_t cols, Order order) {
    const FormatInfo f = info(format);
    // 128x128 blocks repeat their one scale to fill a 32-byte sector, which keeps the atoms aligned.
    const int scale_bytes = f.block_rows > 1 ? 32 : kStripRows * kAtomCols / f.block_cols * f.scale_bytes;
    const int guard_bytes = format == Format::kMxfp8 && order == Order::k8Bit ? kGuardBytes : 0;
    return {static_cast<int>(ceil_div(rows, kStripRows)), static_cast<int>(ceil_div(cols, kAtomCols)), scale_bytes,
            kStripRows * kAtomCols / f.codes_per_byte + scale_bytes + guard_bytes, order};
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

  static PreparedMatrix at(void* storage, Format format, Shape shape, Order order, Factor tensor_scale) {
    const auto layout = PreparedLayout::of(format, shape.rows, shape.cols, order);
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
    return {format,
            {batches.count, rows.count, shape.cols},
            PreparedLayout::of(format, rows.count, shape.cols, layout.order),
            atom(strip, 0),
            row_states + strip * kStripRows,
            tensor_scale.from(batches.first, rows.first)};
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
/// NVFP4 has only that, as the exponent field of its scales.
enum RowState : uint8_t {
  kTooWideForFp16 = 253,
  kTooWideForBoth = 254,
  kNonFinite = 255,  ///< decoding does not keep a NaN code, but every output of such a row is NaN anyway
};

}  // namespace blockscale

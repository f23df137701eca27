// Groups of rows or columns, whose bounds are read on the device. Whatever those hold, a group stays inside its matrix.
#pragma once

#include <algorithm>

#include "core/portable.h"

namespace blockscale {

/// Swizzled scales come in whole tiles of this many rows and columns of blocks.
constexpr int kScaleTileRows = 128;
constexpr int kScaleTileCols = 4;

/// Integers of 32 or 64 bits.
struct Indices {
  const int32_t* data = nullptr;
  int64_t stride = 0;  ///< in words
  bool is_wide = false;

  /// A value that does not fit saturates.
  BLOCKSCALE_HD int operator[](int64_t i) const {
    const int32_t low = data[i * stride];
    const int32_t high = is_wide ? data[i * stride + 1] : low >> 31;
    return high == low >> 31 ? low : high < 0 ? INT32_MIN : INT32_MAX;
  }

  BLOCKSCALE_HD Indices from(int64_t i) const { return {data + i * stride, stride, is_wide}; }
};

enum class Arrangement : uint8_t {
  kDense,
  kOffsets,  ///< runs of the rows of one matrix
  kCounts,   ///< the first rows of each matrix
  kAlongK,   ///< runs of the columns of one matrix
};

/// How much an operand of a pass depends on the groups of its rows, from least to most.
enum class GroupUse : uint8_t { kNone, kView, kPackedView };

struct Extent {
  int first = 0;
  int count = 0;
};

/// One group, with all that an operand needs to find its part.
struct Group {
  int matrix = 0;  ///< counts from the first group of a slice
  int number = 0;  ///< counts from the first group of all
  Extent extent;
  int packed_tile = 0;  ///< the tiles of 128 that the groups before it fill; only set where a layout needs it
  bool is_along_k = false;
};

struct Groups {
  Arrangement arrangement = Arrangement::kDense;
  Indices bounds{};
  int count = 0;
  int limit = 0;    ///< the rows or columns of a matrix
  int granule = 1;  ///< a power of two that bounds below `limit` are rounded down to
  int first = 0;    ///< of a slice
  int whole = 0;    ///< see `whole_matrices`
  /// With data, each group of offsets ends after this many rows, and not where the next starts.
  Indices lengths{};

  BLOCKSCALE_HD bool exist() const { return arrangement != Arrangement::kDense; }
  BLOCKSCALE_HD bool are_of_rows() const { return exist() && !are_along_k(); }
  BLOCKSCALE_HD bool are_along_k() const { return arrangement == Arrangement::kAlongK; }

  BLOCKSCALE_HD int clamped(int value) const { return value >= limit ? limit : std::max(value, 0) & -granule; }
  BLOCKSCALE_HD int bound(int index) const { return clamped(bounds[index]); }

  /// `matrix` is negative for the groups before a slice. No branch comes between the loads, so that those of several
  /// groups are in flight at once.
  BLOCKSCALE_HD Extent extent(int matrix) const {
    const bool has_counts = arrangement == Arrangement::kCounts;
    const bool has_lengths = lengths.data != nullptr;
    const Indices seconds = has_lengths ? lengths : bounds.from(has_counts ? 0 : 1);
    const int own = bound(first + matrix);
    const int second = clamped(seconds[first + matrix]);
    const int start = has_counts ? 0 : own;
    const int length = has_lengths ? std::min(second, limit - start) : std::max(second - start, 0);
    return whole > 0 ? Extent{0, length > 0 ? whole : 0} : Extent{start, length};
  }

  /// Whether a row is in some group, if the bounds are valid.
  BLOCKSCALE_HD bool may_hold(int matrix, int row) const {
    return arrangement == Arrangement::kCounts ? row < bound(first + matrix)
                                               : row >= bound(first) && row < bound(first + count);
  }

  BLOCKSCALE_HD Group group(int matrix, Extent extent, int packed_tile = 0) const {
    return {matrix, first + matrix, extent, packed_tile, are_along_k()};
  }

  Groups slice(int64_t first_group, int64_t groups) const {
    Groups part = *this;
    part.first += static_cast<int>(first_group);
    part.count = static_cast<int>(groups);
    return part;
  }

  /// The rows of all the groups of offsets, as one group.
  Groups merged() const { return {Arrangement::kCounts, bounds.from(first + count), 1, limit}; }

  /// For weights: all the rows of each matrix whose group is not empty.
  Groups whole_matrices(int64_t rows) const {
    Groups used = *this;
    used.whole = static_cast<int>(rows);
    return used;
  }

  /// The most tiles of `size` that valid bounds can need. No kernel takes more.
  int64_t most_tiles(int size) const {
    if (whole > 0 || arrangement == Arrangement::kCounts)
      return count * ceil_div<int64_t>(whole > 0 ? whole : limit, size);
    return std::min<int64_t>(limit, (limit + int64_t{count} * (size - 1)) / size);
  }
};

}  // namespace blockscale

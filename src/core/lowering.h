// MXFP8 weights in the 8-bit order.
//
// The four blocks of an atom's row must share a scale, so each code's exponent is lowered by as much as its block's
// scale is below the largest. That is exact down to 2^-6, and off by at most 2^-7 below it. To stay lossless, the
// magnitudes that would fall to zero wrap round to the top, which the lowering has left free. The kernel clears those,
// and most atoms have none.
#pragma once

#include "core/format.h"

namespace blockscale::lowering {

/// An atom has a byte of these for each lane.
enum Guard : uint8_t {
  kBare = 1,   ///< in every lane or in none: the codes are unchanged, and keep their own scales
  kWraps = 2,  ///< some of the lane's magnitudes have wrapped
};

constexpr uint32_t kEachByte = 0x01010101;
constexpr uint32_t kSigns = 0x80808080;

/// How far a block's magnitudes are lowered, given the scale bytes of its row. Only a block of zeros is lowered by more
/// than 120.
BLOCKSCALE_HD uint32_t drop_of(uint32_t scales, int block) {
  const uint32_t largest = std::max({scales & 255, scales >> 8 & 255, scales >> 16 & 255, scales >> 24});
  return std::min(8 * (largest - (scales >> 8 * block & 255)), 127U);
}

/// One in each byte whose magnitude is at least `least`, which is not zero.
BLOCKSCALE_HD uint32_t at_least(uint32_t word, uint32_t least) {
  return ((word & ~kSigns) + (128 - std::min(least, 128U)) * kEachByte) >> 7 & kEachByte;
}

BLOCKSCALE_HD uint32_t wrapping(uint32_t word, uint32_t drop) { return at_least(word, 1) & ~at_least(word, drop + 1); }

/// No byte of the results carries or borrows.
BLOCKSCALE_HD uint32_t lower(uint32_t word, uint32_t drop) {
  return word + wrapping(word, drop) * 127 - at_least(word, 1) * drop;
}
BLOCKSCALE_HD uint32_t raise(uint32_t word, uint32_t drop) {
  return word + at_least(word, 1) * drop - at_least(word, 128 - drop) * 127;
}

/// A block may be lowered if that is exact, or leaves a magnitude of 8 or more: then no element moves by more than
/// 2^-10 of the block's largest.
template <int Count>
BLOCKSCALE_HD uint32_t guard_of(const uint32_t (&words)[Count], uint32_t drop) {
  uint32_t is_rounded = 0;
  uint32_t stays_large = 0;
  uint32_t wraps = 0;
  BLOCKSCALE_UNROLL
  for (const uint32_t word : words) {
    is_rounded |= wrapping(word, drop + 0x07);
    stays_large |= at_least(word, drop + 0x50);
    wraps |= wrapping(word, drop);
  }
  return (drop != 0 && is_rounded != 0 && stays_large == 0 ? kBare : 0) | (wraps != 0 ? kWraps : 0);
}

}  // namespace blockscale::lowering

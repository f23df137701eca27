// How a block of values becomes a scale and codes. The CPU and the GPU run this same code, so their bytes agree.
#pragma once

#include <cfloat>

#include "core/segment.h"

namespace blockscale {

/// A block's scale, and what its values are multiplied by before they are rounded to codes.
struct ScaleChoice {
  uint32_t bits;
  float multiplier;
};

/// What `Rounding::kDefault` stands for. Only the MX formats have another name for it.
BLOCKSCALE_HD constexpr Rounding default_rounding(Format format) {
  if (format == Format::kMxfp4) return Rounding::kEven;
  return format == Format::kMxfp8 || format == Format::kMxfp8E5m2 ? Rounding::kRceil : Rounding::kDefault;
}

/// The fp32 bits of the largest magnitude. As integers they order NaN above infinity, so neither gets lost.
BLOCKSCALE_HD uint32_t peak_of(const Segment& segment) {
#ifdef __CUDA_ARCH__
  float peak = 0;
  BLOCKSCALE_UNROLL
  for (const float value : segment.value) asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(fabsf(value)));
  return bits_as<uint32_t>(peak);
#else
  uint32_t peak = 0;
  for (const float value : segment.value) peak = std::max(peak, bits_as<uint32_t>(value) & ~kFloatSign);
  return peak;
#endif
}

BLOCKSCALE_HD float finite_peak_of(const Segment& segment) {
  float peak = 0;
  BLOCKSCALE_UNROLL
  for (const float value : segment.value) peak = fabsf(value) <= FLT_MAX ? fmaxf(peak, fabsf(value)) : peak;
  return peak;
}

/// Never zero, so that an all-zero tensor quantizes to finite scales. It grows with `peak`.
BLOCKSCALE_HD float tensor_scale_for(float peak) { return fmaxf(peak / (E2M1::max() * E4M3::max()), FLT_MIN); }

template <class E>
class alignas(16) Recipe {
 public:
  /// `rounding` is not `kDefault` for the MX formats.
  BLOCKSCALE_HD Recipe(Rounding rounding, float tensor_scale)
      : rounding_(rounding), divisor_(tensor_scale), tensor_scale_(1) {
    // NVFP4 meets its tensor scale later, in the order that other libraries use. A tiny one and the values are first
    // raised alike, so that the reciprocal of the scales stays finite.
    if constexpr (E::kIsNvfp4) {
      divisor_ = fabsf(tensor_scale) < 0x1p-100F ? 0x1p-32F : 1;
      tensor_scale_ = divisor_ == 1 ? tensor_scale : tensor_scale * 0x1p32F;
      inverse_ = 1 / tensor_scale_;
    }
  }

  /// The segment to quantize, from the values of the input.
  BLOCKSCALE_HD Segment rescale(Segment segment) const {
    if (divisor_ != 1) {
      BLOCKSCALE_UNROLL
      for (float& value : segment.value) value /= divisor_;
    }
    return segment;
  }

  /// For any rounding but `kSearch`. `peak` is that of the whole block.
  BLOCKSCALE_HD ScaleChoice choose(uint32_t peak) const { return with_multiplier(scale_for(peak)); }

  /// For any rounding. `block_error(choice)` sums `squared_error` over the block's segments.
  template <class BlockError>
  BLOCKSCALE_HD ScaleChoice choose(uint32_t peak, BlockError block_error) const {
    if constexpr (E::kBits == 4) {
      if (rounding_ == Rounding::kSearch) return search(scale_for(peak), block_error);
    }
    return choose(peak);
  }

  BLOCKSCALE_HD static Codes<E> encode(Segment segment, ScaleChoice choice) {
    if (choice.multiplier == 0) return {};
    BLOCKSCALE_UNROLL
    for (float& value : segment.value) value *= choice.multiplier;
    return narrow<Element, Codes<E>>(segment);
  }

  /// In units of the block's scale.
  BLOCKSCALE_HD static float squared_error(const Segment& segment, ScaleChoice choice) {
    float sum = 0;
    BLOCKSCALE_UNROLL
    for (const float value : segment.value) {
      const float error = fmaf(value, choice.multiplier, -Element::decode(Element::encode(value * choice.multiplier)));
      sum = fmaf(error, error, sum);
    }
    return sum;
  }

 private:
  using Element = E::Element;
  static constexpr uint32_t kNanScale = E::kIsNvfp4 ? 0x7F : E::kIsMx ? E8M0::kNan : kFloatNan;

  BLOCKSCALE_HD uint32_t scale_for(uint32_t peak) const {
    if (peak >= kFloatInfinity) return kNanScale;
    const auto magnitude = bits_as<float>(peak);
    if constexpr (E::kIsNvfp4) {
      const float wanted = fabsf(Element::over_max(magnitude) / tensor_scale_);
      if (!(fabsf(tensor_scale_) > 0)) return kNanScale;
      return E4M3::encode(rounding_ == Rounding::kTorchao ? fmaxf(wanted, 0x1p-6F) : wanted);
    } else if constexpr (E::kIsMx) {
      return std::max(mx_exponent(peak), 0);
    } else {
      return bits_as<uint32_t>(fmaxf(Element::over_max(magnitude), FLT_MIN));
    }
  }

  /// Each mode steps up to the next exponent from some significand on, so each is one addition to the peak's bits.
  BLOCKSCALE_HD int mx_exponent(uint32_t peak) const {
    constexpr uint32_t kFraction = 0x7FFFFF;
    uint32_t carry = 1U << (22 - Element::kMantissa);
    if (rounding_ == Rounding::kFloor) carry = 0;
    if (rounding_ == Rounding::kCeil) carry = kFraction;
    if (rounding_ == Rounding::kRceil) carry = kFraction - (bits_as<uint32_t>(Element::max()) & kFraction);
    return static_cast<int>((peak + carry) >> 23) - Element::kMaxExponent;
  }

  /// The multiplier is zero for a scale that is zero or NaN.
  BLOCKSCALE_HD ScaleChoice with_multiplier(uint32_t bits) const {
    if constexpr (E::kIsNvfp4) {
      const uint32_t usable = std::min(std::max(bits, 1U), uint32_t{E4M3::kMaxCode});
      const float multiplier = inverse_ / E4M3::decode(usable);
      return {bits, bits == usable ? multiplier : 0};
    } else if constexpr (E::kIsMx) {
      return {bits, bits == kNanScale ? 0 : E8M0::decode(254 - bits)};
    } else {
      return {bits, bits == kNanScale ? 0 : 1 / bits_as<float>(bits)};
    }
  }

  /// Tries the scales from about half the usual one, which clips the peak to half, to twice it. Past that each
  /// scale's codes are a subset of those of its half. Every block makes the same number of calls to `block_error`.
  template <class BlockError>
  BLOCKSCALE_HD ScaleChoice search(uint32_t start, BlockError block_error) const {
    constexpr int kPerOctave = E::kIsNvfp4 ? 8 : 1;
    constexpr int kLeast = E::kIsNvfp4 ? 1 : 0;
    ScaleChoice best = with_multiplier(start);
    const float start_multiplier = best.multiplier;
    float least_error = block_error(best);
    for (int step = -kPerOctave; step <= kPerOctave; ++step) {
      if (step == 0) continue;
      const int bits = std::clamp(static_cast<int>(start) + step, int{kLeast}, static_cast<int>(kNanScale) - 1);
      const ScaleChoice choice = with_multiplier(bits);
      const float unit = start_multiplier / choice.multiplier;
      const float error = block_error(choice) * unit * unit;
      if (start_multiplier != 0 && error < least_error) {
        best = choice;
        least_error = error;
      }
    }
    return best;
  }

  Rounding rounding_;
  float divisor_;
  float tensor_scale_;
  float inverse_ = 1;  ///< of `tensor_scale_`
};

}  // namespace blockscale

// The gated activations. They use only operations that IEEE 754 defines, so the CPU and the GPU get the same bits.
#pragma once

#include "blockscale/blockscale.h"
#include "core/segment.h"

namespace blockscale {

/// e^x for x <= 0, within 2^-22. It is zero from where it would be subnormal.
BLOCKSCALE_HD float exp_of_negative(float x) {
  // The sum's last bits are the biased exponent of the nearest power of two.
  constexpr float kAnchor = 0x1.8p23F + 127;
  x = fmaxf(x, -88);
  const float anchored = fmaf(x, 0x1.715476p0F, kAnchor);
  const float exponent = anchored - kAnchor;
  const float rest = fmaf(exponent, 0x1.05c61p-29F, fmaf(exponent, -0x1.62e43p-1F, x));
  float sum = 0x1.0fa7fcp-7F;
  for (const float coefficient : {0x1.573abap-5F, 0x1.555a6cp-3F, 0x1.fffdc4p-2F, 0x1.fffff6p-1F, 1.0F})
    sum = fmaf(sum, rest, coefficient);
  return sum * bits_as<float>(bits_as<uint32_t>(anchored) << 23);
}

/// 1 / x for x from 1 to 2: a parabola that is within 1%, and two of Newton's steps.
BLOCKSCALE_HD float reciprocal_near_one(float x) {
  float result = fmaf(fmaf(32.0F / 99, x, -144.0F / 99), x, 210.0F / 99);
  for (int step = 0; step < 2; ++step) result = fmaf(result, fmaf(-x, result, 1), result);
  return result;
}

BLOCKSCALE_HD float silu(float x) {
  const float small = exp_of_negative(-fabsf(x));
  return (x < 0 ? x * small : x) * reciprocal_near_one(1 + small);
}

/// The activation in fp32, rounded to `dtype`.
BLOCKSCALE_HD Segment apply_gate(Gate kind, const Segment& gate, Segment up, DType dtype) {
  switch (kind) {
    case Gate::kSilu:
      BLOCKSCALE_UNROLL
      for (int i = 0; i < kSegment; ++i) up.value[i] *= silu(gate.value[i]);
  }
  return with_float_type(dtype, [&]<class T>(T) { return widen<T>(narrow<T>(up)); });
}

}  // namespace blockscale

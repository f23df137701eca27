// Operands that stand for values which are never stored.
#pragma once

#include "core/gate.h"

namespace blockscale {

/// What a quantizer reads: `x`, or the activation of the gate `x` with `up`, which has the same shape and dtype.
struct Floats {
  Matrix x;
  Matrix up{};
  Gate gate = Gate::kSilu;
  bool is_gated = false;
};

/// Values past the end of the row read as zero.
BLOCKSCALE_HD Segment load_segment(const Floats& input, Position at) {
  const Segment x = load_segment(input.x, at);
  return input.is_gated ? apply_gate(input.gate, x, load_segment(input.up, at), input.x.dtype) : x;
}

/// `x` as `quantize` with the default rounding would give it.
struct Quantizing {
  Matrix x;
  Format format;
  Factor tensor_scale;
};

}  // namespace blockscale

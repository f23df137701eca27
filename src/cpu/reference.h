#pragma once

#include "core/problem.h"

namespace blockscale::cpu {

/// The definition of the right answer: exact operands, sums in float64, one rounding to fp32 and one to the output.
void reference_linear(const Problem& problem);

}  // namespace blockscale::cpu

#pragma once

#include "core/operands.h"

namespace blockscale {

Inputs inputs_of(const Activations& x, const Weight& w, const LinearOptions& options);

/// The arguments of `linear`, or of `grouped_linear` if the options have groups. It does not look at the workspace.
Problem validate_linear(const Activations& x, const Weight& w, const View& out, const LinearOptions& options);

}  // namespace blockscale

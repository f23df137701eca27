// Lists the GPU's algorithms that suit a workload.
#pragma once

#include <vector>

#include "core/algorithm.h"

namespace blockscale {

/// In no order. A batch-invariant workload gets those whose bits for a row do not depend on the data of other rows, in
/// every way of splitting K, whether that pays or not.
std::vector<Algorithm> enumerate(const Workload& work, const Gpu& gpu);

}  // namespace blockscale

// Batch invariance on the GPU. The tensor cores give an output the same bits in a tile of any size, so it is enough
// that all the calls with one weight add up K in one order.
#pragma once

#include "core/algorithm.h"

namespace blockscale {

/// All of an algorithm that the bits of its results depend on.
struct SumOrder {
  Kernel kernel = Kernel::kWgmma;
  int ways = 1;
  int split = 1;
  bool is_exact = false;
  bool ends_in_pass = false;  ///< a gated tile takes other rows of w together, and so may guard them otherwise

  static SumOrder of(const Algorithm& algorithm) {
    return {algorithm.kernel, algorithm.ways, algorithm.split, algorithm.is_exact, algorithm.ends == Ends::kInPass};
  }
  auto operator<=>(const SumOrder&) const = default;
};

/// The order that loses least over batches of all sizes. It depends on w, the GPU and the types, but not on the size or
/// the layout of x or the output.
SumOrder invariant_order(const Workload& work, const Gpu& gpu);

}  // namespace blockscale

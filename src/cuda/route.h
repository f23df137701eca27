// How one call to `linear` or `grouped_linear` runs on a GPU: it converts whichever operands its kernel cannot read, a
// panel at a time, and launches it.
#pragma once

#include "cuda/kernels.h"

namespace blockscale::gpu {

class Route {
 public:
  /// An empty `algorithm` is the planner's choice.
  Route(const Problem& problem, std::string_view algorithm);

  std::vector<std::string> algorithms() const;
  int64_t workspace_bytes() const { return x_scratch_.total() + w_scratch_.total() + sum_bytes(); }
  /// The gate and up rows of a warpgroup must be in one panel, and pass through its registers.
  bool can_gate() const;
  void run(void* workspace, Stream stream) const;

 private:
  /// The parts of an operand's workspace in bytes, in order.
  struct Scratch {
    int64_t staged = 0;      ///< x in 16 bits, or a transposed w with its rows contiguous
    int64_t codes = 0;       ///< x in 8 bits, or w repacked or folded
    int64_t row_scales = 0;  ///< the tensor scales of x, if they are derived

    int64_t total() const { return staged + codes + row_scales; }
  };

  Algorithm find(std::string_view name) const;
  int terms() const { return algorithm_.is_fp8() ? 1 : work_.terms; }
  int64_t staged_cols() const { return round_up(work_.k, kAtomCols) * terms(); }
  int folded_rows() const { return algorithm_.is_swapped ? algorithm_.tokens : algorithm_.groups * kGroupRows; }
  Scratch x_scratch(int64_t matrices, int64_t rows) const;
  Scratch w_scratch(int64_t matrices, int64_t rows) const;
  void choose_panels();
  /// Of the fp32 outputs that the kernel leaves for an ending in a pass.
  int64_t sum_bytes() const;

  Operand weight_panel(Range batches, Range rows, const Groups& groups, char* workspace, Stream stream) const;
  /// Sets `row_scale` if that is derived.
  Operand activation_panel(Range batches, Range rows, const Groups& groups, Factor& row_scale, char* workspace,
                           Stream stream) const;

  const Problem& problem_;
  const Gpu& gpu_;
  Workload work_;
  Algorithm algorithm_;
  Shape panel_;  ///< of the output
  Scratch x_scratch_;
  Scratch w_scratch_;
};

}  // namespace blockscale::gpu

#include <algorithm>

#include "cuda/cutlass/native.h"
#include "cuda/cutlass/row_writer.h"
#include "cuda/kernels.h"
#include "cuda/sums.h"
#include "cuda/vendor_operands.h"

namespace blockscale::gpu {
namespace {

/// Thor was 10.1 before CUDA 13, and does not run the code of that family.
bool suits(const NativeKernel& kernel, const Gpu& gpu) {
  return gpu.capability / 10 == kernel.family && gpu.capability != 101;
}

VendorOperands operands_for(const Problem& problem, const NativeKernel& kernel) {
  const ScaleOrder order = info(kernel.w_format).is_blockwise() ? ScaleOrder::kRowMajor : ScaleOrder::kSwizzled;
  return {problem, {.order = order}, {.order = order, .alignment = kernel.w_alignment}};
}

/// If the kernel cannot write the output itself, `finish` does.
bool needs_pass(const Problem& problem) {
  return !RowWriter::can_write(problem.output.out) || problem.output.has_epilogue();
}

int64_t pass_bytes(const Problem& problem) {
  return needs_pass(problem) ? round_up(sum_bytes(problem), VendorOperands::kAlignment) : 0;
}

std::string name_of(Format format) { return std::string(info(format).name); }

}  // namespace

const NativeKernel* CutlassVendor::find(const Problem& problem, const Gpu& gpu) const {
  const auto found = std::ranges::find_if(kernels_, [&](const NativeKernel& kernel) {
    return suits(kernel, gpu) && problem.x_format() == kernel.x_format && problem.format() == kernel.w_format;
  });
  return found != kernels_.end() ? &*found : nullptr;
}

std::string CutlassVendor::objection(const Problem& problem, const Gpu& gpu) const {
  if (std::ranges::none_of(kernels_, [&](const NativeKernel& kernel) { return suits(kernel, gpu); }))
    return "it needs a GPU of compute capability 10.0, 10.3, 12.0 or 12.1";
  if (std::string reason = VendorOperands::objection(problem); !reason.empty()) return reason;
  if (problem.transforms_output()) return "it cannot gate or quantize its output";
  const NativeKernel* kernel = find(problem, gpu);
  if (kernel == nullptr) {
    return "it has no kernel for an x in " + name_of(problem.quantized_x_format()) + " and a w in " +
           name_of(problem.format());
  }
  const auto [batch, n, k] = problem.w_shape();
  if (k % kernel->k_multiple != 0)
    return "it needs a K that is a multiple of " + std::to_string(kernel->k_multiple) + ", got " + std::to_string(k);
  // CUTLASS's layouts of scales have 32-bit strides.
  const int64_t rows = round_up(std::max(problem.x_shape().rows, n), kScaleTileRows);
  if (rows * round_up(ceil_div(k, info(kernel->w_format).block_cols), kScaleTileCols) > INT32_MAX)
    return "it needs fewer than 2^31 block scales in a matrix";
  return {};
}

std::vector<Offer> CutlassVendor::offers(const Problem& problem, const Gpu& gpu) const {
  const NativeKernel& kernel = *find(problem, gpu);
  const auto [rows, cols, depth] = kernel.tile;
  const std::string tile = std::to_string(rows) + "x" + std::to_string(cols);
  const int64_t spare = pass_bytes(problem) + kernel.workspace_bytes(problem.output.out.shape.batch, gpu.sms);
  return {{"cutlass_sm" + std::to_string(kernel.family * 10) + "_" + tile,
           "tile " + tile + "x" + std::to_string(depth) + ", cluster " + std::to_string(kernel.cluster) + ", " +
               std::to_string(kernel.stages) + " stages" + (needs_pass(problem) ? ", output by a second pass" : ""),
           operands_for(problem, kernel).workspace_bytes(spare)}};
}

void CutlassVendor::run(const Problem& problem, const Gpu& gpu, const Offer& /*offer*/, void* workspace,
                        Stream stream) const {
  const NativeKernel& kernel = *find(problem, gpu);
  const auto [x, w, output, spare] = operands_for(problem, kernel).convert(workspace, stream);
  if (!needs_pass(problem)) return kernel.run({x, w, output, problem.groups}, gpu.sms, spare, stream);
  const Matrix sums = sums_of(problem, spare);
  kernel.run({x, w, {.out = sums}, problem.groups}, gpu.sms, spare + pass_bytes(problem), stream);
  finish(sums, output, problem.groups, stream);
}

const Vendor& cutlass_vendor() {
  static const CutlassVendor vendor([] {
    std::vector<NativeKernel> kernels = sm100_kernels();
    std::ranges::copy(sm120_kernels(), std::back_inserter(kernels));
    return kernels;
  }());
  return vendor;
}

}  // namespace blockscale::gpu

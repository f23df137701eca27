#include "core/validate_groups.h"

namespace blockscale {
namespace {

void require_valid_lengths(Argument argument, const Groups& groups) {
  int64_t end = 0;
  for (int i = 0; i < groups.count; ++i) {
    const int64_t start = groups.bounds[i];
    const int length = groups.lengths[i];
    if (start < end || length < 0 || start + length > groups.limit) {
      argument.refuse(
          "start groups that follow each other within " + std::to_string(groups.limit) + " rows",
          std::to_string(length) + " rows from " + std::to_string(start) + " at index " + std::to_string(i));
    }
    end = start + length;
  }
}

void require_valid_values(Argument argument, const Groups& groups) {
  if (groups.lengths.data != nullptr) return require_valid_lengths(argument, groups);
  const bool has_counts = groups.arrangement == Arrangement::kCounts;
  for (int i = 0; i < groups.count + (has_counts ? 0 : 1); ++i) {
    const int value = groups.bounds[i];
    const auto refuse = [&](const std::string& needed) {
      argument.refuse(needed, std::to_string(value) + " at index " + std::to_string(i));
    };
    if (!has_counts && i == 0 && value != 0) refuse("start at 0");
    if (!has_counts && i > 0 && value < groups.bounds[i - 1]) refuse("not decrease");
    if (value < 0 || value > groups.limit) refuse("be from 0 to " + std::to_string(groups.limit));
    if (value != groups.bound(i)) refuse("be multiples of the block, " + std::to_string(groups.granule));
  }
}

}  // namespace

Indices to_indices(Argument argument, const View& view, int rank, Device device) {
  const bool is_wide = view.dtype == DType::kInt64;
  if (!is_wide && view.dtype != DType::kInt32) argument.refuse<TypeError>("be int32 or int64", to_string(view.dtype));
  if (view.sizes.rank() != rank)
    argument.refuse(rank == 1 ? "have one axis" : "have two axes", "shape " + to_string(view.sizes));
  shape_of(argument, view.sizes);
  require_device(argument, view, device);
  require_memory(argument, view);
  return {static_cast<const int32_t*>(view.data), view.strides[-1] * (is_wide ? 2 : 1), is_wide};
}

Groups to_groups(Argument argument, Arrangement arrangement, const View& bounds, const Dims& shape, Device device,
                 int granule, const View* lengths) {
  const Indices indices = to_indices(argument, bounds, 1, device);
  const bool has_counts = arrangement == Arrangement::kCounts;
  if (shape.rank() != (has_counts ? 3 : 2)) {
    argument.refuse(has_counts ? "come with a tensor of [E, M, K]" : "come with a tensor of two axes",
                    "one of shape " + to_string(shape));
  }
  if (has_counts) require_sizes(argument, bounds.sizes, {shape[0]});
  if (has_counts && shape[0] * shape[1] > kMaxExtent)
    argument.refuse("come with at most 2^30 rows in all", "a tensor of shape " + to_string(shape));
  const int64_t count = bounds.sizes[0] - (has_counts || lengths != nullptr ? 0 : 1);
  if (count < 1) argument.refuse("describe at least one group", "shape " + to_string(bounds.sizes));
  Groups groups{arrangement, indices, static_cast<int>(count),
                static_cast<int>(shape[arrangement == Arrangement::kAlongK ? -1 : -2]), granule};
  if (lengths != nullptr) {
    groups.lengths = to_indices({argument.call, "counts"}, *lengths, 1, device);
    require_sizes({argument.call, "counts"}, lengths->sizes, bounds.sizes);
  }
  if (!device.is_cuda()) require_valid_values(argument, groups);
  return groups;
}

Groups groups_of(Argument argument, const QuantizedTensor& q) {
  if ((q.scale_offsets || q.counts) && q.scale_layout != ScaleLayout::kSwizzledPacked)
    argument.refuse("have swizzled_packed scales, with scale_offsets or counts", "another layout");
  if (!q.offsets) return {};
  if (q.format == Format::kFp8_128x128)
    argument.refuse("have a format whose blocks cannot span two groups, with offsets", "fp8_128x128");
  if (q.scale_layout == ScaleLayout::kSwizzled) {
    argument.refuse("have linear, swizzled_packed, swizzled_spaced or swizzled_spaced_k scales, with offsets",
                    "swizzled");
  }
  const bool is_along_k = q.scale_layout == ScaleLayout::kSwizzledSpacedK;
  return to_groups(argument[".offsets"], is_along_k ? Arrangement::kAlongK : Arrangement::kOffsets, *q.offsets,
                   logical_shape(argument, q), q.data.device, is_along_k ? info(q.format).block_cols : 1,
                   q.counts ? &*q.counts : nullptr);
}

void place_scales(Argument argument, const View& scale_offsets, const Groups& groups, const View& scales,
                  QuantizedMatrix& q) {
  q.scale_offsets = to_indices(argument, scale_offsets, 1, scales.device);
  if (scale_offsets.sizes[0] != groups.count + 1) require_sizes(argument, scale_offsets.sizes, {groups.count});
  q.scale_count = scales.sizes.product();
  if (scales.device.is_cuda()) return;
  const int64_t cols = q.scale_strides.row;
  int64_t end = 0;
  for (int i = 0; i < groups.count; ++i) {
    const int64_t start = q.scale_offsets[i] * cols;
    const int64_t size = round_up(groups.extent(i).count, kScaleTileRows) * cols;
    if (size == 0) continue;
    const auto refuse = [&](const std::string& needed) {
      argument.refuse(needed, std::to_string(q.scale_offsets[i]) + " at index " + std::to_string(i));
    };
    if (start < end) refuse("leave each group whole tiles of 128");
    if (start % QuantizedMatrix::kScaleAlignment != 0) refuse("start each group on a multiple of 128 scales");
    end = start + size;
    if (end > q.scale_count) refuse("keep each group within the " + std::to_string(q.scale_count) + " scales");
  }
}

const std::optional<View>& agreed_offsets(Argument argument, const std::optional<View>& given,
                                          const QuantizedTensor& q) {
  if (given && q.offsets && given != q.offsets) {
    argument.refuse("be the same memory as the offsets that each quantized operand has", "another tensor");
  }
  return given ? given : q.offsets;  // NOLINT(bugprone-return-const-ref-from-parameter): callers keep its address
}

Dims with_group_axis(const Dims& shape, const Groups& groups) {
  return groups.arrangement == Arrangement::kOffsets ? Dims{groups.count, shape[0], shape[1]} : shape;
}

}  // namespace blockscale

#include "core/validate.h"

#include <numeric>

#include "core/text.h"
#include "core/validate_groups.h"

namespace blockscale {
namespace {

/// The stride of one axis that walks the first `axes` axes of `sizes` in order. An axis of size one has no say.
int64_t merged_stride(Argument argument, const Dims& sizes, const Dims& strides, int axes) {
  int64_t stride = 0;
  int64_t span = 1;
  if (sizes.product() == 0) return 0;
  for (int axis = axes - 1; axis >= 0; --axis) {
    if (sizes[axis] == 1) continue;
    if (span == 1) stride = strides[axis];
    if (strides[axis] != stride * span) {
      argument.refuse("have leading axes that one stride can walk",
                      "sizes " + to_string(sizes) + " with strides " + to_string(strides));
    }
    span *= sizes[axis];
  }
  return stride;
}

Strides strides_of(Argument argument, const Dims& sizes, const Dims& strides) {
  const int rank = sizes.rank();
  return {merged_stride(argument, sizes, strides, rank - 2), rank > 1 && sizes[-2] > 1 ? strides[-2] : 0,
          sizes[-1] > 1 ? strides[-1] : 1};
}

void require_dtype(Argument argument, const View& view, DType dtype) {
  if (view.dtype != dtype) argument.refuse<TypeError>("be " + to_string(dtype), to_string(view.dtype));
}

/// How many elements lie between the first and the last, both included.
int64_t extent_of(const View& view) {
  if (view.sizes.product() == 0) return 0;
  int64_t extent = 1;
  for (int axis = 0; axis < view.sizes.rank(); ++axis) extent += (view.sizes[axis] - 1) * view.strides[axis];
  return extent;
}

/// For a matrix whose rows are contiguous and do not touch: their pitch and length in bytes.
struct Rows {
  int64_t pitch = 0;
  int64_t length = 0;
};

Rows rows_of(const View& view) {
  const int rank = view.sizes.rank();
  if (rank < 2 || view.strides[-1] != 1) return {};
  int64_t pitch = 0;
  for (int axis = 0; axis < rank - 1; ++axis)
    pitch = view.sizes[axis] > 1 ? std::gcd(pitch, view.strides[axis]) : pitch;
  return {pitch * size_of(view.dtype), view.sizes[-1] * size_of(view.dtype)};
}

}  // namespace

std::string to_string(const Dims& dims) {
  return "[" + comma_list(dims, [](int64_t value) { return std::to_string(value); }) + "]";
}

std::string to_string(DType dtype) {
  return std::array{"bfloat16", "float16", "float32", "uint8", "int32", "int64"}[static_cast<int>(dtype)];
}

std::string to_string(Device device) { return device.is_cuda() ? "cuda:" + std::to_string(device.cuda_index) : "cpu"; }

bool is_contiguous(const View& view) {
  int64_t stride = 1;
  for (int axis = view.sizes.rank() - 1; axis >= 0; --axis) {
    if (view.sizes[axis] > 1 && view.strides[axis] != stride) return view.sizes.product() == 0;
    stride *= view.sizes[axis];
  }
  return true;
}

void require_device(Argument argument, const View& view, Device device) {
  if (view.device != device) argument.refuse("be on " + to_string(device), to_string(view.device));
}

void require_memory(Argument argument, const View& view) {
  if (view.strides.rank() != view.sizes.rank() || std::ranges::any_of(view.strides, [](int64_t s) { return s < 0; })) {
    argument.refuse("have one stride, not negative, for each of the sizes " + to_string(view.sizes),
                    to_string(view.strides));
  }
  if (view.data == nullptr && view.sizes.product() != 0) argument.refuse("point to memory", "a null pointer");
  if (!is_aligned(view.data, size_of(view.dtype))) argument.refuse("be aligned to its element size", "an odd address");
}

void require_sizes(Argument argument, const Dims& sizes, const Dims& needed) {
  if (sizes != needed) argument.refuse("have shape " + to_string(needed), to_string(sizes));
}

void require_writable(Argument argument, const View& view) {
  if (is_contiguous(view)) return;
  for (int axis = 0; axis < view.sizes.rank(); ++axis) {
    int64_t inner_extent = 1;
    for (int other = 0; other < view.sizes.rank(); ++other) {
      if (other == axis || view.strides[other] > view.strides[axis]) continue;
      inner_extent += (view.sizes[other] - 1) * view.strides[other];
    }
    if (view.sizes[axis] > 1 && view.strides[axis] < inner_extent) {
      argument.refuse("not overlap itself",
                      "sizes " + to_string(view.sizes) + " with strides " + to_string(view.strides));
    }
  }
}

void require_apart(Argument argument, const View& view, const View& input, const char* input_name,
                   const char* input_part) {
  const int64_t gap = reinterpret_cast<intptr_t>(input.data) - reinterpret_cast<intptr_t>(view.data);
  const int64_t view_bytes = extent_of(view) * size_of(view.dtype);
  const int64_t input_bytes = extent_of(input) * size_of(input.dtype);
  if (view_bytes == 0 || input_bytes == 0 || gap >= view_bytes || -gap >= input_bytes) return;
  // Different columns of one buffer interleave without touching.
  const Rows ours = rows_of(view);
  const Rows theirs = rows_of(input);
  const int64_t pitch = ours.length > 0 && theirs.length > 0 ? std::gcd(ours.pitch, theirs.pitch) : 0;
  if (pitch > 0) {
    const int64_t column = (gap % pitch + pitch) % pitch;
    if (column >= ours.length && column + theirs.length <= pitch) return;
  }
  argument.refuse(std::string("not share memory with ") + input_name + input_part, "overlapping buffers");
}

void require_divisor(Argument argument, const Factor& scale) {
  if (scale.value == 0 || !std::isfinite(scale.value))
    argument.refuse("be finite and not zero in fp32", std::to_string(scale.value));
}

Shape shape_of(Argument argument, const Dims& sizes) {
  const int rank = sizes.rank();
  if (rank == 0) argument.refuse("have at least one axis", "a scalar");
  Shape shape{1, rank > 1 ? sizes[-2] : 1, sizes[-1]};
  for (int axis = 0; axis < rank; ++axis) {
    const bool fits = sizes[axis] >= 0 && sizes[axis] <= kMaxExtent;
    if (fits && axis < rank - 2) shape.batch *= sizes[axis];
    if (!fits || shape.batch > kMaxExtent) {
      argument.refuse("have from 0 to 2^30 rows, columns and matrices", "shape " + to_string(sizes));
    }
  }
  return shape;
}

Storage storage_for(Argument argument, const Dims& shape, Format format, ScaleLayout layout, int64_t groups) {
  const FormatInfo f = info(format);
  const Shape matrix = shape_of(argument, shape);
  if (!f.is_blockwise() && matrix.cols % f.block_cols != 0) {
    argument.refuse(
        "have a last axis that is a multiple of " + std::to_string(f.block_cols) + " for " + std::string(f.name),
        "shape " + to_string(shape));
  }
  Storage storage{shape, shape, f.scale_dtype()};
  storage.data[-1] = matrix.cols / f.codes_per_byte;
  storage.scales[-1] = ceil_div(matrix.cols, f.block_cols);
  if (shape.rank() > 1) storage.scales[-2] = ceil_div(matrix.rows, f.block_rows);
  if (layout != ScaleLayout::kLinear) {
    if (shape.rank() == 1) storage.scales = {1, storage.scales[0]};
    storage.scales[-2] = round_up(storage.scales[-2], kScaleTileRows);
    storage.scales[-1] = round_up(storage.scales[-1], kScaleTileCols);
  }
  if (swizzles_groups(layout)) {
    if (groups < 1 || groups > kMaxExtent) {
      argument.refuse("come with offsets for " + std::string(kScaleLayoutNames[static_cast<int>(layout)]) + " scales",
                      "none");
    }
    // Each group but the last may leave up to a tile unused.
    const bool is_along_k = layout == ScaleLayout::kSwizzledSpacedK;
    storage.scales[is_along_k ? -1 : -2] += (groups - 1) * (is_along_k ? kScaleTileCols : kScaleTileRows);
    if (layout == ScaleLayout::kSwizzledPacked)
      storage.scales[-2] = std::min(storage.scales[-2], matrix.rows * kScaleTileRows);
  }
  return storage;
}

Dims logical_shape(Argument argument, const QuantizedTensor& q) {
  shape_of(argument[".data"], q.data.sizes);
  Dims shape = q.data.sizes;
  shape[-1] *= info(q.format).codes_per_byte;
  return shape;
}

Matrix to_matrix(Argument argument, const View& view) {
  if (view.dtype > DType::kFloat32)
    argument.refuse<TypeError>("be bfloat16, float16 or float32", to_string(view.dtype));
  const Shape shape = shape_of(argument, view.sizes);
  require_memory(argument, view);
  return {view.data, view.dtype, shape, strides_of(argument, view.sizes, view.strides)};
}

View broadcast(Argument argument, const View& view, const Dims& sizes, const char* target) {
  View whole{view.data, view.dtype, sizes, sizes, view.device};
  bool fits = view.sizes.rank() <= sizes.rank();
  for (int axis = -1; fits && axis >= -sizes.rank(); --axis) {
    const bool repeats = -axis > view.sizes.rank() || view.sizes[axis] == 1;
    fits = repeats || view.sizes[axis] == sizes[axis];
    whole.strides[axis] = repeats ? 0 : view.strides[axis];
  }
  if (!fits) argument.refuse("broadcast against " + (target + to_string(sizes)), "shape " + to_string(view.sizes));
  return whole;
}

Factor to_factor(Argument argument, const Scale& scale, const Dims& shape, Device device) {
  if (const auto* number = std::get_if<float>(&scale)) return {*number};
  const View& view = std::get<View>(scale);
  require_dtype(argument, view, DType::kFloat32);
  require_device(argument, view, device);
  require_memory(argument, view);
  const auto* data = static_cast<const float*>(view.data);
  if (view.sizes.product() == 1) return {1, data};

  Dims sizes = shape;
  sizes[-1] = 1;
  const Strides walk = strides_of(argument, sizes, broadcast(argument, view, sizes).strides);
  return {1, data, walk.batch, walk.row};
}

QuantizedMatrix to_matrix(Argument argument, const QuantizedTensor& q, bool takes_groups) {
  if (q.offsets && !takes_groups) argument.refuse("have no offsets in this call", "a tensor with groups");
  const Groups groups = groups_of(argument, q);
  const Argument data = argument[".data"];
  const Argument scales = argument[".scales"];
  const Dims shape = logical_shape(argument, q);
  // Wherever its scales are placed, a group needs no more than these.
  const Storage storage = storage_for(argument, shape, q.format, q.scale_layout,
                                      q.scale_offsets ? std::min(groups.count, 1) : groups.count);
  require_dtype(data, q.data, DType::kUInt8);
  require_memory(data, q.data);
  require_dtype(scales, q.scales, storage.scale_dtype);
  require_device(scales, q.scales, q.data.device);
  require_memory(scales, q.scales);

  Strides scale_strides;
  if (q.scale_layout == ScaleLayout::kLinear) {
    require_sizes(scales, q.scales.sizes, storage.scales);
    scale_strides = strides_of(scales, q.scales.sizes, q.scales.strides);
  } else {
    const bool may_be_larger = swizzles_groups(q.scale_layout) && !groups.are_along_k();
    const int64_t spare = q.scales.sizes.product() - storage.scales.product();
    if ((may_be_larger ? spare < 0 : spare != 0) || !is_contiguous(q.scales)) {
      scales.refuse((may_be_larger ? "be at least " : "be ") + std::to_string(storage.scales.product()) +
                        " contiguous values, the whole 128x4 tiles of " + to_string(storage.scales),
                    "sizes " + to_string(q.scales.sizes) + " with strides " + to_string(q.scales.strides));
    }
    scale_strides = {shape.rank() > 2 ? storage.scales[-2] * storage.scales[-1] : 0, storage.scales[-1], 1};
  }
  QuantizedMatrix matrix{
      q.format,
      q.scale_layout,
      shape_of(argument, shape),
      static_cast<uint8_t*>(q.data.data),
      strides_of(data, q.data.sizes, q.data.strides),
      q.scales.data,
      scale_strides,
      to_factor(argument[".tensor_scale"], q.tensor_scale, with_group_axis(shape, groups), q.data.device)};
  if (q.scale_offsets) place_scales(argument[".scale_offsets"], *q.scale_offsets, groups, q.scales, matrix);
  return matrix;
}

PreparedMatrix to_matrix(Argument argument, const PreparedWeight& w) {
  const Shape shape = shape_of(argument, w.shape);
  const Order order = order_for(w.format, w.activations);
  const int64_t bytes = PreparedLayout::of(w.format, shape.rows, shape.cols, order).bytes(shape.batch);
  void* storage = to_buffer(argument[".storage"], w.storage, bytes, w.storage.device);
  return PreparedMatrix::at(storage, w.format, shape, order,
                            to_factor(argument[".tensor_scale"], w.tensor_scale, w.shape, w.storage.device));
}

Gating to_gating(const char* call, Gate kind, std::optional<float> limit) {
  const Argument argument{call, "gate_limit"};
  if (limit && !Gating::clamps(kind))
    argument.refuse("come with a gate that clamps, gpt_oss or deepseek", "another gate");
  if (limit && !(*limit > 0)) argument.refuse("be positive", std::to_string(*limit));
  return {kind, limit.value_or(kind == Gate::kGptOss ? 7.0F : 10.0F)};
}

void* to_buffer(Argument argument, const View& view, int64_t bytes, Device device) {
  require_device(argument, view, device);
  require_memory(argument, view);
  const int64_t held = view.sizes.product() * size_of(view.dtype);
  if (held < bytes) argument.refuse("hold " + std::to_string(bytes) + " bytes", std::to_string(held));
  if (!is_contiguous(view)) argument.refuse("be contiguous", "strides " + to_string(view.strides));
  if (!is_aligned(view.data, 16)) argument.refuse("be aligned to 16 bytes", "an address that is not");
  return view.data;
}

}  // namespace blockscale

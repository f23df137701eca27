// The public calls that convert between floats, standard layouts and the prepared layout.
#include "core/backend.h"
#include "core/operands.h"
#include "core/recipe.h"

namespace blockscale {
namespace {

/// Checks `rounding` against the format, and replaces the default of an MX format by what it stands for.
Rounding resolve(Rounding rounding, Format format) {
  const FormatInfo f = info(format);
  const bool is_fp4 = f.codes_per_byte == 2;
  const bool is_mx = f.block_cols == Mxfp4::kBlock;
  if (rounding == Rounding::kDefault) return default_rounding(format);
  if (rounding == Rounding::kSearch ? is_fp4 : rounding == Rounding::kTorchao ? format == Format::kNvfp4 : is_mx) {
    return rounding;
  }
  const std::string offered = is_mx    ? std::string("floor, ceil, even, rceil") + (is_fp4 ? ", search" : "") + " or "
                              : is_fp4 ? "search, torchao or "
                                       : "";
  Argument{"quantize", "rounding"}.refuse("be " + offered + "the default for " + std::string(f.name),
                                          std::string(kRoundingNames[static_cast<int>(rounding)]));
}

void require_apart_from_scale(Argument argument, const View& written, const QuantizedTensor& q) {
  if (const auto* scale = std::get_if<View>(&q.tensor_scale))
    require_apart(argument, written, *scale, "q.tensor_scale");
}

/// For what a call writes while it reads `q`.
void require_apart(Argument argument, const View& written, const QuantizedTensor& q) {
  Inputs inputs;
  inputs.add("q", q);
  inputs.add("q.offsets", q.offsets);
  inputs.require_apart_from(argument, written);
}

/// `q` as the output of a call that reads `input`, and writes the logical shape `shape`.
QuantizedMatrix to_output(Argument argument, const QuantizedTensor& q, const View& input, const Dims& shape,
                          bool takes_groups) {
  const QuantizedMatrix matrix = to_matrix(argument, q, takes_groups);
  require_sizes(argument, logical_shape(argument, q), shape);
  require_device(argument, q.data, input.device);
  for (const auto& [part, view] : {std::pair{".data", &q.data}, std::pair{".scales", &q.scales}}) {
    require_writable(argument[part], *view);
    require_apart(argument[part], *view, input, "the input");
    require_apart_from_scale(argument[part], *view, q);
  }
  require_apart(argument[".scales"], q.scales, q.data, "q.data");
  return matrix;
}

/// A `FloatSource`, validated.
struct Input {
  Floats floats;
  Dims shape;
  Groups groups;
  std::vector<const View*> views;  ///< all that it reads

  /// `q` is what it will be quantized to, if that is known.
  Input(const char* call, const FloatSource& source, const QuantizedTensor* q)
      : floats{to_matrix({call, source.up ? "gate" : "x"}, source.x)}, shape(source.x.sizes), views{&source.x} {
    const Device device = source.x.device;
    floats.gate = to_gating(call, source.up ? source.gate : Gate::kSilu, source.gate_limit);
    if (source.up) {
      const Argument up{call, "up"};
      floats.up = to_matrix(up, *source.up);
      floats.is_gated = true;
      if (source.up->dtype != source.x.dtype)
        up.refuse<TypeError>("be " + to_string(source.x.dtype) + " as gate is", to_string(source.up->dtype));
      require_sizes(up, source.up->sizes, shape);
      require_device(up, *source.up, device);
      views.push_back(&*source.up);
    }
    if (q != nullptr && q->offsets) {
      groups = groups_of({call, "q"}, *q);
      views.push_back(&*q->offsets);
      if (q->scale_offsets) views.push_back(&*q->scale_offsets);
      if (q->counts) Argument{call, "q"}.refuse("have groups that leave no gaps", "one with counts");
    }
    if (source.rows) {
      const Argument rows{call, "rows"};
      floats.gather = to_indices(rows, *source.rows, 1, device);
      if (shape.rank() != 2) rows.refuse("come with an x of two axes", "one of shape " + to_string(shape));
      if (groups.are_along_k()) rows.refuse("come with groups of rows, or none", "groups along K");
      shape[0] = floats.gathered_rows = source.rows->sizes[0];
      // An empty tensor may have no address, which would read as no gather.
      if (shape[0] == 0) floats.x.shape.rows = floats.up.shape.rows = 0;
      views.push_back(&*source.rows);
    }
    if (source.counts) {
      if (groups.exist()) Argument{call, "counts"}.refuse("not come with offsets", "both");
      groups = to_groups({call, "counts"}, Arrangement::kCounts, *source.counts, shape, device);
      views.push_back(&*source.counts);
    }
  }
};

void derive(Argument target, const Input& input, const View& scale, Queue queue) {
  const Factor factor = to_factor(target, scale, with_group_axis(input.shape, input.groups), queue.device);
  if (!is_contiguous(scale)) target.refuse("be contiguous", "strides " + to_string(scale.strides));
  if (input.groups.exist() && factor.varies_by_row())
    target.refuse("be one value, or one for each group", "shape " + to_string(scale.sizes));
  for (const View* view : input.views) require_apart(target, scale, *view, "x");
  const int64_t count = scale.sizes.product();
  if (count > 0)
    backend_for(target.call, queue.device).derive_tensor_scale(input.floats, factor, count, input.groups, queue);
}

void derive(const FloatSource& source, const View& scale, Stream stream) {
  const Argument target{"derive_tensor_scale", "scale"};
  derive(target, Input(target.call, source, nullptr), scale, {source.x.device, stream});
}

}  // namespace

Storage storage_for(const Dims& shape, Format format, ScaleLayout layout, int64_t groups) {
  return storage_for({"quantize", "x"}, shape, format, layout, groups);
}

Dims shape_of(const QuantizedTensor& q) {
  const Argument argument{"QuantizedTensor", "q"};
  to_matrix(argument, q, true);
  return logical_shape(argument, q);
}

void derive_tensor_scale(const View& x, const View& scale, Stream stream) { derive({x}, scale, stream); }

void derive_tensor_scale(Gate kind, const View& gate, const View& up, const View& scale, Stream stream) {
  derive({gate, up, kind}, scale, stream);
}

void quantize(const View& x, const QuantizedTensor& q, Rounding rounding, Stream stream) {
  quantize_from({x}, q, {rounding}, stream);
}

void quantize(Gate kind, const View& gate, const View& up, const QuantizedTensor& q, Rounding rounding, Stream stream) {
  quantize_from({gate, up, kind}, q, {rounding}, stream);
}

void quantize_from(const FloatSource& source, const QuantizedTensor& q, const QuantizeOptions& options, Stream stream) {
  const Argument tensor_scale{"quantize", "tensor_scale"};
  const Input input("quantize", source, &q);
  QuantizedMatrix output;
  for (const View* view : input.views) output = to_output({"quantize", "q"}, q, *view, input.shape, true);
  require_divisor(tensor_scale, output.tensor_scale);
  const Rounding rounding = resolve(options.rounding, q.format);
  const Queue queue{q.data.device, stream};
  if (options.derives_tensor_scale) {
    const auto* scale = std::get_if<View>(&q.tensor_scale);
    if (scale == nullptr) tensor_scale.refuse<TypeError>("be a tensor to be derived", "a number");
    derive(tensor_scale, input, *scale, queue);
  }
  if (!output.shape.empty())
    backend_for("quantize", queue.device).quantize(input.floats, output, rounding, input.groups, queue);
}

void dequantize(const QuantizedTensor& q, const View& out, Stream stream) {
  const Argument source{"dequantize", "q"};
  const Argument target{"dequantize", "out"};
  const QuantizedMatrix input = to_matrix(source, q, true);
  const Matrix output = to_matrix(target, out);
  require_sizes(target, out.sizes, logical_shape(source, q));
  require_device(target, out, q.data.device);
  require_writable(target, out);
  require_apart(target, out, q);
  if (!input.shape.empty())
    backend_for(source.call, out.device).dequantize(input, output, groups_of(source, q), {out.device, stream});
}

QuantizedTensor with_scale_layout(const QuantizedTensor& q, ScaleLayout layout, const View& scales, Stream stream,
                                  const std::optional<View>& offsets) {
  constexpr const char* kCall = "with_scale_layout";
  const Argument source{kCall, "q"};
  const Argument target{kCall, "scales"};
  if (q.counts) source.refuse("have groups that leave no gaps", "one with counts");
  QuantizedTensor result{q.data,         scales, q.format,
                         q.tensor_scale, layout, agreed_offsets({kCall, "offsets"}, offsets, q)};
  // Only their layout says that groups run along K.
  if (q.scale_layout == ScaleLayout::kSwizzledSpacedK && layout == ScaleLayout::kLinear) result.offsets.reset();
  const QuantizedMatrix from = to_matrix(source, q, true);
  const QuantizedMatrix to = to_matrix({kCall, "result"}, result, true);
  const Groups groups = groups_of(source, result.offsets ? result : q);
  if (q.offsets && groups_of(source, q).arrangement != groups.arrangement) {
    Argument{kCall, "scale_layout"}.refuse("keep the axis of the groups",
                                           std::string(kScaleLayoutNames[static_cast<int>(layout)]));
  }
  require_writable(target, scales);
  require_apart(target, scales, q);
  if (!from.shape.empty()) backend_for(kCall, scales.device).copy_scales(from, to, groups, {scales.device, stream});
  return result;
}

int64_t prepared_bytes(const Dims& shape, Format format, std::optional<Format> activations) {
  const Shape matrix = shape_of({"prepare", "q"}, shape);
  return PreparedLayout::of(format, matrix.rows, matrix.cols, order_for(format, activations)).bytes(matrix.batch);
}

PreparedWeight prepare(const QuantizedTensor& q, const View& storage, Stream stream,
                       std::optional<Format> activations) {
  const Argument source{"prepare", "q"};
  const Argument target{"prepare", "storage"};
  const QuantizedMatrix input = to_matrix(source, q);
  PreparedWeight w{storage, logical_shape(source, q), q.format, q.tensor_scale, activations};
  if (w.shape.rank() != 2 && w.shape.rank() != 3) source.refuse("be [N, K] or [L, N, K]", to_string(w.shape));
  void* bytes = to_buffer(target, storage, prepared_bytes(w.shape, q.format, activations), q.data.device);
  require_apart(target, storage, q);
  if (!input.shape.empty()) {
    const auto output =
        PreparedMatrix::at(bytes, q.format, input.shape, order_for(q.format, activations), input.tensor_scale);
    backend_for(source.call, storage.device).prepare(input, output, {storage.device, stream});
  }
  return w;
}

void unpack(const PreparedWeight& w, const QuantizedTensor& q, Stream stream) {
  const Argument target{"unpack", "q"};
  const PreparedMatrix input = to_matrix({"unpack", "w"}, w);
  if (q.format != w.format) {
    target[".format"].refuse("be " + std::string(info(w.format).name), std::string(info(q.format).name));
  }
  if (q.scale_layout != ScaleLayout::kLinear)
    target[".scale_layout"].refuse("be linear", std::string(kScaleLayoutNames[static_cast<int>(q.scale_layout)]));
  const QuantizedMatrix output = to_output(target, q, w.storage, w.shape, false);
  if (!input.shape.empty()) backend_for(target.call, q.data.device).unpack(input, output, {q.data.device, stream});
}

}  // namespace blockscale

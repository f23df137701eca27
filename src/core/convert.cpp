// The public calls that convert between floats, standard layouts and the prepared layout.
#include "core/backend.h"
#include "core/recipe.h"
#include "core/validate.h"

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

/// `q` as the output of a call that reads `input`, which has the logical shape `shape`.
QuantizedMatrix to_output(Argument argument, const QuantizedTensor& q, const View& input, const Dims& shape) {
  const QuantizedMatrix matrix = to_matrix(argument, q);
  require_sizes(argument, logical_shape(argument, q), shape);
  require_device(argument, q.data, input.device);
  for (const auto& [part, view] : {std::pair{".data", &q.data}, std::pair{".scales", &q.scales}}) {
    require_writable(argument[part], *view);
    require_apart(argument[part], *view, input, "the input");
  }
  return matrix;
}

Floats to_floats(const char* call, Gate kind, const View& gate, const View& up) {
  const Argument second{call, "up"};
  const Floats input{to_matrix({call, "gate"}, gate), to_matrix(second, up), kind, true};
  if (up.dtype != gate.dtype)
    second.refuse<TypeError>("be " + to_string(gate.dtype) + " as gate is", to_string(up.dtype));
  require_sizes(second, up.sizes, gate.sizes);
  require_device(second, up, gate.device);
  return input;
}

/// `views` are those that `input` was made from. They agree in shape and device.
void derive_from(const Floats& input, std::initializer_list<View> views, const View& scale, Stream stream) {
  const Argument target{"derive_tensor_scale", "scale"};
  const View& x = *views.begin();
  const Factor factor = to_factor(target, scale, x.sizes, x.device);
  if (!is_contiguous(scale)) target.refuse("be contiguous", "strides " + to_string(scale.strides));
  for (const View& view : views) require_apart(target, scale, view, "x");
  const int64_t count = scale.sizes.product();
  if (count > 0) backend_for(target.call, x.device).derive_tensor_scale(input, factor, count, {x.device, stream});
}

void quantize_from(const Floats& input, std::initializer_list<View> views, const QuantizedTensor& q, Rounding rounding,
                   Stream stream) {
  QuantizedMatrix output;
  for (const View& view : views) output = to_output({"quantize", "q"}, q, view, view.sizes);
  require_divisor({"quantize", "tensor_scale"}, output.tensor_scale);
  rounding = resolve(rounding, q.format);
  const Device device = q.data.device;
  if (!output.shape.empty()) backend_for("quantize", device).quantize(input, output, rounding, {device, stream});
}

}  // namespace

Storage storage_for(const Dims& shape, Format format, ScaleLayout layout) {
  return storage_for({"quantize", "x"}, shape, format, layout);
}

Dims shape_of(const QuantizedTensor& q) {
  const Argument argument{"QuantizedTensor", "q"};
  to_matrix(argument, q);
  return logical_shape(argument, q);
}

void derive_tensor_scale(const View& x, const View& scale, Stream stream) {
  derive_from({to_matrix({"derive_tensor_scale", "x"}, x)}, {x}, scale, stream);
}

void derive_tensor_scale(Gate kind, const View& gate, const View& up, const View& scale, Stream stream) {
  derive_from(to_floats("derive_tensor_scale", kind, gate, up), {gate, up}, scale, stream);
}

void quantize(const View& x, const QuantizedTensor& q, Rounding rounding, Stream stream) {
  quantize_from({to_matrix({"quantize", "x"}, x)}, {x}, q, rounding, stream);
}

void quantize(Gate kind, const View& gate, const View& up, const QuantizedTensor& q, Rounding rounding, Stream stream) {
  quantize_from(to_floats("quantize", kind, gate, up), {gate, up}, q, rounding, stream);
}

void dequantize(const QuantizedTensor& q, const View& out, Stream stream) {
  const Argument source{"dequantize", "q"};
  const Argument target{"dequantize", "out"};
  const QuantizedMatrix input = to_matrix(source, q);
  const Matrix output = to_matrix(target, out);
  require_sizes(target, out.sizes, logical_shape(source, q));
  require_device(target, out, q.data.device);
  require_writable(target, out);
  require_apart(target, out, q.data, "q.data");
  require_apart(target, out, q.scales, "q.scales");
  if (!input.shape.empty()) backend_for(source.call, out.device).dequantize(input, output, {out.device, stream});
}

QuantizedTensor with_scale_layout(const QuantizedTensor& q, ScaleLayout layout, const View& scales, Stream stream) {
  constexpr const char* kCall = "with_scale_layout";
  const Argument target{kCall, "scales"};
  const QuantizedTensor result{q.data, scales, q.format, q.tensor_scale, layout};
  const QuantizedMatrix from = to_matrix({kCall, "q"}, q);
  const QuantizedMatrix to = to_matrix({kCall, "result"}, result);
  require_writable(target, scales);
  require_apart(target, scales, q.data, "q.data");
  require_apart(target, scales, q.scales, "q.scales");
  if (!from.shape.empty()) backend_for(kCall, scales.device).copy_scales(from, to, {scales.device, stream});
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
  require_apart(target, storage, q.data, "q.data");
  require_apart(target, storage, q.scales, "q.scales");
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
  if (q.scale_layout != ScaleLayout::kLinear) target[".scale_layout"].refuse("be linear", "swizzled");
  const QuantizedMatrix output = to_output(target, q, w.storage, w.shape);
  if (!input.shape.empty()) backend_for(target.call, q.data.device).unpack(input, output, {q.data.device, stream});
}

}  // namespace blockscale

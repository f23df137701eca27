// The public calls that convert between floats, standard layouts and the prepared layout.
#include "core/backend.h"
#include "core/validate.h"

namespace blockscale {
namespace {

/// Checks `rounding` against the format, and replaces the default of an MX format by what it stands for.
Rounding resolve(Rounding rounding, Format format) {
  const FormatInfo f = info(format);
  const bool is_fp4 = f.codes_per_byte == 2;
  const bool is_mx = f.block_cols == Mxfp4::kBlock;
  if (rounding == Rounding::kDefault) return !is_mx ? rounding : is_fp4 ? Rounding::kEven : Rounding::kRceil;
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
  constexpr const char* kCall = "derive_tensor_scale";
  const Matrix input = to_matrix({kCall, "x"}, x);
  const Factor factor = to_factor({kCall, "scale"}, scale, x.sizes, x.device);
  if (!is_contiguous(scale)) Argument{kCall, "scale"}.refuse("be contiguous", "strides " + to_string(scale.strides));
  require_apart({kCall, "scale"}, scale, x, "x");
  const int64_t count = scale.sizes.product();
  if (count > 0) backend_for(kCall, x.device).derive_tensor_scale(input, factor, count, {x.device, stream});
}

void quantize(const View& x, const QuantizedTensor& q, Rounding rounding, Stream stream) {
  const Matrix input = to_matrix({"quantize", "x"}, x);
  const QuantizedMatrix output = to_output({"quantize", "q"}, q, x, x.sizes);
  if (const float scale = output.tensor_scale.value; scale == 0 || !std::isfinite(scale)) {
    Argument{"quantize", "tensor_scale"}.refuse("be finite and not zero in fp32", std::to_string(scale));
  }
  rounding = resolve(rounding, q.format);
  if (!input.shape.empty()) backend_for("quantize", x.device).quantize(input, output, rounding, {x.device, stream});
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

int64_t prepared_bytes(const Dims& shape, Format format) {
  const Shape matrix = shape_of({"prepare", "q"}, shape);
  return PreparedLayout::of(format, matrix.rows, matrix.cols).bytes(matrix.batch);
}

PreparedWeight prepare(const QuantizedTensor& q, const View& storage, Stream stream) {
  const Argument source{"prepare", "q"};
  const Argument target{"prepare", "storage"};
  const QuantizedMatrix input = to_matrix(source, q);
  PreparedWeight w{storage, logical_shape(source, q), q.format, q.tensor_scale};
  if (w.shape.rank() != 2 && w.shape.rank() != 3) source.refuse("be [N, K] or [L, N, K]", to_string(w.shape));
  void* bytes = to_buffer(target, storage, prepared_bytes(w.shape, q.format), q.data.device);
  require_apart(target, storage, q.data, "q.data");
  require_apart(target, storage, q.scales, "q.scales");
  if (!input.shape.empty()) {
    const auto output = PreparedMatrix::at(bytes, q.format, input.shape, input.tensor_scale);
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

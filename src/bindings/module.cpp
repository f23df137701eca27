// The tvm-ffi exports that the Python package calls. They convert arguments and exceptions, and check nothing else.
#include "export.h"

namespace blockscale {
namespace {

ffi::Shape to_shape(const Dims& dims) { return {dims.begin(), dims.end()}; }

struct WgradCall {
  explicit WgradCall(Reader& in)
      : a(in.quantized()), b(in.quantized()), offsets(in.optional_view("offsets")), out(in.result()) {}

  QuantizedTensor a;
  QuantizedTensor b;
  std::optional<View> offsets;
  View out;
};

struct MoeCall {
  explicit MoeCall(Reader& in)
      : x(in.view("x")),
        layer{in.projection("gate_up_bias", "gate_up_activation_scale"),
              in.projection("down_bias", "down_activation_scale"),
              in.gate(),
              in.gate_limit(),
              in.activation_format(),
              in.integer() != 0,
              in.integer() != 0},
        top_k{in.view("expert_ids"), in.view("expert_weights")},
        out(in.view("out")) {}

  View x;
  MoeLayer layer;
  TopK top_k;
  View out;
};

namespace exports {

ffi::Any parse_format(Reader& in) { return static_cast<int>(blockscale::parse_format(in.text("format"))); }

ffi::Any parse_scale_layout(Reader& in) {
  return static_cast<int>(blockscale::parse_scale_layout(in.text("scale_layout")));
}

ffi::Any storage_for(Reader& in) {
  const Dims shape = in.dims();
  const Format format = in.format();
  const ScaleLayout layout = in.layout();
  const Storage storage = blockscale::storage_for(shape, format, layout, in.integer());
  return ffi::Array<ffi::Shape>{to_shape(storage.data), to_shape(storage.scales)};
}

ffi::Any shape_of(Reader& in) { return to_shape(blockscale::shape_of(in.quantized())); }

ffi::Any quantize(Reader& in) {
  const FloatSource source = in.floats();
  const QuantizedTensor q = in.quantized();
  quantize_from(source, q, {parse_rounding(in.text("rounding")), in.integer() != 0}, in.stream());
  return nullptr;
}

ffi::Any with_scale_layout(Reader& in) {
  const QuantizedTensor q = in.quantized();
  const ScaleLayout layout = in.layout();
  const View scales = in.view("scales");
  blockscale::with_scale_layout(q, layout, scales, in.stream(), in.optional_view("offsets"));
  return nullptr;
}

ffi::Any dequantize(Reader& in) {
  const QuantizedTensor q = in.quantized();
  blockscale::dequantize(q, in.view("dtype"), in.stream());
  return nullptr;
}

ffi::Any prepared_bytes(Reader& in) {
  const Dims shape = in.dims();
  const Format format = in.format();
  return blockscale::prepared_bytes(shape, format, in.activation_format());
}

ffi::Any prepare(Reader& in) {
  const QuantizedTensor q = in.quantized();
  const View storage = in.view("storage");
  blockscale::prepare(q, storage, in.stream(), in.activation_format());
  return nullptr;
}

ffi::Any unpack(Reader& in) {
  const Weight w = in.weight();
  blockscale::unpack(std::get<PreparedWeight>(w), in.quantized(), in.stream());
  return nullptr;
}

ffi::Any linear(Reader& in) {
  const LinearCall call(in);
  return try_linear(call.x, call.w, call.out, call.options, in.stream());
}

ffi::Any workspace_bytes(Reader& in) {
  const LinearCall call(in);
  return blockscale::workspace_bytes(call.x, call.w, call.out, call.options);
}

/// Each value is "result", "aux" and its index, "constant" and a number, or an operation and the numbers of earlier
/// values.
ffi::Any compile_epilogue(Reader& in) {
  std::vector<Expression> values;
  const auto earlier = [&] { return values.at(in.integer()); };
  while (in.has_more()) {
    const std::string name = in.text("epilogue");
    if (name == "result") {
      values.push_back(Expression::result());
    } else if (name == "aux") {
      values.push_back(Expression::aux(static_cast<int>(in.integer())));
    } else if (name == "constant") {
      values.emplace_back(std::get<float>(in.scale("epilogue")));
    } else if (name == "same") {
      values.push_back(earlier());
    } else if (name == "where") {
      const std::array inputs{earlier(), earlier(), earlier()};
      values.push_back(where(inputs[0], inputs[1], inputs[2]));
    } else if (const Operation operation = parse_operation(name); operation >= Operation::kAbs) {
      values.emplace_back(operation, earlier());
    } else {
      values.push_back({operation, earlier(), earlier()});
    }
  }
  return ffi::Shape(blockscale::compile_epilogue(values.at(values.size() - 1)));
}

ffi::Any grouped_linear(Reader& in) { return linear(in); }

ffi::Any grouped_wgrad(Reader& in) {
  const WgradCall call(in);
  blockscale::grouped_wgrad(call.a, call.b, call.offsets, call.out, in.view("workspace"), in.stream());
  return nullptr;
}

ffi::Any grouped_wgrad_workspace_bytes(Reader& in) {
  const WgradCall call(in);
  return blockscale::grouped_wgrad_workspace_bytes(call.a, call.b, call.offsets, call.out);
}

ffi::Any moe(Reader& in) {
  const MoeCall call(in);
  blockscale::moe(call.x, call.layer, call.top_k, call.out, in.view("workspace"), in.stream());
  return nullptr;
}

ffi::Any moe_workspace_bytes(Reader& in) {
  const MoeCall call(in);
  return blockscale::moe_workspace_bytes(call.x, call.layer, call.top_k, call.out);
}

ffi::Any build_info(Reader& /*in*/) {
  const BuildInfo build = blockscale::build_info();
  ffi::Array<ffi::String> kernels;
  for (const std::string& name : build.kernels) kernels.push_back(name);
  return ffi::Array<ffi::Any>{build.version, build.compiler, build.cuda, kernels};
}

}  // namespace exports

}  // namespace
}  // namespace blockscale

BLOCKSCALE_EXPORT(parse_format, "QuantizedTensor")
BLOCKSCALE_EXPORT(parse_scale_layout, "QuantizedTensor")
BLOCKSCALE_EXPORT(storage_for, "quantize")
BLOCKSCALE_EXPORT(shape_of, "QuantizedTensor")
BLOCKSCALE_EXPORT(quantize, "quantize")
BLOCKSCALE_EXPORT(dequantize, "dequantize")
BLOCKSCALE_EXPORT(with_scale_layout, "with_scale_layout")
BLOCKSCALE_EXPORT(prepared_bytes, "prepare")
BLOCKSCALE_EXPORT(prepare, "prepare")
BLOCKSCALE_EXPORT(unpack, "unpack")
BLOCKSCALE_EXPORT(linear, "linear")
BLOCKSCALE_EXPORT(workspace_bytes, "linear")
BLOCKSCALE_EXPORT(compile_epilogue, "linear")
BLOCKSCALE_EXPORT(grouped_linear, "grouped_linear")
BLOCKSCALE_EXPORT(grouped_wgrad, "grouped_wgrad")
BLOCKSCALE_EXPORT(grouped_wgrad_workspace_bytes, "grouped_wgrad")
BLOCKSCALE_EXPORT(moe, "moe")
BLOCKSCALE_EXPORT(moe_workspace_bytes, "moe")
BLOCKSCALE_EXPORT(build_info, "info")

// Turns the arguments of a tvm-ffi call into the library's types.
#pragma once

#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include "blockscale/blockscale.h"

namespace blockscale {

namespace ffi = tvm::ffi;

/// The first value of each operand. python/blockscale/_native.py has the same numbers.
/// `kBatchLast` is a quantized operand whose codes, and the result of the call, have any batch axis last.
enum class Kind : uint8_t { kFloat, kQuantized, kPrepared, kPlaced, kBatchLast };

/// Reads a call's arguments in order.
class Reader {
 public:
  Reader(const char* call, ffi::PackedArgs args) : call_(call), args_(args) {}

  int64_t integer() { return next().cast<int64_t>(); }
  Format format() { return static_cast<Format>(integer()); }
  ScaleLayout layout() { return static_cast<ScaleLayout>(integer()); }

  ffi::Shape shape() { return next().cast<ffi::Shape>(); }

  Dims dims() {
    const ffi::Shape sizes = shape();
    return Dims(std::span(sizes.data(), sizes.size()));
  }

  std::string text(const char* name, bool is_optional = false) {
    const ffi::AnyView value = next();
    return is_optional && value == nullptr ? std::string() : to_text(name, value);
  }

  std::optional<Format> activation_format() {
    const ffi::AnyView value = next();
    return value == nullptr ? std::nullopt : std::optional(parse_format(to_text("activations", value)));
  }

  View view(const char* name) { return to_view(name, next()); }

  std::optional<View> optional_view(const char* name) {
    const ffi::AnyView value = next();
    return value == nullptr ? std::nullopt : std::optional(to_view(name, value));
  }

  /// What a product of the operands read so far is written to.
  View result() { return with_batch_first(view("out")); }

  Scale scale(const char* name) { return optional_scale(name).value_or(1.0F); }

  std::optional<Scale> optional_scale(const char* name) {
    const ffi::AnyView value = next();
    if (value == nullptr) return std::nullopt;
    if (const auto number = value.try_cast<double>()) return static_cast<float>(*number);
    return to_view(name, value);
  }

  QuantizedTensor quantized() { return quantized_parts(kind()); }

  Gate gate() { return parse_gate(text("gate")); }

  std::optional<float> gate_limit() {
    const ffi::AnyView value = next();
    const auto number = value.try_cast<double>();
    if (!number && value != nullptr) refuse<TypeError>("gate_limit", "be a number, got " + value.GetTypeKey());
    return number ? std::optional(static_cast<float>(*number)) : std::nullopt;
  }

  FloatSource floats() {
    return {view("x"), optional_view("x"), gate(), gate_limit(), optional_view("rows"), optional_view("counts")};
  }

  Projection projection(const char* bias, const char* activation_scale) {
    return {weight(), optional_view(bias), optional_scale(activation_scale)};
  }

  bool has_more() const { return position_ < args_.size(); }

  Activations activations() {
    const Kind own = kind();
    if (own == Kind::kFloat) return view("x");
    return quantized_parts(own);
  }

  Weight weight() {
    if (const Kind own = kind(); own != Kind::kPrepared) return quantized_parts(own);
    return PreparedWeight{view("w"), dims(), format(), scale("tensor_scale"), activation_format()};
  }

  /// The framework's current stream. Every call reads its first tensor in a statement before it asks for this.
  Stream stream() const { return device_.is_cuda() ? TVMFFIEnvGetStream(kDLCUDA, device_.cuda_index) : nullptr; }

 private:
  ffi::AnyView next() {
    if (position_ == args_.size()) throw TypeError(std::string(call_) + ": too few arguments");
    return args_[position_++];
  }

  Kind kind() { return static_cast<Kind>(integer()); }

  QuantizedTensor quantized_parts(Kind kind) {
    QuantizedTensor q{view("data"),          view("scales"), format(),
                      scale("tensor_scale"), layout(),       optional_view("offsets")};
    is_batch_last_ = kind == Kind::kBatchLast;
    q.data = with_batch_first(q.data);
    if (kind == Kind::kPlaced) {
      q.scale_offsets = view("scale_offsets");
      q.counts = optional_view("counts");
    }
    return q;
  }

  View with_batch_first(View view) const {
    if (!is_batch_last_ || view.sizes.rank() != 3) return view;
    for (Dims* dims : {&view.sizes, &view.strides}) *dims = {(*dims)[2], (*dims)[0], (*dims)[1]};
    return view;
  }

  template <class Error>
  [[noreturn]] void refuse(const char* name, const std::string& complaint) const {
    throw Error(std::string(call_) + ": " + name + " must " + complaint);
  }

  std::string to_text(const char* name, ffi::AnyView value) const {
    const auto string = value.try_cast<std::string>();
    if (!string) refuse<TypeError>(name, "be a string, got " + value.GetTypeKey());
    return *string;
  }

  DType to_dtype(const char* name, DLDataType dtype) const {
    if (dtype == DLDataType{kDLBfloat, 16, 1}) return DType::kBFloat16;
    if (dtype == DLDataType{kDLFloat, 16, 1}) return DType::kFloat16;
    if (dtype == DLDataType{kDLFloat, 32, 1}) return DType::kFloat32;
    if (dtype == DLDataType{kDLUInt, 8, 1}) return DType::kUInt8;
    if (dtype == DLDataType{kDLInt, 32, 1}) return DType::kInt32;
    if (dtype == DLDataType{kDLInt, 64, 1}) return DType::kInt64;
    const std::string_view argument = name;
    // Whoever passes codes and scales by their own dtypes has checked those.
    if ((argument == "data" || argument == "scales") && dtype.bits * dtype.lanes == 8) return DType::kUInt8;
    const bool is_index =
        argument.ends_with("offsets") || argument == "counts" || argument == "rows" || argument == "expert_ids";
    const char* needed = argument == "workspace"                               ? "uint8"
                         : is_index                                            ? "int32 or int64"
                         : argument == "alpha" || argument.ends_with("_scale") ? "float32"
                                                                               : "bfloat16, float16 or float32";
    refuse<TypeError>(name, std::string("be ") + needed + ", got " + std::string(ffi::DLDataTypeToString(dtype)));
  }

  View to_view(const char* name, ffi::AnyView value) {
    const auto found = value.try_cast<DLTensor*>();
    if (!found || *found == nullptr) refuse<TypeError>(name, "be a tensor, got " + value.GetTypeKey());
    const DLTensor& tensor = **found;
    Device device;
    if (tensor.device.device_type == kDLCUDA) {
      device = device_ = Device::cuda(tensor.device.device_id);
    } else if (tensor.device.device_type != kDLCPU && tensor.device.device_type != kDLCUDAHost) {
      refuse<ValueError>(
          name, "be on the CPU or a CUDA device, got DLPack device type " + std::to_string(tensor.device.device_type));
    }
    const auto rank = static_cast<size_t>(tensor.ndim);
    return {static_cast<char*>(tensor.data) + tensor.byte_offset, to_dtype(name, tensor.dtype),
            Dims(std::span(tensor.shape, rank)), Dims(std::span(tensor.strides, rank)), device};
  }

  const char* call_;
  ffi::PackedArgs args_;
  int position_ = 0;
  Device device_;
  bool is_batch_last_ = false;
};

}  // namespace blockscale

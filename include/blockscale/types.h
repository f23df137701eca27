// The nouns of the API. None of them owns memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <variant>
#include <vector>

namespace blockscale {

/// A wrong shape, device, buffer size or option. Thrown before anything is launched or written.
struct ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// A wrong element type. Thrown before anything is launched or written.
struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

enum class Format : uint8_t { kNvfp4, kMxfp4, kMxfp8, kMxfp8E5m2, kFp8_1x128, kFp8_128x128 };
enum class ScaleLayout : uint8_t { kLinear, kSwizzled };

/// How `quantize` picks a block's scale; see docs/formats.md.
enum class Rounding : uint8_t { kDefault, kFloor, kCeil, kEven, kRceil, kSearch, kTorchao };

/// Codes and one-byte scales are `kUInt8`, whatever they encode.
enum class DType : uint8_t { kBFloat16, kFloat16, kFloat32, kUInt8 };

struct Device {
  int cuda_index = -1;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {index}; }
  constexpr bool is_cuda() const { return cuda_index >= 0; }
  bool operator==(const Device&) const = default;
};

/// A `cudaStream_t`. Calls on the CPU ignore it.
using Stream = void*;

/// The sizes or the strides of a tensor.
class Dims {
 public:
  static constexpr int kMaxRank = 8;

  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const int64_t> values);

  int rank() const { return rank_; }
  /// A negative axis counts from the end.
  int64_t& operator[](int axis) { return values_[axis < 0 ? axis + rank_ : axis]; }
  int64_t operator[](int axis) const { return values_[axis < 0 ? axis + rank_ : axis]; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + rank_; }
  int64_t product() const;
  bool operator==(const Dims&) const = default;

 private:
  std::array<int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

/// A strided tensor. Strides count elements.
struct View {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Dims sizes;
  Dims strides;
  Device device;

  /// A row-major tensor with no gaps.
  static View contiguous(const void* data, DType dtype, const Dims& sizes, Device device = {});
};

/// A multiplier: a number, or an fp32 tensor that is read on the device when the call runs.
using Scale = std::variant<float, View>;

/// Codes and block scales in a standard layout; see docs/formats.md.
struct QuantizedTensor {
  View data;    ///< `[..., rows, K]`, or `[..., rows, K/2]` for FP4
  View scales;  ///< `[..., row blocks, K blocks]`, or whole 128x4 tiles
  Format format = Format::kNvfp4;
  Scale tensor_scale = 1.0F;  ///< broadcasts against `[..., rows, 1]`
  ScaleLayout scale_layout = ScaleLayout::kLinear;
};

/// A weight as `prepare` laid it out. The layout changes between releases, so never store it. Only `prepare` may
/// write `storage`: kernels start to read it while the kernel before them in the stream is still running.
struct PreparedWeight {
  View storage;
  Dims shape;
  Format format = Format::kNvfp4;
  Scale tensor_scale = 1.0F;
  std::optional<Format> activations{};  ///< as given to `prepare`
};

using Activations = std::variant<View, QuantizedTensor>;
using Weight = std::variant<QuantizedTensor, PreparedWeight>;

struct LinearOptions {
  std::optional<View> bias;       ///< `[N]`, or `[L, N]` for a batch
  Scale alpha = 1.0F;             ///< one value
  std::string_view algorithm;     ///< a name from `algorithms`; empty for the default
  std::optional<View> workspace;  ///< at least `workspace_bytes` contiguous bytes

  std::optional<Format> activations{};      ///< quantizes a float x to this format first
  std::optional<Scale> activation_scale{};  ///< the tensor scale for that; for NVFP4 each row's own by default
  bool approximate = false;                 ///< lets the GPU round NVFP4 weights, and x, to FP8
};

}  // namespace blockscale

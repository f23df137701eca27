// The nouns of the API. None of them owns memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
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

/// The last three swizzle the scales of each group on their own; see docs/experts.md.
enum class ScaleLayout : uint8_t { kLinear, kSwizzled, kSwizzledPacked, kSwizzledSpaced, kSwizzledSpacedK };

/// How a gate and an up projection combine; see docs/formats.md.
enum class Gate : uint8_t { kSilu, kGelu, kGeluTanh, kGptOss, kDeepseek };

/// How `quantize` picks a block's scale; see docs/formats.md.
enum class Rounding : uint8_t { kDefault, kFloor, kCeil, kEven, kRceil, kSearch, kTorchao };

/// Codes and one-byte scales are `kUInt8`, whatever they encode. Offsets, counts and indices are `kInt32` or `kInt64`.
enum class DType : uint8_t { kBFloat16, kFloat16, kFloat32, kUInt8, kInt32, kInt64 };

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
  /// Whether they are the same view, not whether their values are equal.
  bool operator==(const View&) const = default;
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
  /// `[E + 1]`: where the groups of a matrix start. With groups of rows, `tensor_scale` may be `[E, 1, 1]`.
  std::optional<View> offsets{};

  /// These two place the groups of `kSwizzledPacked` where another library put them.
  std::optional<View> scale_offsets{};  ///< `[E]` or `[E + 1]`: the row of `scales` where each group's tiles start
  std::optional<View> counts{};         ///< `[E]`: the rows of each group. `offsets` is then `[E]`, and may leave gaps
};

/// What a quantizer reads, when that is more than a tensor as it stands.
struct FloatSource {
  View x;
  std::optional<View> up{};  ///< makes `x` the gate. They combine in fp32, rounded to their dtype
  Gate gate = Gate::kSilu;
  std::optional<float> gate_limit{};  ///< where a clamped gate clamps, in place of its model's value
  std::optional<View> rows{};         ///< `[R]`: row i is `x[rows[i]]`, or zeros if there is no such row
  std::optional<View> counts{};       ///< `[E]` for an x of `[E, M, K]`: later rows are neither read nor written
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

/// Makes `linear` quantize its result, with the default rounding. `out` then takes the codes.
struct OutputScales {
  Format format = Format::kMxfp8;       ///< any but `kFp8_128x128`
  View scales;                          ///< in the linear layout
  std::optional<Scale> tensor_scale{};  ///< for NVFP4, which needs it
};

struct LinearOptions {
  std::optional<View> bias{};       ///< `[N]`, or `[L, N]` for a batch
  Scale alpha = 1.0F;               ///< one value, or `[E, 1, 1]` for groups
  std::string_view algorithm{};     ///< a name from `algorithms`; empty for the default
  std::optional<View> workspace{};  ///< at least `workspace_bytes` contiguous bytes

  std::optional<Format> activations{};      ///< quantizes a float x to this format first
  std::optional<Scale> activation_scale{};  ///< the tensor scale for that; for NVFP4 each row's own by default
  bool approximate = false;                 ///< lets the GPU round NVFP4 weights, and x, to FP8

  /// `grouped_linear` takes one of these two.
  std::optional<View> offsets{};  ///< `[E + 1]` for an x of `[T, K]`. If x has offsets, these are they
  std::optional<View> counts{};   ///< `[E]` for an x of `[E, M, K]`
  int64_t expected_rows = 0;      ///< of an expert, on average; only a hint for the planner

  std::optional<Gate> gate{};  ///< gates the first half of the columns with the second, so `out` has half of them
  std::optional<float> gate_limit{};
  std::span<const int64_t> epilogue{};  ///< from `compile_epilogue`
  std::span<const View> aux{};          ///< floats that broadcast against the result. One may be `out` itself
  std::optional<OutputScales> out_scales{};

  bool batch_invariant = false;  ///< a row of the result has the same bits whatever other rows x has
};

/// One of the two projections of a layer of experts.
struct Projection {
  Weight w;
  std::optional<View> bias{};               ///< `[N]` or `[E, N]`
  std::optional<Scale> activation_scale{};  ///< of its input: one value, or `[E, 1, 1]`
};

struct MoeLayer {
  Projection gate_up;  ///< `[E, 2I, H]`, with the gate rows first
  Projection down;     ///< `[E, H, I]`
  Gate gate = Gate::kSilu;
  std::optional<float> gate_limit{};
  std::optional<Format> activations{};  ///< quantizes the input of each projection to this format
  bool approximate = false;
  bool batch_invariant = false;  ///< a token's result has the same bits whatever other tokens there are
};

/// Both are `[T, top_k]`. An id that is no expert's contributes nothing.
struct TopK {
  View ids;
  View weights;
};

}  // namespace blockscale

#include "core/sample.h"

#include <cstring>
#include <random>

#include "core/linear.h"
#include "core/validate.h"

namespace blockscale {
namespace {

/// Several tiles and stages of any kernel, the last of them partly empty.
constexpr int64_t kRows = 336;
constexpr int64_t kCols = 384;
constexpr int64_t kDepth = 640;
constexpr int64_t kMatrices = 3;
constexpr std::array<int32_t, kMatrices + 1> kOffsets = {0, 133, 133, kRows - 5};
constexpr std::array<int32_t, kMatrices> kCounts = {133, 0, kRows};

/// The codes of 0, 1, 2, -1 and -2. With scales of 1 and 2, any 128 products add up within 12 bits.
constexpr std::array<uint8_t, 5> small_codes(Format format) {
  if (info(format).codes_per_byte == 2) return {0x0, 0x2, 0x4, 0xA, 0xC};
  if (format == Format::kMxfp8E5m2) return {0x00, 0x3C, 0x40, 0xBC, 0xC0};
  return {0x00, 0x38, 0x40, 0xB8, 0xC0};
}

}  // namespace

CallKind CallKind::of(const Problem& problem) {
  const Matrix& out = problem.output.out;
  return {problem.device.cuda_index,  problem.quantized_x_format(),
          problem.format(),           out.dtype,
          problem.groups.arrangement, !problem.groups.exist() && out.shape.batch > 1};
}

std::string CallKind::text() const {
  const char* call = arrangement != Arrangement::kDense ? "grouped " : is_batched ? "batched " : "";
  return call + std::string(info(x_format).name) + " x " + std::string(info(format).name) + " to " +
         to_string(out_dtype) + " on " + to_string(Device{device});
}

template <class Element, class Generator>
Sample::Part Sample::add(DType dtype, const Dims& sizes, Generator next) {
  const Part part{round_up(static_cast<int64_t>(bytes_.size()), 256), dtype, sizes};
  const int64_t count = sizes.product();
  bytes_.resize(part.offset + count * sizeof(Element));
  for (int64_t i = 0; i < count; ++i) {
    const auto value = static_cast<Element>(next(i));
    std::memcpy(&bytes_[part.offset + i * sizeof(Element)], &value, sizeof(Element));
  }
  return part;
}

std::array<Sample::Part, 2> Sample::add_operand(Format format, const Dims& shape) {
  std::minstd_rand random(bytes_.size());
  const Storage storage = storage_for(shape, format);
  const FormatInfo f = info(format);
  const auto codes = small_codes(format);
  const auto code = [&] { return codes[random() % codes.size()]; };
  const Part data = add<uint8_t>(DType::kUInt8, storage.data, [&](int64_t) {
    const int low = code();
    return f.codes_per_byte == 2 ? low | code() << 4 : low;
  });
  if (f.is_blockwise())
    return {data, add<float>(DType::kFloat32, storage.scales, [&](int64_t) { return 1 + random() % 2; })};
  return {data, add<uint8_t>(DType::kUInt8, storage.scales, [&](int64_t) {
            return format == Format::kNvfp4 ? 0x38 + random() % 2 * 8 : 127 + random() % 2;
          })};
}

Sample::Sample(const CallKind& kind) : kind_(kind) {
  const bool has_counts = kind.arrangement == Arrangement::kCounts;
  const bool stacks_x = kind.is_batched || has_counts;
  const bool stacks_w = kind.is_batched || kind.arrangement != Arrangement::kDense;
  const auto shape = [](bool is_stack, int64_t rows, int64_t cols) {
    return is_stack ? Dims{kMatrices, rows, cols} : Dims{rows, cols};
  };
  out_shape_ = shape(stacks_x, kRows, kCols);
  bytes_.assign(output_bytes(), 0xFF);
  x_ = add_operand(kind.x_format, shape(stacks_x, kRows, kDepth));
  w_ = add_operand(kind.format, shape(stacks_w, kCols, kDepth));
  bias_ = add<float>(DType::kFloat32, {kCols}, [](int64_t i) { return i % 7 - 3; });
  bounds_ = add<int32_t>(DType::kInt32, {has_counts ? kMatrices : kMatrices + 1},
                         [&](int64_t i) { return has_counts ? kCounts.at(i) : kOffsets.at(i); });
  tensor_scale_ = add<float>(DType::kFloat32, {1, 1}, [](int64_t) { return 0.25; });
}

Problem Sample::problem(void* storage, bool has_bias) const {
  const auto view = [&](const Part& part) {
    return View::contiguous(static_cast<char*>(storage) + part.offset, part.dtype, part.sizes, Device{kind_.device});
  };
  LinearOptions options;
  options.alpha = 0.5F;
  if (has_bias) options.bias = view(bias_);
  if (kind_.arrangement == Arrangement::kOffsets) options.offsets = view(bounds_);
  if (kind_.arrangement == Arrangement::kCounts) options.counts = view(bounds_);
  return validate_linear(QuantizedTensor{view(x_[0]), view(x_[1]), kind_.x_format, 4.0F},
                         QuantizedTensor{view(w_[0]), view(w_[1]), kind_.format, view(tensor_scale_)},
                         view({0, kind_.out_dtype, out_shape_}), options);
}

std::string Sample::difference(std::span<const uint8_t> got, std::span<const uint8_t> expected) const {
  const int64_t count = out_shape_.product();
  const auto value = [&](std::span<const uint8_t> output, int64_t i) {
    return Matrix::scratch(const_cast<uint8_t*>(output.data()), kind_.out_dtype, {1, 1, count}, count).load(0, 0, i);
  };
  const int size = size_of(kind_.out_dtype);
  int64_t wrong = 0;
  int64_t first = 0;
  for (int64_t i = 0; i < count; ++i) {
    // Rows in no group keep their bytes, and zeros may differ in sign.
    if (std::memcmp(&got[i * size], &expected[i * size], size) == 0 || value(got, i) == value(expected, i)) continue;
    if (wrong++ == 0) first = i;
  }
  if (wrong == 0) return {};
  return std::to_string(wrong) + " of " + std::to_string(count) + " elements differ, first in row " +
         std::to_string(first / kCols) + " and column " + std::to_string(first % kCols) + ": " +
         std::to_string(value(got, first)) + " for " + std::to_string(value(expected, first));
}

}  // namespace blockscale

// What only C++ callers can get wrong: they own the buffers. The Python tests cover the rest of the same code.
#include <blockscale/blockscale.h>
#include <gtest/gtest.h>

#include <algorithm>

namespace blockscale {
namespace {

constexpr uint8_t kPoison = 0xFF;

View bytes_of(std::vector<uint8_t>& bytes, const Dims& sizes) {
  return View::contiguous(bytes.data(), DType::kUInt8, sizes);
}

class Api : public testing::Test {
 protected:
  std::vector<float> values = std::vector<float>(5 * 64, 3.0F);
  std::vector<uint8_t> codes = std::vector<uint8_t>(5 * 32, kPoison);
  std::vector<uint8_t> scales = std::vector<uint8_t>(512, kPoison);
  View x = View::contiguous(values.data(), DType::kFloat32, {5, 64});
  QuantizedTensor q{bytes_of(codes, {5, 32}), bytes_of(scales, {5, 4}), Format::kNvfp4};
};

TEST_F(Api, SwizzledScalesNeedWholeTiles) {
  q.scale_layout = ScaleLayout::kSwizzled;
  EXPECT_THROW(quantize(x, q), ValueError);
  EXPECT_EQ(std::ranges::count(scales, kPoison), 512);

  q.scales = bytes_of(scales, storage_for(x.sizes, q.format, q.scale_layout).scales);
  quantize(x, q);
  EXPECT_EQ(std::ranges::count(scales, 0), 512 - 5 * 4);
}

TEST_F(Api, ScalesChangeLayoutIntoAnotherBuffer) {
  quantize(x, q);
  std::vector<uint8_t> tiles(512, kPoison);
  EXPECT_THROW(with_scale_layout(q, ScaleLayout::kSwizzled, bytes_of(tiles, {511})), ValueError);
  EXPECT_THROW(with_scale_layout(q, ScaleLayout::kSwizzled, bytes_of(scales, {512})), ValueError);
  with_scale_layout(q, ScaleLayout::kSwizzled, bytes_of(tiles, {512}));
  EXPECT_EQ(std::ranges::count(tiles, 0), 512 - 5 * 4);
}

TEST_F(Api, OutputsLieApartFromEachOtherAndFromTheTensorScale) {
  QuantizedTensor overlapping = q;
  overlapping.scales = bytes_of(codes, {5, 4});
  EXPECT_THROW(quantize(x, overlapping), ValueError);
  overlapping = q;
  overlapping.tensor_scale = View::contiguous(codes.data(), DType::kFloat32, {1});
  EXPECT_THROW(quantize_from({x}, overlapping, {.derives_tensor_scale = true}), ValueError);
  EXPECT_EQ(std::ranges::count(codes, kPoison), codes.size());

  q.tensor_scale = View::contiguous(values.data(), DType::kFloat32, {1});
  EXPECT_THROW(dequantize(q, x), ValueError);
}

TEST_F(Api, GateAndUpMustAgree) {
  EXPECT_THROW(quantize(Gate::kSilu, x, View::contiguous(values.data(), DType::kFloat32, {4, 64}), q), ValueError);
  EXPECT_THROW(quantize(Gate::kSilu, x, View::contiguous(values.data(), DType::kFloat16, {5, 64}), q), TypeError);
}

TEST_F(Api, PrepareNeedsItsBytes) {
  quantize(x, q);
  const int64_t needed = prepared_bytes(x.sizes, q.format);
  std::vector<uint8_t> storage(needed + 32, kPoison);
  EXPECT_THROW(prepare(q, bytes_of(storage, {needed - 1})), ValueError);
  EXPECT_THROW(prepare(q, View::contiguous(storage.data() + 1, DType::kUInt8, {needed})), ValueError);
  EXPECT_EQ(std::ranges::count(storage, kPoison), needed + 32);

  prepare(q, bytes_of(storage, {needed}));
  EXPECT_EQ(std::count(storage.begin() + needed, storage.end(), kPoison), 32);
}

TEST_F(Api, DerivesOneTensorScaleForEachRow) {
  values[64] = -2688;
  std::vector<float> derived(5);
  derive_tensor_scale(x, View::contiguous(derived.data(), DType::kFloat32, {5, 1}));
  EXPECT_EQ(derived[0], 3.0F / 2688);
  EXPECT_EQ(derived[1], 1);
}

TEST_F(Api, GroupsBelongToGroupedLinear) {
  std::vector<float> y(5, -1);
  const std::array<int32_t, 6> bounds{0, 0, 2, 2, 3, 4};
  const LinearOptions options{.offsets = View::contiguous(bounds.data(), DType::kInt32, {6})};
  const View out = View::contiguous(y.data(), DType::kFloat32, {5, 1});
  quantize(x, q);
  const QuantizedTensor experts{bytes_of(codes, {5, 1, 32}), bytes_of(scales, {5, 1, 4}), q.format};
  EXPECT_THROW(linear(x, experts, out, options), ValueError);
  EXPECT_THROW(grouped_linear(x, experts, out, {}), ValueError);
  grouped_linear(x, experts, out, options);
  EXPECT_EQ(y, (std::vector<float>{576, 576, 576, 576, -1}));
}

TEST_F(Api, MoeKeepsToItsWorkspace) {
  // One expert of threes, with I = 16. Its gate is so large that SiLU leaves it as it is.
  std::vector<uint8_t> sixes(32 * 32, 0x77);
  std::vector<uint8_t> halves(32 * 4, 0x30);
  const MoeLayer layer{{QuantizedTensor{bytes_of(sixes, {1, 32, 32}), bytes_of(halves, {1, 32, 4})}},
                       {QuantizedTensor{bytes_of(sixes, {1, 64, 8}), bytes_of(halves, {1, 64, 1})}}};
  const std::array<int64_t, 5> ids{0, 0, 0, 0, 1};
  const TopK top_k{View::contiguous(ids.data(), DType::kInt64, {5, 1}),
                   View::contiguous(values.data(), DType::kFloat32, {5, 1})};
  std::vector<float> y(5 * 64, -1);
  const View out = View::contiguous(y.data(), DType::kFloat32, {5, 64});

  const int64_t needed = moe_workspace_bytes(x, layer, top_k, out);
  std::vector<uint8_t> workspace(needed + 32, kPoison);
  EXPECT_THROW(moe(x, layer, top_k, out, bytes_of(workspace, {needed - 1})), ValueError);
  moe(x, layer, top_k, out, bytes_of(workspace, {needed}));
  EXPECT_EQ(std::count(workspace.begin() + needed, workspace.end(), kPoison), 32);
  EXPECT_EQ(y.front(), 576.0F * 576 * 16 * 3 * 3);
  EXPECT_EQ(y.back(), 0);
}

TEST_F(Api, RefusesViewsThatCannotBeRead) {
  View null = x;
  null.data = nullptr;
  EXPECT_THROW(quantize(null, q), ValueError);
  View backwards = x;
  backwards.strides[0] = -64;
  EXPECT_THROW(quantize(backwards, q), ValueError);
  View bytes = x;
  bytes.dtype = DType::kUInt8;
  EXPECT_THROW(quantize(bytes, q), TypeError);
  EXPECT_THROW((Dims{1, 1, 1, 1, 1, 1, 1, 1, 1}), ValueError);
}

TEST_F(Api, ErrorsNameTheCallTheArgumentAndBothValues) {
  std::vector<float> y(25);
  try {
    linear(x, q, View::contiguous(y.data(), DType::kFloat32, {5, 4}));
    FAIL();
  } catch (const ValueError& error) {
    EXPECT_STREQ(error.what(), "linear: out must have shape [5, 5], got [5, 4]");
  }
}

}  // namespace
}  // namespace blockscale

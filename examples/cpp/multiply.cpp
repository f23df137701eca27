// Quantizes a weight to MXFP4, prepares it and multiplies by it, on the CPU. On a GPU the calls are the same: allocate
// with cudaMalloc, give each view `Device::cuda()`, and pass a stream.
#include <blockscale/blockscale.h>

#include <exception>
#include <iostream>
#include <vector>

namespace bs = blockscale;

int main() try {
  constexpr int64_t kM = 2;
  constexpr int64_t kN = 48;
  constexpr int64_t kK = 256;
  const std::vector<float> weight(kN * kK, 1.5F);
  const std::vector<float> x(kM * kK, 2.0F);
  std::vector<float> y(kM * kN);

  const bs::Storage sizes = bs::storage_for({kN, kK}, bs::Format::kMxfp4);
  std::vector<uint8_t> codes(sizes.data.product());
  std::vector<uint8_t> scales(sizes.scales.product());
  const bs::QuantizedTensor q{.data = bs::View::contiguous(codes.data(), bs::DType::kUInt8, sizes.data),
                              .scales = bs::View::contiguous(scales.data(), sizes.scale_dtype, sizes.scales),
                              .format = bs::Format::kMxfp4};
  bs::quantize(bs::View::contiguous(weight.data(), bs::DType::kFloat32, {kN, kK}), q);

  const int64_t bytes = bs::prepared_bytes({kN, kK}, q.format);
  std::vector<uint8_t> storage(bytes);
  const bs::PreparedWeight w = bs::prepare(q, bs::View::contiguous(storage.data(), bs::DType::kUInt8, {bytes}));

  bs::linear(bs::View::contiguous(x.data(), bs::DType::kFloat32, {kM, kK}), w,
             bs::View::contiguous(y.data(), bs::DType::kFloat32, {kM, kN}), {.alpha = 0.5F});

  std::cout << "y[0][0] = " << y.front() << ", expected " << 0.5 * kK * 2 * 1.5 << '\n';
  return y.front() == 384 && y.back() == 384 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

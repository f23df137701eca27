#include "cuda/vendor_check.h"

#include <memory>

#include "core/families.h"
#include "cuda/capture.h"
#include "cuda/route.h"

namespace blockscale::gpu {
namespace {

constexpr const char* kAction = "check a vendor's kernel";

auto new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), kAction);
  return std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)>(stream, cudaStreamDestroy);
}

/// `cudaFree` would wait for the whole GPU.
auto new_buffer(size_t bytes, cudaStream_t stream) {
  void* data = nullptr;
  if (bytes > 0) check(cudaMallocAsync(&data, bytes, stream), kAction);
  const auto release = [stream](void* buffer) { cudaFreeAsync(buffer, stream); };
  return std::unique_ptr<void, decltype(release)>(data, release);
}

std::string portable_algorithm(const Problem& problem) {
  const std::vector<std::string> names = Route(problem, {}).algorithms();
  const auto found = std::ranges::find(names, kPortableFamily, family_of);
  if (found == names.end()) throw std::runtime_error("no portable kernel takes the sample");
  return *found;
}

}  // namespace

std::string compare_with_portable(const Vendor& vendor, const CallKind& kind) {
  const Sample sample(kind);
  const Gpu& gpu = describe(Device::cuda(kind.device));
  const DeviceScope scope(Device::cuda(kind.device));
  const RelaxedCapture relaxed;
  const auto own_stream = new_stream();
  cudaStream_t stream = own_stream.get();
  const auto storage = new_buffer(sample.bytes().size(), stream);

  const auto output_of = [&](int64_t workspace_bytes, const auto& run) {
    const auto workspace = new_buffer(workspace_bytes, stream);
    std::vector<uint8_t> output(sample.output_bytes());
    check(cudaMemcpyAsync(storage.get(), sample.bytes().data(), sample.bytes().size(), cudaMemcpyDefault, stream),
          kAction);
    run(workspace.get());
    check(cudaMemcpyAsync(output.data(), storage.get(), output.size(), cudaMemcpyDefault, stream), kAction);
    check(cudaStreamSynchronize(stream), kAction);
    return output;
  };

  bool has_run = false;
  for (const bool has_bias : {false, true}) {
    const Problem problem = sample.problem(storage.get(), has_bias);
    if (!vendor.objection(problem, gpu).empty()) continue;
    const Route portable(problem, portable_algorithm(problem));
    const auto expected = output_of(portable.workspace_bytes(), [&](void* scratch) { portable.run(scratch, stream); });
    for (const Offer& offer : vendor.offers(problem, gpu)) {
      const auto got =
          output_of(offer.workspace_bytes, [&](void* scratch) { vendor.run(problem, gpu, offer, scratch, stream); });
      const std::string difference = sample.difference(got, expected);
      if (!difference.empty()) return "with " + offer.name + ", " + difference;
      has_run = true;
    }
  }
  return has_run ? "" : "it has no kernel for the sample";
}

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  // The legacy stream gives an error while a stream that it would wait for is capturing.
  if (cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status) == cudaSuccess)
    return status != cudaStreamCaptureStatusNone;
  cudaGetLastError();
  return true;
}

}  // namespace blockscale::gpu

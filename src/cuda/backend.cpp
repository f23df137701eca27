// The CUDA back end.
#include "core/backend.h"

#include "cuda/conversions.h"
#include "cuda/route.h"
#include "cuda/runtime.h"

namespace blockscale {
namespace {

/// Refuses a GPU that has no kernels, and selects one that has.
gpu::DeviceScope select(Queue queue) {
  gpu::describe(queue.device);
  return gpu::DeviceScope(queue.device);
}

class CudaBackend final : public Backend {
 public:
  void derive_tensor_scale(const Floats& input, const Factor& scale, int64_t count, Queue queue) const override {
    const auto scope = select(queue);
    gpu::derive_tensor_scale(input, scale, count, queue.stream);
  }

  void quantize(const Floats& input, const QuantizedMatrix& q, Rounding rounding, Queue queue) const override {
    const auto scope = select(queue);
    gpu::quantize(input, q, rounding, queue.stream);
  }

  void dequantize(const QuantizedMatrix& q, const Matrix& out, Queue queue) const override {
    const auto scope = select(queue);
    gpu::dequantize(q, out, queue.stream);
  }

  void copy_scales(const QuantizedMatrix& from, const QuantizedMatrix& to, Queue queue) const override {
    const auto scope = select(queue);
    gpu::copy_scales(from, to, queue.stream);
  }

  void prepare(const QuantizedMatrix& q, const PreparedMatrix& w, Queue queue) const override {
    const auto scope = select(queue);
    gpu::pack(q, w, queue.stream);
    gpu::fence(queue.stream);
  }

  void unpack(const PreparedMatrix& w, const QuantizedMatrix& q, Queue queue) const override {
    const auto scope = select(queue);
    gpu::unpack(w, q, queue.stream);
  }

  std::vector<std::string> algorithms(const Problem& problem) const override {
    return gpu::Route(problem, {}).algorithms();
  }

  int64_t workspace_bytes(const Problem& problem, std::string_view algorithm) const override {
    return gpu::Route(problem, algorithm).workspace_bytes();
  }

  int64_t linear(const Problem& problem, std::string_view algorithm, void* workspace, Stream stream) const override {
    const gpu::Route route(problem, algorithm);
    if (workspace == nullptr && route.workspace_bytes() > 0) return route.workspace_bytes();
    route.run(workspace, stream);
    return 0;
  }

  std::vector<std::string> kernels() const override {
    const auto family = [](std::string name, const auto& tiles) {
      for (const int tokens : tiles) name += " " + std::to_string(tokens);
      return name;
    };
    return {family("sm_90a: stream (mma.sync), rows of x in a tile:", kStreamTokens),
            family("sm_90a: wgmma, rows of x in a tile:", kWgmmaTokens),
            family("sm_90a: wgmma8 (FP8), rows of x in a tile:", kWgmma8Tokens)};
  }
};

}  // namespace

const Backend& cuda_backend() {
  static const CudaBackend backend;
  return backend;
}

}  // namespace blockscale

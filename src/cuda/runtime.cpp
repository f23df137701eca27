#include "cuda/runtime.h"

#include <cudaTypedefs.h>

#include <bit>
#include <cstdlib>
#include <mutex>

#include "core/text.h"
#include "core/validate.h"
#include "cuda/kernels.h"

namespace blockscale::gpu {
namespace {

constexpr int kMaxDevices = 64;

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "query the GPU");
  return value;
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "find the current GPU");
  return device;
}

cudaLaunchAttribute cluster_of(int blocks) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(blocks), 1, 1};
  return cluster;
}

/// So that one GPU can test the plans and the kernels of others.
void imitate_older_gpu(Gpu& gpu) {
  const char* variable = std::getenv("BLOCKSCALE_GPU");  // NOLINT(concurrency-mt-unsafe): nothing here sets it
  const std::string_view name = variable != nullptr ? variable : "";
  if (name.empty()) return;
  if (name != "sm_80" && name != "sm_86")
    throw ValueError("BLOCKSCALE_GPU must be sm_80 or sm_86, got '" + std::string(name) + "'");
  const Gpu& older = name == "sm_80" ? kA100 : kRtx3090;
  gpu.capability = older.capability;
  gpu.shared_bytes_per_sm = std::min(gpu.shared_bytes_per_sm, older.shared_bytes_per_sm);
}

Gpu query(int device) {
  Gpu gpu;
  gpu.capability =
      attribute(cudaDevAttrComputeCapabilityMajor, device) * 10 + attribute(cudaDevAttrComputeCapabilityMinor, device);
  if (gpu.capability < 80) {
    throw ValueError("blockscale needs an Ampere or newer GPU (compute capability 8.0), got " +
                     capability_text(gpu.capability) + " on cuda:" + std::to_string(device));
  }
  gpu.sms = attribute(cudaDevAttrMultiProcessorCount, device);
  gpu.shared_bytes_per_sm = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);
  gpu.clusters[1] = gpu.sms;
  imitate_older_gpu(gpu);
  if (!gpu.is_hopper()) return gpu;

  const DeviceScope scope(Device::cuda(device));
  std::atomic<uint64_t> allowed;
  allow_all_shared_memory(empty_kernel(), allowed);
  for (int size = 2; size <= kMaxSplit; ++size) {
    cudaLaunchAttribute cluster = cluster_of(size);
    const cudaLaunchConfig_t config{dim3(size), dim3(32), gpu.shared_bytes_per_sm * size_t{3} / 4,
                                    nullptr,    &cluster, 1};
    check(cudaOccupancyMaxActiveClusters(&gpu.clusters[size], empty_kernel(), &config), "query the GPU");
  }
  return gpu;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("blockscale could not ") + action + ": " + cudaGetErrorString(status));
}

const Gpu& describe(Device device) {
  static std::array<std::atomic<bool>, kMaxDevices> known;
  static std::array<Gpu, kMaxDevices> gpus;
  static std::mutex mutex;
  const int index = device.cuda_index;
  if (index >= kMaxDevices) throw ValueError("a GPU's index must be below 64, got " + to_string(device));
  if (!known[index]) {
    const std::scoped_lock lock(mutex);
    if (!known[index]) gpus[index] = query(index);
    known[index] = true;
  }
  return gpus[index];
}

const Gpu& current_gpu() { return describe(Device::cuda(current_device())); }

DeviceScope::DeviceScope(Device device) : previous_(current_device()), current_(device.cuda_index) {
  if (current_ != previous_) check(cudaSetDevice(current_), "select the GPU");
}

DeviceScope::~DeviceScope() {
  if (current_ != previous_) cudaSetDevice(previous_);
}

void allow_all_shared_memory(const void* kernel, std::atomic<uint64_t>& done) {
  const int device = current_device();
  const uint64_t bit = uint64_t{1} << device;
  if ((done & bit) != 0) return;
  cudaFuncAttributes own{};
  check(cudaFuncGetAttributes(&own, kernel), "configure a kernel");
  const int most = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device) - static_cast<int>(own.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), "configure a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
        "configure a kernel");
  done |= bit;
}

void launch_untyped(const void* kernel, const Grid& grid, const void* params, Stream stream) {
  std::array<cudaLaunchAttribute, 2> attributes{cudaLaunchAttribute{}, cluster_of(grid.cluster)};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = grid.overlaps && current_gpu().is_hopper() ? 1 : 0;
  const cudaLaunchConfig_t config{grid.blocks,
                                  grid.threads,
                                  static_cast<size_t>(grid.shared_bytes),
                                  static_cast<cudaStream_t>(stream),
                                  attributes.data(),
                                  grid.cluster > 1 ? 2U : 1U};
  void* argument = const_cast<void*>(params);
  check(cudaLaunchKernelExC(&config, kernel, &argument), "launch a kernel");
}

CUtensorMap encode(const TensorTiling& tiling) {
  // Found at run time, so that the library loads where there is no driver.
  static const auto encode_tiled = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr),
          "find cuTensorMapEncodeTiled");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  constexpr std::array kTypes = {CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                 CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_DATA_TYPE_UINT64};
  constexpr std::array kSwizzles = {CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_SWIZZLE_64B, CU_TENSOR_MAP_SWIZZLE_128B};
  constexpr int kMaxRank = TensorTiling::kMaxRank;
  std::array<cuuint64_t, kMaxRank> sizes{};
  std::array<cuuint64_t, kMaxRank - 1> strides{};
  std::array<cuuint32_t, kMaxRank> box{};
  std::ranges::copy(tiling.sizes, sizes.begin());
  std::ranges::copy(tiling.box, box.begin());
  // The stride of an axis of size one is never used, but it is checked.
  for (int axis = 0; axis < kMaxRank - 1; ++axis) strides[axis] = sizes[axis + 1] > 1 ? tiling.stride_bytes[axis] : 16;
  const std::array<cuuint32_t, kMaxRank> steps{1, 1, 1, 1, 1};
  const auto rank = static_cast<cuuint32_t>(std::ranges::find(box, 0) - box.begin());

  CUtensorMap map;
  const auto attempt = [&] {
    return encode_tiled(&map, kTypes[std::countr_zero(static_cast<unsigned>(tiling.element_bytes))], rank,
                        const_cast<void*>(tiling.data), sizes.data(), strides.data(), box.data(), steps.data(),
                        CU_TENSOR_MAP_INTERLEAVE_NONE, kSwizzles[tiling.swizzle_bytes / 64],
                        CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = attempt();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // The runtime binds a new thread to its context lazily, and the driver does not.
    check(cudaSetDevice(current_device()), "select the GPU");
    status = attempt();
  }
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("blockscale could not describe a tensor to the GPU: error " + std::to_string(status));
  }
  return map;
}

}  // namespace blockscale::gpu

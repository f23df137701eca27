#include "cuda/cublaslt/library.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "cuda/capture.h"

namespace blockscale::cublaslt {

const Library& Library::get() {
  static const Library library;
  return library;
}

void* Library::open() {
  const std::string name = "libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR);
  void* module = dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (module == nullptr) absence_ = dlerror();
  return module;
}

void* Library::find(const char* name) {
  if (!absence_.empty()) return nullptr;
  void* function = dlsym(module_, name);
  if (function == nullptr) absence_ = dlerror();
  return function;
}

std::string status_text(cublasStatus_t status) {
  return std::string(Library::get().status_name(status)) + " (" + std::to_string(status) + ")";
}

void require_success(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw std::runtime_error(std::string("cuBLASLt could not ") + action + ": " + status_text(status));
}

cublasLtHandle_t handle_for(Device device) {
  // The runtime binds a new thread to its context lazily, and cuBLASLt needs it bound.
  thread_local bool is_bound = false;
  if (!is_bound) gpu::check(cudaSetDevice(device.cuda_index), "select the GPU");
  is_bound = true;

  // Never destroyed: the driver may be gone before static destructors run.
  static std::map<int, cublasLtHandle_t> handles;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[device.cuda_index];
  if (handle == nullptr) {
    const gpu::RelaxedCapture scope;
    cublasLtHandle_t created = nullptr;
    require_success(Library::get().create(&created), "create a handle");
    handle = created;
  }
  return handle;
}

}  // namespace blockscale::cublaslt

// cuBLASLt, loaded on first use so that blockscale loads without it.
#pragma once

#include <cublasLt.h>

#include <string>

#include "blockscale/types.h"

namespace blockscale::cublaslt {

class Library {
  /// Before the functions, which are found in it as they are initialised.
  void* find(const char* name);
  std::string absence_;
  void* module_ = open();
  void* open();

 public:
  /// By its soname, so it is the copy that the process already has, if it has one.
  static const Library& get();

  /// Why it could not be loaded. If this is not empty, none of the functions may be called.
  const std::string& absence() const { return absence_; }

// NOLINTNEXTLINE(bugprone-macro-parentheses): `member` is being declared
#define BLOCKSCALE_FIND(member, name) decltype(&(name)) member = reinterpret_cast<decltype(&(name))>(find(#name))
  BLOCKSCALE_FIND(version, cublasLtGetVersion);
  BLOCKSCALE_FIND(status_name, cublasLtGetStatusName);
  BLOCKSCALE_FIND(create, cublasLtCreate);
  BLOCKSCALE_FIND(create_operation, cublasLtMatmulDescCreate);
  BLOCKSCALE_FIND(set_operation, cublasLtMatmulDescSetAttribute);
  BLOCKSCALE_FIND(destroy_operation, cublasLtMatmulDescDestroy);
  BLOCKSCALE_FIND(create_layout, cublasLtMatrixLayoutCreate);
  BLOCKSCALE_FIND(destroy_layout, cublasLtMatrixLayoutDestroy);
  BLOCKSCALE_FIND(create_preference, cublasLtMatmulPreferenceCreate);
  BLOCKSCALE_FIND(set_preference, cublasLtMatmulPreferenceSetAttribute);
  BLOCKSCALE_FIND(destroy_preference, cublasLtMatmulPreferenceDestroy);
  BLOCKSCALE_FIND(heuristics, cublasLtMatmulAlgoGetHeuristic);
  BLOCKSCALE_FIND(init_algorithm, cublasLtMatmulAlgoInit);
  BLOCKSCALE_FIND(check_algorithm, cublasLtMatmulAlgoCheck);
  BLOCKSCALE_FIND(get_setting, cublasLtMatmulAlgoConfigGetAttribute);
  BLOCKSCALE_FIND(set_setting, cublasLtMatmulAlgoConfigSetAttribute);
  BLOCKSCALE_FIND(get_capability, cublasLtMatmulAlgoCapGetAttribute);
  BLOCKSCALE_FIND(matmul, cublasLtMatmul);
#undef BLOCKSCALE_FIND
};

/// As in "CUBLAS_STATUS_NOT_SUPPORTED (15)".
std::string status_text(cublasStatus_t status);
/// Throws `std::runtime_error` unless `status` is success.
void require_success(cublasStatus_t status, const char* action);

/// For the current device, which is `device`. All threads share it, as it holds no stream and no workspace.
cublasLtHandle_t handle_for(Device device);

}  // namespace blockscale::cublaslt

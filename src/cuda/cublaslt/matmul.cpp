#include "cuda/cublaslt/matmul.h"

#include "core/validate.h"
#include "cuda/capture.h"
#include "cuda/cublaslt/algorithm.h"

namespace blockscale::cublaslt {
namespace {

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

template <class Handle, class Create, class... Arguments>
Owned<Handle> own(Create create, cublasStatus_t (*destroy)(Handle), Arguments... arguments) {
  Handle handle = nullptr;
  require_success(create(&handle, arguments...), "create a descriptor");
  return {handle, destroy};
}

cudaDataType type_of(Format format) {
  return format == Format::kNvfp4 ? CUDA_R_4F_E2M1 : format == Format::kMxfp8E5m2 ? CUDA_R_8F_E5M2 : CUDA_R_8F_E4M3;
}

cudaDataType type_of(DType dtype) {
  return dtype == DType::kBFloat16 ? CUDA_R_16BF : dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_32F;
}

int32_t scale_mode_of(Format format) {
  switch (format) {
    case Format::kNvfp4: return CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3;
    case Format::kFp8_1x128: return CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
    case Format::kFp8_128x128: return CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
    default: return CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0;
  }
}

/// Queries read nothing through the pointers, but they refuse null ones and go by their alignment.
Pointers stand_ins() {
  alignas(32) static const std::array<char, 32> bytes{};
  const void* aligned_to_16 = &bytes[16];
  return {nullptr, aligned_to_16, nullptr, aligned_to_16, aligned_to_16, nullptr, nullptr, nullptr};
}

struct Descriptors {
  gpu::RelaxedCapture scope;  ///< any call may be the one that loads a kernel
  const Library& library = Library::get();
  cublasLtHandle_t handle;
  Owned<cublasLtMatmulDesc_t> operation;
  Owned<cublasLtMatrixLayout_t> w;
  Owned<cublasLtMatrixLayout_t> x;
  Owned<cublasLtMatrixLayout_t> out;

  /// Fast accumulation stays off, as it is by default.
  Descriptors(const Gemm& gemm, const Pointers& pointers)
      : handle(handle_for(Device::cuda(gemm.device))),
        operation(own(library.create_operation, library.destroy_operation, CUBLAS_COMPUTE_32F, CUDA_R_32F)),
        w(layout(type_of(gemm.w.format), gemm.k, gemm.w.rows, gemm.w.pitch)),
        x(layout(type_of(gemm.x.format), gemm.k, gemm.x.rows, gemm.x.pitch)),
        out(layout(type_of(gemm.out_dtype), gemm.w.rows, gemm.x.rows, gemm.out_pitch)) {
    set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    set<int32_t>(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, scale_mode_of(gemm.w.format));
    set<int32_t>(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, scale_mode_of(gemm.x.format));
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, pointers.w_scales);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, pointers.x_scales);
    if (gemm.has_device_scalars) set<int32_t>(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
    if (gemm.has_bias) {
      set<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set<int32_t>(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, type_of(gemm.out_dtype));
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointers.bias);
    }
  }

  Owned<cublasLtMatrixLayout_t> layout(cudaDataType type, uint64_t rows, uint64_t cols, int64_t pitch) const {
    return own(library.create_layout, library.destroy_layout, type, rows, cols, pitch);
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) const {
    require_success(library.set_operation(operation.get(), attribute, static_cast<const void*>(&value), sizeof(T)),
                    "describe a product");
  }
};

Owned<cublasLtMatmulPreference_t> preference_for(uint64_t max_workspace_bytes) {
  const Library& library = Library::get();
  auto preference = own(library.create_preference, library.destroy_preference);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    require_success(library.set_preference(preference.get(), attribute, &value, sizeof value), "set a preference");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, max_workspace_bytes);
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto operand : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                             CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
    set(operand, uint32_t{16});
  return preference;
}

std::string text_of(const Gemm& gemm) {
  const auto matrix = [](std::string_view type, int64_t rows, int64_t cols, int64_t pitch) {
    return std::string(type) + " " + to_string(Dims{rows, cols}) + " with pitch " + std::to_string(pitch);
  };
  return "x " + matrix(info(gemm.x.format).name, gemm.x.rows, gemm.k, gemm.x.pitch) + ", w " +
         matrix(info(gemm.w.format).name, gemm.w.rows, gemm.k, gemm.w.pitch) + ", out " +
         matrix(to_string(gemm.out_dtype), gemm.x.rows, gemm.w.rows, gemm.out_pitch) +
         (gemm.has_bias ? ", a bias" : "") + (gemm.has_device_scalars ? ", alpha and beta on the device" : "");
}

}  // namespace

std::vector<Choice> suggest(const Gemm& gemm, int capability, int64_t max_workspace_bytes, int count) {
  const Descriptors d(gemm, stand_ins());
  std::vector<Choice> choices(count);
  int found = 0;
  const cublasStatus_t status =
      d.library.heuristics(d.handle, d.operation.get(), d.w.get(), d.x.get(), d.out.get(), d.out.get(),
                           preference_for(max_workspace_bytes).get(), count, choices.data(), &found);
  // It gives either status for a product that it has no kernel for.
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE) return {};
  if (status != CUBLAS_STATUS_SUCCESS) require_success(status, ("find algorithms for " + text_of(gemm)).c_str());
  choices.resize(found);
  std::erase_if(choices, [&](const Choice& choice) {
    return choice.state != CUBLAS_STATUS_SUCCESS || !flaw_of(choice.algo, capability).empty();
  });
  return choices;
}

cublasStatus_t initialise(cublasLtMatmulAlgo_t& algorithm, const Gemm& gemm, int32_t id) {
  const cudaDataType out = type_of(gemm.out_dtype);
  return Library::get().init_algorithm(handle_for(Device::cuda(gemm.device)), CUBLAS_COMPUTE_32F, CUDA_R_32F,
                                       type_of(gemm.w.format), type_of(gemm.x.format), out, out, id, &algorithm);
}

cublasStatus_t complete(Choice& choice, const Gemm& gemm) {
  const Descriptors d(gemm, stand_ins());
  const cublasLtMatmulAlgo_t algorithm = choice.algo;
  const cublasStatus_t status = d.library.check_algorithm(d.handle, d.operation.get(), d.w.get(), d.x.get(),
                                                          d.out.get(), d.out.get(), &algorithm, &choice);
  choice.algo = algorithm;
  return status;
}

void multiply(const Gemm& gemm, const Pointers& pointers, const Choice& choice, void* workspace, Stream stream) {
  const Descriptors d(gemm, pointers);
  const cublasStatus_t status = d.library.matmul(
      d.handle, d.operation.get(), pointers.alpha, pointers.w, d.w.get(), pointers.x, d.x.get(), pointers.beta,
      pointers.out, d.out.get(), pointers.out, d.out.get(), &choice.algo,
      choice.workspaceSize > 0 ? workspace : nullptr, choice.workspaceSize, static_cast<cudaStream_t>(stream));
  if (status != CUBLAS_STATUS_SUCCESS)
    require_success(status, ("run " + name_of(config_of(choice.algo)) + " on " + text_of(gemm)).c_str());
}

}  // namespace blockscale::cublaslt

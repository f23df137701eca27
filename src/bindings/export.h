// What the files of exports share.
#pragma once

#include <tvm/ffi/container/array.h>

#include "reader.h"

namespace blockscale {

/// The arguments that `linear`, `grouped_linear` and the questions about them share.
struct LinearCall {
  explicit LinearCall(Reader& in)
      : x(in.activations()),
        w(in.weight()),
        out(in.result()),
        algorithm(in.text("algorithm", true)),
        options{in.optional_view("bias"),
                in.scale("alpha"),
                algorithm,
                std::nullopt,
                in.activation_format(),
                in.optional_scale("activation_scale"),
                in.integer() != 0} {
    options.batch_invariant = in.integer() != 0;
    options.workspace = in.optional_view("workspace");
    if (!in.has_more()) return;
    options.offsets = in.optional_view("offsets");
    options.counts = in.optional_view("counts");
    options.expected_rows = in.integer();
    if (in.has_more()) read_ending(in);
  }
  LinearCall(const LinearCall&) = delete;
  LinearCall& operator=(const LinearCall&) = delete;

  Activations x;
  Weight w;
  View out;
  std::string algorithm;
  LinearOptions options;

 private:
  void read_ending(Reader& in) {
    if (const std::string gate = in.text("gate", true); !gate.empty()) options.gate = parse_gate(gate);
    options.gate_limit = in.gate_limit();
    if (const std::optional<View> scales = in.optional_view("out"))
      options.out_scales = {in.format(), *scales, in.optional_scale("out_scale")};
    epilogue_ = in.shape();
    while (in.has_more()) aux_.push_back(in.view("aux"));
    options.epilogue = {epilogue_->data(), epilogue_->size()};
    options.aux = aux_;
  }

  std::optional<ffi::Shape> epilogue_;
  std::vector<View> aux_;
};

/// Lets Python set up each thread before its first call.
inline void greet_thread() {
  thread_local bool is_known = false;
  if (is_known) return;
  is_known = true;
  if (const auto greet = ffi::Function::GetGlobal("blockscale.greet_thread")) (*greet)();
}

inline int run(const char* call, ffi::Any (*function)(Reader&), const TVMFFIAny* args, int32_t count,
               TVMFFIAny* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  greet_thread();
  try {
    Reader in(call, ffi::PackedArgs(reinterpret_cast<const ffi::AnyView*>(args), count));
    *reinterpret_cast<ffi::Any*>(result) = function(in);
  } catch (const ValueError& error) {
    throw ffi::Error("ValueError", error.what(), "");
  } catch (const TypeError& error) {
    throw ffi::Error("TypeError", error.what(), "");
  } catch (const std::bad_alloc&) {
    throw ffi::Error("MemoryError", std::string(call) + ": the host is out of memory", "");
  } catch (const std::runtime_error& error) {
    throw ffi::Error("RuntimeError", error.what(), "");
  }
  TVM_FFI_SAFE_CALL_END();
}

}  // namespace blockscale

/// `call` is the name that the user knows the function by.
#define BLOCKSCALE_EXPORT(name, call)                                                                                  \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) { \
    return blockscale::run(call, blockscale::exports::name, args, count, result);                                      \
  }

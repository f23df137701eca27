// What set-up work must know of the capture of CUDA graphs.
#pragma once

#include "cuda/runtime.h"

namespace blockscale::gpu {

/// Lets this thread allocate, load kernels and wait for a stream, which would otherwise end a capture, even one that
/// another thread has begun.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(cudaThreadExchangeStreamCaptureMode(&mode_), "relax the capture mode"); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace blockscale::gpu

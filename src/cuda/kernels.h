// The launchers of all the kernels. Each runs on the current device.
#pragma once

#include "core/algorithm.h"
#include "core/problem.h"

namespace blockscale::gpu {

void pack(const QuantizedMatrix& q, const PreparedMatrix& w, Stream stream);
void unpack(const PreparedMatrix& w, const QuantizedMatrix& q, Stream stream);

/// The result when K is zero.
void write_empty_sums(const Output& output, Stream stream);

/// Nothing that is launched after this starts until all that was launched before it has ended.
void fence(Stream stream);
const void* empty_kernel();

/// A multiplication whose operands the chosen kernel can read as they are.
struct Multiplication {
  Matrix x;
  std::variant<QuantizedMatrix, PreparedMatrix> w;
  Output output;
  Workload work;  ///< `is_prepared` says that `w` was finished before a fence, so it may be read early
  Algorithm algorithm;
  const Gpu* gpu;
};

/// Whether the streaming kernel can read this weight without repacking.
inline bool can_stream(const QuantizedMatrix& w) {
  const FormatInfo f = info(w.format);
  const Strides& codes = w.code_strides;
  const Strides& scales = w.scale_strides;
  if (!codes.has_aligned_rows(w.codes, 1, 16) || w.shape.cols % 4 != 0) return false;
  if ((w.shape.rows > 1 && codes.row == 0) || (w.shape.batch > 1 && codes.batch == 0)) return false;
  // Byte scales are copied in aligned words.
  const int64_t pitch = w.format == Format::kNvfp4 ? scales.row : 0;
  return f.is_blockwise() || (scales.col == 1 && is_aligned(w.scales, 4) && (scales.batch | pitch) % 4 == 0);
}

/// Compiled once for each encoding and 16-bit type of x.
template <class E, class X>
void multiply(const Multiplication& job, Stream stream);

}  // namespace blockscale::gpu

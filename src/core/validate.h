// Turns the views that users pass into validated operands, or throws an error that names the call, the argument,
// what was needed and what came.
#pragma once

#include <string>

#include "blockscale/blockscale.h"
#include "core/problem.h"

namespace blockscale {

/// The most rows, columns or matrices that a tensor may have. Kernels index each axis in 32 bits.
constexpr int64_t kMaxExtent = int64_t{1} << 30;

/// Names an argument in messages, as in "linear: w.scales".
struct Argument {
  const char* call;
  const char* name;
  const char* part = "";

  Argument operator[](const char* member) const { return {call, name, member}; }

  template <class Error = ValueError>
  [[noreturn]] void refuse(const std::string& needed, const std::string& got) const {
    throw Error(std::string(call) + ": " + name + part + " must " + needed + ", got " + got);
  }
};

std::string to_string(const Dims& dims);
std::string to_string(DType dtype);
std::string to_string(Device device);

void require_device(Argument argument, const View& view, Device device);
void require_memory(Argument argument, const View& view);
void require_sizes(Argument argument, const Dims& sizes, const Dims& needed);

/// A tensor that a call writes has no two elements in one place, and none in the place of `input`.
void require_writable(Argument argument, const View& view);
void require_apart(Argument argument, const View& view, const View& input, const char* input_name,
                   const char* input_part = "");

/// For a tensor scale that a quantizer divides by. Only a number can be checked.
void require_divisor(Argument argument, const Factor& scale);

/// `[..., rows, cols]` as a batch of matrices; `[cols]` is one row.
Shape shape_of(Argument argument, const Dims& sizes);
Storage storage_for(Argument argument, const Dims& shape, Format format, ScaleLayout layout, int64_t groups = 0);
Dims logical_shape(Argument argument, const QuantizedTensor& q);

/// `target` comes before the sizes in a refusal.
View broadcast(Argument argument, const View& view, const Dims& sizes, const char* target = "");

Matrix to_matrix(Argument argument, const View& view);
Factor to_factor(Argument argument, const Scale& scale, const Dims& shape, Device device);
/// Refuses a tensor with offsets, unless the call `takes_groups`.
QuantizedMatrix to_matrix(Argument argument, const QuantizedTensor& q, bool takes_groups = false);
PreparedMatrix to_matrix(Argument argument, const PreparedWeight& w);

Gating to_gating(const char* call, Gate kind, std::optional<float> limit);

/// The start of `bytes` contiguous bytes, aligned to 16.
void* to_buffer(Argument argument, const View& view, int64_t bytes, Device device);

bool is_contiguous(const View& view);

}  // namespace blockscale

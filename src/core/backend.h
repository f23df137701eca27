// What each kind of device implements. Operands are validated, and outputs are not empty.
#pragma once

#include <string>

#include "blockscale/algorithms.h"
#include "core/floats.h"
#include "core/problem.h"
#include "core/scale_grid.h"

namespace blockscale {

/// A device, and where on it work is queued.
struct Queue {
  Device device;
  Stream stream = nullptr;
};

class Backend {
 public:
  virtual ~Backend() = default;

  /// These four convert only what is in `groups`, if those exist. `scale` is `count` contiguous values.
  virtual void derive_tensor_scale(const Floats& input, const Factor& scale, int64_t count, const Groups& groups,
                                   Queue queue) const = 0;
  virtual void quantize(const Floats& input, const QuantizedMatrix& q, Rounding rounding, const Groups& groups,
                        Queue queue) const = 0;
  virtual void dequantize(const QuantizedMatrix& q, const Matrix& out, const Groups& groups, Queue queue) const = 0;
  virtual void copy_scales(const QuantizedMatrix& from, const QuantizedMatrix& to, const Groups& groups,
                           Queue queue) const = 0;

  virtual void prepare(const QuantizedMatrix& q, const PreparedMatrix& w, Queue queue) const = 0;
  virtual void unpack(const PreparedMatrix& w, const QuantizedMatrix& q, Queue queue) const = 0;

  /// With the `stream` that the call would have, it may first check a vendor, as `linear` would.
  virtual Survey survey(const Problem& problem, std::optional<Stream> stream) const = 0;
  virtual std::vector<VendorCheck> check_vendors(const Problem& /*problem*/) const { return {}; }

  /// An empty `algorithm` is the default. `linear` and `workspace_bytes` refuse one that `survey` does not list.
  virtual int64_t workspace_bytes(const Problem& problem, std::string_view algorithm) const = 0;
  virtual bool can_gate(const Problem& /*problem*/) const { return false; }
  /// Returns 0, unless it needs a workspace and has none. Then it only returns `workspace_bytes`. A thread that
  /// brings a workspace has just asked for its size.
  virtual int64_t linear(const Problem& problem, std::string_view algorithm, void* workspace, Stream stream) const = 0;

  /// Fills the tables. There is at least one pair.
  virtual void sort_pairs(const Routing& routing, Queue queue) const = 0;
  /// Each token's weighted sum of its rows of `sorted`, which are aligned and padded to whole segments. If there are
  /// pairs, a multiplication comes between this and `sort_pairs`.
  virtual void combine(const Routing& routing, const Matrix& sorted, const Matrix& out, Queue queue) const = 0;

  virtual std::vector<std::string> kernels() const = 0;
  /// Devices with the same name share the winners of tuning.
  virtual std::string device_name(Device device) const = 0;
};

/// Makes a candidate the first, if there is one of that name.
void put_first(Survey& survey, std::string_view name, bool is_tuned);

const Backend& cpu_backend();
const Backend& cuda_backend();  ///< defined in builds with CUDA

/// Throws if the build has no back end for the device.
const Backend& backend_for(const char* call, Device device);

}  // namespace blockscale

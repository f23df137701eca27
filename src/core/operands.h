// What the calls that multiply share of their validation. Each function adds one part to a `Problem`.
#pragma once

#include <functional>

#include "core/validate_groups.h"

namespace blockscale {

/// Comes first, and sets the device. Returns the logical shape.
Dims add_weight(Problem& problem, Argument argument, const Weight& w);

void add_bias(Problem& problem, Argument argument, const std::optional<View>& bias, const Dims& w_shape);

/// How x, which has the logical shape `x_shape`, is quantized on its way in. It follows x and the groups.
void add_activations(Problem& problem, Argument x, const Dims& x_shape, std::optional<Format> activations,
                     Argument scale_argument, const std::optional<Scale>& scale);

/// After `add_activations`.
void make_batch_invariant(Problem& problem, const char* call);

Matrix to_output(Argument argument, const View& out, const Dims& shape, Device device);

/// Takes what `Backend::linear` returns.
void require_workspace(const char* call, int64_t missing_bytes);

/// The buffers that a call reads.
class Inputs {
 public:
  void add(const char* name, const View& view, const char* part = "") { entries_.at(count_++) = {&view, name, part}; }
  void add(const char* name, const QuantizedTensor& q);
  void add(const char* name, const PreparedWeight& w);
  static void add(const char* /*name*/, float /*number*/) {}

  template <class T>
  void add(const char* name, const std::optional<T>& value) {
    if (value) add(name, *value);
  }
  template <class... Types>
  void add(const char* name, const std::variant<Types...>& value) {
    std::visit([&](const auto& held) { add(name, held); }, value);
  }

  /// Those inputs that `may_share` are exempt.
  void require_apart_from(Argument argument, const View& written,
                          const std::function<bool(const View&)>& may_share = {}) const;

  /// The start of a workspace that holds `bytes`, and touches neither these nor `out`.
  void* to_workspace(const char* call, const View& workspace, int64_t bytes, const View& out) const;

 private:
  struct Entry {
    const View* view;
    const char* name;
    const char* part;
  };

  void add_tensor_scale(const char* name, const Scale& scale);

  std::array<Entry, 24> entries_{};
  int count_ = 0;
};

}  // namespace blockscale

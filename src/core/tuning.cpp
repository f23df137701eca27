#include "core/tuning.h"

#include <atomic>
#include <cstdio>
#include <mutex>

#include "core/backend.h"
#include "core/tuning_file.h"
#include "core/validate.h"
#include "core/workload.h"

namespace blockscale {
namespace {

enum class Storing : uint8_t { kLinear, kSwizzled, kTransposed, kPrepared, kPreparedForFp8 };

Storing storing_of(const WeightMatrix& w) {
  if (const auto* prepared = std::get_if<PreparedMatrix>(&w))
    return prepared->layout.order == Order::k16Bit ? Storing::kPrepared : Storing::kPreparedForFp8;
  if (is_transposed(w)) return Storing::kTransposed;
  return std::get<QuantizedMatrix>(w).layout == ScaleLayout::kLinear ? Storing::kLinear : Storing::kSwizzled;
}

/// What calls must have in common to share a winner.
struct Call {
  std::array<int64_t, 4> sizes;
  int64_t expected_rows;
  int device;
  std::optional<DType> x_dtype;
  std::optional<Format> x_format;
  Format format;
  Storing storing;
  DType out_dtype;
  bool has_rows;  ///< of the output, contiguous
  Arrangement arrangement;
  bool approximate;
  bool is_batch_invariant;
  bool has_epilogue = false;
  bool is_gated = false;
  std::optional<Format> out_format;

  explicit Call(const Problem& problem)
      : sizes{problem.output.out.shape.batch, problem.output.out.shape.rows, problem.w_shape().rows,
              problem.w_shape().cols},
        expected_rows(problem.expected_rows),
        device(problem.device.cuda_index),
        x_format(problem.x_format()),
        format(problem.format()),
        storing(storing_of(problem.w)),
        out_dtype(problem.output.out.dtype),
        has_rows(problem.transforms_output() || problem.output.out.strides.col == 1),
        arrangement(problem.groups.arrangement),
        approximate(problem.approximate),
        is_batch_invariant(problem.is_batch_invariant) {
    if (const auto* x = std::get_if<Matrix>(&problem.x)) x_dtype = x->dtype;
    if (!problem.ending) return;
    has_epilogue = problem.ending->program.count > 0;
    is_gated = problem.ending->is_gated;
    if (problem.ending->is_quantized) out_format = problem.ending->quantized.format;
  }

  auto operator<=>(const Call&) const = default;

  std::string text() const {
    constexpr std::array kStorings = {"linear", "swizzled", "transposed", "prepared", "prepared_fp8"};
    constexpr std::array kArrangements = {"dense", "offsets", "counts", "wgrad"};
    std::string text = kArrangements.at(static_cast<int>(arrangement));
    for (size_t axis = 0; axis < sizes.size(); ++axis) text += (axis == 0 ? " " : "x") + std::to_string(sizes[axis]);
    if (arrangement != Arrangement::kDense) text += " rows=" + std::to_string(expected_rows);
    text += " x=" + (x_dtype ? to_string(*x_dtype) : "") + (x_dtype && x_format ? "," : "");
    if (x_format) text += info(*x_format).name;
    text += " w=" + std::string(info(format).name) + "," + kStorings.at(static_cast<int>(storing));
    text += " out=" + (out_format ? std::string(info(*out_format).name) : to_string(out_dtype));
    return text + (has_rows ? "" : ",strided") + (is_gated ? " gated" : "") + (has_epilogue ? " epilogue" : "") +
           (approximate ? " approximate" : "") + (is_batch_invariant ? " batch_invariant" : "");
  }
};

TuningKey key_of(const Problem& problem) {
  return {BLOCKSCALE_VERSION, backend_for(problem.call(), problem.device).device_name(problem.device),
          Call(problem).text()};
}

/// The file as this process last read it.
class Table {
 public:
  Table() { read(); }

  TuningFile read() {
    const std::scoped_lock lock(mutex_);
    const std::filesystem::path path = tuning_path();
    winners_ = read_winners(path);
    const bool had_some = !winners_.algorithms.empty();
    std::erase_if(winners_.algorithms, [](const auto& entry) { return entry.first.version != BLOCKSCALE_VERSION; });
    if (had_some && winners_.algorithms.empty())
      winners_.complaint = "it is stale: none of it was tuned with version " BLOCKSCALE_VERSION;
    if (!winners_.complaint.empty()) {
      std::string message = "ignoring " + path.string() + ", because " + winners_.complaint;
      if (message != last_report_) report(message + ". Tune again, or delete it");
      last_report_ = std::move(message);
    }
    if (edition_ > 0 || !winners_.algorithms.empty()) ++edition_;
    return {path.string(), static_cast<int64_t>(winners_.algorithms.size())};
  }

  /// Zero until there has been a winner.
  int edition() const { return edition_; }

  std::string find(const TuningKey& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = winners_.algorithms.find(key);
    return found != winners_.algorithms.end() ? found->second : "";
  }

 private:
  std::mutex mutex_;
  Winners winners_;
  std::string last_report_;
  std::atomic<int> edition_ = 0;
};

Table& table() {
  static Table table;
  return table;
}

struct Answer {
  int edition = 0;
  std::string algorithm;
};

/// Of this thread, so that a call builds no text and takes no lock.
std::map<Call, Answer>& answers() {
  thread_local std::map<Call, Answer> answers;
  return answers;
}

}  // namespace

std::string tuned_algorithm(const Problem& problem) {
  constexpr size_t kMostAnswers = 1 << 14;
  const int edition = table().edition();
  if (edition == 0) return {};
  if (answers().size() > kMostAnswers)
    std::erase_if(answers(), [](const auto& entry) { return entry.second.algorithm.empty(); });
  Answer& answer = answers()[Call(problem)];
  if (answer.edition != edition) answer = {edition, table().find(key_of(problem))};
  return answer.algorithm;
}

std::string settled_algorithm(const Problem& problem) {
  if (table().edition() == 0) return {};
  const auto found = answers().find(Call(problem));
  return found != answers().end() ? found->second.algorithm : "";
}

void remember(const Problem& problem, std::string_view algorithm) {
  store_winner(tuning_path(), key_of(problem), algorithm);
  table().read();
}

void report(const std::string& message) { std::fprintf(stderr, "blockscale: %s\n", message.c_str()); }

TuningFile read_tuning_file() { return table().read(); }

}  // namespace blockscale

// The CPU back end: it picks the instruction set, and quantizes x where a call asks for that.
#include "core/backend.h"

#include <fstream>
#include <memory>

#include "core/recipe.h"
#include "core/text.h"
#include "core/tuning.h"
#include "core/validate.h"
#include "cpu/convert.h"
#include "cpu/experts.h"
#include "cpu/multiply.h"
#include "cpu/prepared.h"

namespace blockscale {
namespace {

constexpr std::string_view kReference = "reference";

const cpu::Kernels& default_kernels() { return *cpu::usable_kernels().front(); }

std::vector<std::string> algorithm_names() {
  std::vector<std::string> names;
  for (const cpu::Kernels* kernels : cpu::usable_kernels()) names.emplace_back(kernels->name);
  names.emplace_back(kReference);
  return names;
}

std::string configuration_of(const cpu::Kernels& kernels) {
  return std::string("multiplies in fp32") + (kernels.bf16 != nullptr ? ", bf16" : "") +
         (kernels.int8 != nullptr ? ", int8" : "");
}

/// Empty if there is none that this CPU can run. A winner is for one size of batch, and each algorithm has its own
/// bits.
std::string winner_for(const Problem& problem) {
  if (problem.is_batch_invariant) return {};
  std::string tuned = tuned_algorithm(problem);
  if (tuned.empty()) return tuned;
  const std::vector<std::string> names = algorithm_names();
  return std::ranges::find(names, tuned) != names.end() ? tuned : "";
}

std::string model_name() {
  std::ifstream lines("/proc/cpuinfo");
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("model name")) return "CPU" + line.substr(line.find(':') + 1);
  }
  return "CPU";
}

/// Null for the reference.
const cpu::Kernels* kernels_named(const Problem& problem, std::string_view algorithm) {
  if (algorithm == kReference) return nullptr;
  for (const cpu::Kernels* kernels : cpu::usable_kernels()) {
    if (algorithm.empty() || algorithm == kernels->name) return kernels;
  }
  Argument{problem.call(), "algorithm"}.refuse("be one of " + comma_list(algorithm_names()) + " on this CPU",
                                               "'" + std::string(algorithm) + "'");
}

class CpuBackend final : public Backend {
 public:
  void derive_tensor_scale(const Floats& input, const Factor& scale, int64_t count, const Groups& groups,
                           Queue /*queue*/) const override {
    cpu::derive_tensor_scale(input, scale, count, groups, default_kernels());
  }

  void quantize(const Floats& input, const QuantizedMatrix& q, Rounding rounding, const Groups& groups,
                Queue /*queue*/) const override {
    cpu::quantize(input, q, rounding, groups, default_kernels());
  }

  void dequantize(const QuantizedMatrix& q, const Matrix& out, const Groups& groups, Queue /*queue*/) const override {
    cpu::dequantize(q, out, groups, default_kernels());
  }

  void copy_scales(const QuantizedMatrix& from, const QuantizedMatrix& to, const Groups& groups,
                   Queue /*queue*/) const override {
    cpu::copy_scales(from, to, groups);
  }

  void prepare(const QuantizedMatrix& q, const PreparedMatrix& w, Queue /*queue*/) const override {
    cpu::prepare(q, w);
  }

  void unpack(const PreparedMatrix& w, const QuantizedMatrix& q, Queue /*queue*/) const override { cpu::unpack(w, q); }

  Survey survey(const Problem& problem, std::optional<Stream> /*stream*/) const override {
    Survey found;
    for (const cpu::Kernels* kernels : cpu::usable_kernels())
      found.candidates.push_back({std::string(kernels->name), "cpu", configuration_of(*kernels)});
    found.candidates.push_back({std::string(kReference), "cpu", "scalar float64"});
    put_first(found, winner_for(problem), true);
    return found;
  }

  int64_t workspace_bytes(const Problem& problem, std::string_view algorithm) const override {
    kernels_named(problem, algorithm);
    return 0;
  }

  int64_t linear(const Problem& problem, std::string_view algorithm, void* /*workspace*/,
                 Stream /*stream*/) const override {
    const std::string chosen = algorithm.empty() ? winner_for(problem) : std::string(algorithm);
    const cpu::Kernels* kernels = kernels_named(problem, chosen);
    if (!problem.activations) {
      cpu::multiply(cpu::dense_parts(problem), kernels);
      return 0;
    }
    const Floats x = problem.floats();
    const Shape shape = x.shape();
    const Groups groups = problem.has_blocks_across_groups() ? problem.groups.merged() : problem.groups;
    Problem quantized = problem;
    quantized.activations.reset();
    quantized.fused.reset();
    Factor& row_scale = quantized.output.row_scale;
    std::vector<float> row_scales(problem.derives_row_scale ? shape.batch * shape.rows : 0);
    if (problem.derives_row_scale) {
      row_scale = Factor::for_each_row(row_scales.data(), shape);
      derive_tensor_scale(x, row_scale, shape.batch * shape.rows, groups, {});
    }
    const auto storage =
        std::make_unique_for_overwrite<uint8_t[]>(QuantizedMatrix::scratch_bytes(*problem.activations, shape));
    const auto q = QuantizedMatrix::scratch(storage.get(), *problem.activations, shape, row_scale);
    quantize(x, q, default_rounding(q.format), groups, {});
    quantized.x = q;
    return linear(quantized, kernels != nullptr ? kernels->name : kReference, nullptr, nullptr);
  }

  void sort_pairs(const Routing& routing, Queue /*queue*/) const override { cpu::sort_pairs(routing); }

  void combine(const Routing& routing, const Matrix& sorted, const Matrix& out, Queue /*queue*/) const override {
    cpu::combine(routing, sorted, out, default_kernels());
  }

  std::vector<std::string> kernels() const override {
    std::vector<std::string> names = algorithm_names();
    for (std::string& name : names) name.insert(0, "cpu: ");
    return names;
  }

  std::string device_name(Device /*device*/) const override {
    static const std::string name = model_name() + ", " + std::string(default_kernels().name);
    return name;
  }
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace blockscale

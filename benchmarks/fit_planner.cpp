// Fits the constants of `CostModel` to the output of sweep.py and prints them, in the order of their declaration.
// Usage: build/dev/fit_planner < sweep.txt
#include <iostream>
#include <map>
#include <random>

#include "blockscale/blockscale.h"
#include "core/cost_model.h"
#include "core/planner.h"

namespace blockscale {
namespace {

using Constants = std::array<double, sizeof(CostModel) / sizeof(double)>;

struct Timing {
  Algorithm algorithm;
  double log_time;
};

struct Case {
  Workload work;
  std::vector<Timing> timings;
  double best = HUGE_VAL;
};

std::vector<Case> read_cases(std::istream& in) {
  std::vector<Case> cases;
  std::map<std::string, Algorithm> by_name;
  Workload work;
  std::string format;
  std::string activations;
  bool is_prepared = false;
  int64_t groups = 0;
  std::string name;
  for (double time = 0;
       in >> format >> activations >> is_prepared >> groups >> work.m >> work.n >> work.k >> name >> time;) {
    work.format = parse_format(format);
    const bool is_approximate = activations == "approximate";
    const bool is_quantized = activations != "bf16" && !is_approximate;
    const Format x_format = is_quantized ? parse_format(activations) : Format::kNvfp4;
    work.prepared =
        is_prepared ? std::optional(is_quantized ? order_for(work.format, x_format) : Order::k16Bit) : std::nullopt;
    work.can_stream = work.prepared != Order::k8Bit;
    work.fp8_x = is_approximate                  ? Fp8Source::kFolded
                 : !is_quantized                 ? Fp8Source::kNone
                 : info(x_format).is_blockwise() ? Fp8Source::kInPlace
                                                 : Fp8Source::kFolded;
    work.stages_x = is_quantized;
    work.arrangement = groups > 0 ? Arrangement::kOffsets : Arrangement::kDense;
    work.batch = std::max<int64_t>(groups, 1);
    work.expected_rows = groups > 0 ? work.m : 0;
    if (cases.empty() || cases.back().work != work) {
      cases.push_back({work, {}});
      for (const Algorithm& algorithm : candidates(work, kH100Sxm)) by_name[algorithm.name()] = algorithm;
    }
    cases.back().timings.push_back({by_name.at(name), std::log(time)});
    cases.back().best = std::min(cases.back().best, std::log(time));
  }
  return cases;
}

/// Logarithms of ratios of times.
struct Score {
  double error = 0;   ///< of the estimates that could sway a choice, on average
  double regret = 0;  ///< of the choice against the best, on average
  double worst_regret = 0;

  double loss() const { return error + 4 * regret + worst_regret / 8; }
};

Score score(const Constants& constants, const std::vector<Case>& cases) {
  const auto model = bits_as<CostModel>(constants);
  const auto count = static_cast<double>(cases.size());
  Score total;
  for (const Case& one : cases) {
    double least = HUGE_VAL;
    double regret = 0;
    double error = 0;
    double weights = 0;
    for (const Timing& timing : one.timings) {
      const double estimate = std::log(model.estimate(one.work, timing.algorithm, kH100Sxm));
      const double weight = std::exp(-5 * std::max(std::min(estimate, timing.log_time) - one.best, 0.0));
      error += weight * std::abs(estimate - timing.log_time);
      weights += weight;
      regret = estimate < least ? timing.log_time - one.best : regret;
      least = std::min(least, estimate);
    }
    total = {total.error + error / weights / count, total.regret + regret / count,
             std::max(total.worst_regret, regret)};
  }
  return total;
}

void fit(const std::vector<Case>& cases) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the same fit on every run
  std::normal_distribution<double> step;
  auto constants = bits_as<Constants>(CostModel{});
  Score best = score(constants, cases);
  // Each kind of sweep fits its own run of the constants.
  constexpr std::array kStarts{size_t{0}, offsetof(CostModel, pass), offsetof(CostModel, grouped16),
                               offsetof(CostModel, fused_ending)};
  const Workload& first = cases.at(0).work;
  const int kind = first.is_grouped() ? 2 : first.fp8_x != Fp8Source::kNone ? 1 : 0;
  const std::pair fitted(kStarts[kind] / sizeof(double), (kStarts[kind + 1] - kStarts[kind]) / sizeof(double));
  std::cerr << "before: choices slower by " << std::expm1(best.regret) << " on average and "
            << std::expm1(best.worst_regret) << " at worst\n";
  constexpr int kTrials = 20000;
  for (int i = 0; i < kTrials; ++i) {
    Constants trial = constants;
    const double size = 0.02 + 0.3 * (kTrials - i) / kTrials;
    for (int changes = 0; changes <= i % 3; ++changes)
      trial[fitted.first + random() % fitted.second] *= std::exp(size * step(random));
    const Score found = score(trial, cases);
    // The estimates are fitted first, because the regret changes only in jumps.
    if (i < kTrials / 2 ? found.error < best.error : found.loss() < best.loss()) {
      constants = trial;
      best = found;
    }
  }
  std::cout.precision(3);
  for (const double constant : constants) std::cout << constant << '\n';
  std::cerr << cases.size() << " cases: estimates off by " << std::expm1(best.error)
            << ", choices slower than the best by " << std::expm1(best.regret) << " on average and "
            << std::expm1(best.worst_regret) << " at worst\n";
}

}  // namespace
}  // namespace blockscale

int main() try { blockscale::fit(blockscale::read_cases(std::cin)); } catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

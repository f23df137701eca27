// The questions about a call's algorithms. Each validates the call, and asks its back end.
#include "core/backend.h"
#include "core/linear.h"
#include "core/tuning.h"
#include "core/validate.h"

namespace blockscale {

void put_first(Survey& survey, std::string_view name, bool is_tuned) {
  const auto found = std::ranges::find(survey.candidates, name, &Candidate::name);
  if (found == survey.candidates.end()) return;
  found->is_tuned = is_tuned;
  std::rotate(survey.candidates.begin(), found, found + 1);
}

Survey survey(const Activations& x, const Weight& w, const View& out, const LinearOptions& options, Stream stream) {
  const Problem problem = validate_linear(x, w, out, options);
  if (problem.output.out.shape.empty()) return {};
  return backend_for(problem.call(), problem.device).survey(problem, stream);
}

void remember_algorithm(const Activations& x, const Weight& w, const View& out, const LinearOptions& options) {
  const Problem problem = validate_linear(x, w, out, options);
  if (options.algorithm.empty()) Argument{"tune", "algorithm"}.refuse("be a name from `algorithms`", "none");
  if (problem.output.out.shape.empty() || problem.w_shape().empty())
    Argument{"tune", "x and w"}.refuse("have something to multiply", "an axis of size 0");
  // This refuses an algorithm that cannot run the call.
  backend_for(problem.call(), problem.device).workspace_bytes(problem, options.algorithm);
  remember(problem, options.algorithm);
}

std::vector<VendorCheck> check_vendors(const Activations& x, const Weight& w, const View& out,
                                       const LinearOptions& options) {
  const Problem problem = validate_linear(x, w, out, options);
  if (problem.output.out.shape.empty()) return {};
  return backend_for(problem.call(), problem.device).check_vendors(problem);
}

}  // namespace blockscale

// The calls of blockscale/cublaslt.h.
#include "core/linear.h"
#include "cuda/cublaslt/algorithm.h"
#include "cuda/cublaslt/plan.h"
#include "cuda/runtime.h"

namespace blockscale::cublaslt {
namespace {

constexpr int kMostSuggestions = 1024;

/// A validated call.
struct Request {
  const char* name;
  Problem problem;
  Factor beta;

  Request(const char* name, const Call& call)
      : name(name), problem(validate_linear(call.x, call.w, call.out, call.options)) {
    if (!call.options.algorithm.empty())
      Argument{name, "algorithm"}.refuse("be left to the config", "'" + std::string(call.options.algorithm) + "'");
    const auto* view = std::get_if<View>(&call.beta);
    if (view != nullptr && view->sizes.product() != 1)
      Argument{name, "beta"}.refuse("be one value", "shape " + to_string(view->sizes));
    beta = to_factor({name, "beta"}, call.beta, {1, 1, 1}, problem.device);
    if (view != nullptr) require_apart({name, "out"}, call.out, *view, "beta");
  }

  const Gpu& gpu() const { return gpu::describe(problem.device); }

  std::string objection() const {
    if (!problem.device.is_cuda()) return "it needs a GPU";
    if (problem.is_batch_invariant) return "it is not batch-invariant";
    if (problem.output.out.shape.empty()) return "the output is empty";
    return Plan::objection(problem, gpu(), beta);
  }

  Plan plan() const {
    if (const std::string reason = objection(); !reason.empty())
      throw ValueError(std::string(name) + ": cuBLASLt cannot run this call: " + reason);
    return {problem, gpu(), beta};
  }
};

/// An algorithm, and what cuBLASLt and the numerical contract say of it.
struct Verdict {
  Choice choice{};
  cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
  bool exists = true;
  std::string objection{};

  static Verdict on(const Config& config, const Gemm& gemm, int capability) {
    Verdict verdict;
    const auto passes = [&](cublasStatus_t status, const char* reason) {
      verdict.status = status;
      if (status != CUBLAS_STATUS_SUCCESS) verdict.objection = reason + (": " + status_text(status));
      return status == CUBLAS_STATUS_SUCCESS;
    };
    Choice& choice = verdict.choice;
    verdict.exists = passes(initialise(choice.algo, gemm, config.algorithm_id), "cuBLASLt has no such id");
    if (verdict.exists && passes(configure(choice.algo, config), "cuBLASLt refuses a setting") &&
        passes(complete(choice, gemm), "it fails cuBLASLt's check")) {
      verdict.objection = choice.state != CUBLAS_STATUS_SUCCESS ? "its state is " + status_text(choice.state)
                                                                : flaw_of(choice.algo, capability);
    }
    return verdict;
  }
};

Inputs inputs_of(const Call& call) {
  Inputs inputs = blockscale::inputs_of(call.x, call.w, call.options);
  inputs.add("beta", call.beta);
  return inputs;
}

Description describe(const Verdict& verdict, const Plan& plan, const Config& asked = {}) {
  const Choice& choice = verdict.choice;
  const Config config = verdict.exists ? config_of(choice.algo) : asked;
  return {config,
          verdict.exists ? capabilities_of(choice.algo) : Capabilities{},
          name_of(config),
          plan.workspace_bytes(choice),
          choice.wavesCount,
          verdict.status,
          choice.state,
          verdict.objection};
}

}  // namespace

std::string objection(const Call& call) { return Request("cublaslt.objection", call).objection(); }

std::vector<Description> heuristics(const Call& call, int64_t max_workspace_bytes, int count) {
  const Request request("cublaslt.heuristics", call);
  if (max_workspace_bytes < 0)
    Argument{request.name, "max_workspace_bytes"}.refuse("not be negative", std::to_string(max_workspace_bytes));
  if (count < 1) Argument{request.name, "count"}.refuse("be positive", std::to_string(count));
  const Plan plan = request.plan();
  const gpu::DeviceScope scope(request.problem.device);
  std::vector<Description> found;
  if (plan.workspace_bytes({}) > max_workspace_bytes) return found;
  for (const Choice& choice : suggest(plan.gemm(), request.gpu().capability, plan.room_in(max_workspace_bytes),
                                      std::min(count, kMostSuggestions)))
    found.push_back(describe({choice}, plan));
  return found;
}

Description check(const Call& call, const Config& config) {
  const Request request("cublaslt.check", call);
  const Plan plan = request.plan();
  const gpu::DeviceScope scope(request.problem.device);
  return describe(Verdict::on(config, plan.gemm(), request.gpu().capability), plan, config);
}

void run(const Call& call, const Config& config, Stream stream) {
  const Request request("cublaslt.run", call);
  if (request.problem.output.out.shape.empty()) return;
  const Plan plan = request.plan();
  const gpu::DeviceScope scope(request.problem.device);
  const Verdict verdict = Verdict::on(config, plan.gemm(), request.gpu().capability);
  if (!verdict.objection.empty())
    Argument{request.name, "config"}.refuse("be valid for this call", text_of(config) + ", and " + verdict.objection);

  const int64_t bytes = plan.workspace_bytes(verdict.choice);
  void* workspace = nullptr;
  if (bytes > 0) {
    if (!call.options.workspace) return require_workspace(request.name, bytes);
    workspace = inputs_of(call).to_workspace(request.name, *call.options.workspace, bytes, call.out);
  }
  plan.run(verdict.choice, workspace, stream);
}

BuildInfo build_info() {
  const Library& library = Library::get();
  return {CUDA_VERSION, CUBLAS_VERSION, library.absence().empty() ? static_cast<int>(library.version()) : 0};
}

}  // namespace blockscale::cublaslt

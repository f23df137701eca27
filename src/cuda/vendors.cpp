#include "cuda/vendors.h"

#include "core/families.h"
#include "core/tuning.h"
#include "core/workload.h"

namespace blockscale::gpu {
namespace {

constexpr int kBlackwell = 100;

/// A copy moves each byte of w twice. 16-bit `mma.sync` takes about that long to multiply it by 100 rows, and the
/// native kernel's own time comes on top.
constexpr int64_t kLeastRowsToCopyWeights = 256;

/// The check has a sample only for such calls.
bool has_kind(const Problem& problem) {
  return problem.x_format() && !problem.groups.are_along_k() && problem.w_shape().cols > 0;
}

}  // namespace

bool prefers_native(const Problem& problem, const Gpu& gpu) {
  if (gpu.capability < kBlackwell || !has_kind(problem) || problem.is_batch_invariant) return false;
  if (std::holds_alternative<QuantizedMatrix>(problem.w)) return true;
  const int64_t rows =
      problem.groups.exist() ? problem.expected_rows / problem.groups.count : problem.output.out.shape.rows;
  return rows >= kLeastRowsToCopyWeights;
}

bool Vendors::has(std::string_view name) const {
  return std::ranges::find(vendors_, name, &Vendor::name) != vendors_.end();
}

VendorKernels Vendors::ask(const Problem& problem, const Gpu& gpu, std::string_view name) const {
  VendorKernels found;
  for (const Vendor* vendor : vendors_) {
    if (!name.empty() && name != vendor->name()) continue;
    std::string reason = problem.is_batch_invariant ? "it is not batch-invariant" : vendor->objection(problem, gpu);
    if (reason.empty()) {
      std::vector<Offer> offers = vendor->offers(problem, gpu);
      if (offers.empty()) reason = "it found no kernel for this call";
      for (Offer& offer : offers) found.kernels.push_back({vendor, std::move(offer)});
    }
    if (!reason.empty()) found.refusals.push_back({std::string(vendor->name()), std::move(reason)});
  }
  return found;
}

std::vector<VendorKernel> Vendors::contenders(const Problem& problem, const Gpu& gpu, std::string_view tuned) const {
  std::vector<VendorKernel> found;
  const bool is_preferred = prefers_native(problem, gpu);
  if (!is_preferred && (tuned.empty() || !has_kind(problem))) return found;
  for (const Vendor* vendor : vendors_) {
    if (!is_preferred && vendor->name() != family_of(tuned)) continue;
    if (!verdict(*vendor, CallKind::of(problem)).value_or(true)) continue;
    const std::vector<VendorKernel> kernels = ask(problem, gpu, vendor->name()).kernels;
    for (const VendorKernel& kernel : kernels) {
      if (kernel.offer.name == tuned) found.insert(found.begin(), kernel);
    }
    if (is_preferred && !kernels.empty()) found.push_back(kernels.front());
  }
  return found;
}

std::optional<VendorKernel> Vendors::choose(const Problem& problem, const Gpu& gpu, std::string_view tuned,
                                            const std::function<bool()>& may_check) const {
  for (VendorKernel& kernel : contenders(problem, gpu, tuned)) {
    const CallKind kind = CallKind::of(problem);
    const std::optional<bool> known = verdict(*kernel.vendor, kind);
    if (known ? *known : may_check() && check_once(*kernel.vendor, kind)) return std::move(kernel);
  }
  return std::nullopt;
}

std::vector<VendorCheck> Vendors::check_all(const Problem& problem, const Gpu& gpu) const {
  std::vector<VendorCheck> checks;
  for (const Vendor* vendor : vendors_) {
    if (has_kind(problem) && !ask(problem, gpu, vendor->name()).kernels.empty())
      checks.push_back({std::string(vendor->name()), failure_of(*vendor, CallKind::of(problem))});
  }
  return checks;
}

std::optional<bool> Vendors::verdict(const Vendor& vendor, const CallKind& kind) const {
  const std::scoped_lock lock(mutex_);
  const auto found = verdicts_.find({&vendor, kind});
  return found != verdicts_.end() ? std::optional(found->second) : std::nullopt;
}

std::string Vendors::failure_of(const Vendor& vendor, const CallKind& kind) const {
  try {
    return check_(vendor, kind);
  } catch (const std::exception& error) {
    return error.what();
  }
}

bool Vendors::check_once(const Vendor& vendor, const CallKind& kind) const {
  const std::scoped_lock checking(checking_);
  if (const std::optional<bool> known = verdict(vendor, kind)) return *known;
  const std::string failure = failure_of(vendor, kind);
  if (!failure.empty()) {
    report(std::string(vendor.name()) + " will not be a default for " + kind.text() +
           ", because it did not match the portable kernel: " + failure +
           ". Please send us the report of `blockscale selftest`");
  }
  const std::scoped_lock lock(mutex_);
  return verdicts_[{&vendor, kind}] = failure.empty();
}

}  // namespace blockscale::gpu

#include "core/families.h"

#include <sstream>

#include "core/text.h"
#include "core/workload.h"

namespace blockscale {
namespace {

using Phrase = std::pair<std::string_view, std::string_view>;

constexpr std::array<Phrase, 4> kFamilies = {{
    {"stream", "mma.sync on streamed weights, 16-bit"},
    {"wgmma", "wgmma, 16-bit"},
    {"wgmma8", "wgmma, FP8"},
    {kPortableFamily, "portable mma.sync, 16-bit"},
}};

/// The number in a part of a name takes the place of #.
constexpr std::array<Phrase, 8> kParts = {{
    {"ways", "K shared by # sets of warps"},
    {"split", "K split over # blocks"},
    {"half", "half an SM"},
    {"exact", "sums moved to fp32 every 32 columns"},
    {"pair", "pairs of blocks share their loads"},
    {"swapped", "x and w trade sides"},
    {"folded", "w folded by a pass"},
    {"then", "a pass gates or quantizes"},
}};

std::string_view look_up(std::span<const Phrase> table, std::string_view word) {
  const auto found = std::ranges::find(table, word, &Phrase::first);
  return found != table.end() ? found->second : std::string_view();
}

std::string in_words(const std::string& part) {
  const size_t digits = std::min(part.find_first_of("0123456789"), part.size());
  if (digits == 0) return part.find('x') != std::string::npos ? "tiles of " + part : "up to " + part + " rows";
  std::string words(look_up(kParts, part.substr(0, digits)));
  if (const size_t at = words.find('#'); at != std::string::npos) words.replace(at, 1, part.substr(digits));
  return words.empty() ? part : words;
}

std::string why_not_streamed(const Workload& work) {
  if (work.is_grouped()) return "it takes no groups";
  if (work.is_batch_invariant) return "no kernel for more rows adds up K in its order, so it is not batch-invariant";
  if (work.m > kStreamTokens.back())
    return "it takes at most " + std::to_string(kStreamTokens.back()) + " rows of x, got " + std::to_string(work.m);
  if (work.terms > 1) return "x must fit one 16-bit term, and fp32 and blockwise FP8 take three";
  if (work.can_stream) return work.ending.transforms() ? "it neither gates nor quantizes its output" : "";
  return work.prepared ? "w was prepared for the FP8 tensor cores"
                       : "w must be prepared, or have aligned rows, with its scales contiguous along K";
}

std::string why_not_fp8(const Problem& problem, const Workload& work) {
  if (work.fp8_x != Fp8Source::kNone) return {};
  const auto unfit = [](const char* operand, Format format) {
    return std::string(operand) + " is " + std::string(info(format).name) + ", which E4M3 cannot hold exactly";
  };
  if (work.is_batch_invariant && (is_foldable(problem.x_format()) || problem.approximate))
    return "it would fold each row of x together with others, which is not batch-invariant";
  if (work.format == Format::kNvfp4 && !problem.approximate)
    return unfit("w", work.format) + "; `approximate` lets it be rounded";
  if (work.format != Format::kNvfp4) {
    const std::optional<Format> x = problem.x_format();
    if (!suits_fp8_cores(work.format)) return unfit("w", work.format);
    if (!x) return "x is not quantized; `activations` quantizes it";
    if (!suits_fp8_cores(*x)) return unfit("x", *x);
  }
  return "it takes at most 2^24 columns, got " + std::to_string(work.k);
}

std::string why_not(std::string_view family, const Problem& problem, const Gpu& gpu) {
  const Workload work = workload_of(problem);
  if (work.k == 0) return "K is 0, so there is nothing to multiply";
  if (family != kPortableFamily && !gpu.is_hopper()) {
    return "it needs compute capability 9.0, got " + capability_text(gpu.capability);
  }
  const std::string reason = family == "stream"   ? why_not_streamed(work)
                             : family == "wgmma8" ? why_not_fp8(problem, work)
                                                  : "";
  if (reason.empty() && work.is_batch_invariant) return "batch-invariant calls with this w take another family";
  return reason.empty() ? "none of its configurations suits this call and its output" : reason;
}

}  // namespace

Candidate own_candidate(const std::string& algorithm, int64_t workspace_bytes) {
  const std::string_view family = family_of(algorithm);
  std::string configuration(look_up(kFamilies, family));
  std::istringstream parts(algorithm.substr(family.size()));
  for (std::string part; std::getline(parts, part, '_');) {
    if (!part.empty() && part != "pass") configuration += "; " + in_words(part);
  }
  return {algorithm, "cuda", configuration, workspace_bytes, family == "wgmma8"};
}

std::vector<Refusal> own_refusals(const Problem& problem, const Gpu& gpu, const std::vector<std::string>& algorithms) {
  std::vector<Refusal> refusals;
  for (const Phrase& family : kFamilies) {
    if (std::ranges::find(algorithms, family.first, family_of) == algorithms.end())
      refusals.push_back({std::string(family.first), why_not(family.first, problem, gpu)});
  }
  return refusals;
}

}  // namespace blockscale

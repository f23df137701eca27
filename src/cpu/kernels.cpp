#include "cpu/kernels.h"

#include <cstdlib>

#include "core/text.h"
#include "core/validate.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace blockscale::cpu {
namespace {

#ifdef __x86_64__
/// Linux gives a process the matrix registers only when it asks for them.
bool may_use_amx() {
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kBf16AndTiles) == kBf16AndTiles && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> kernels;
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA has F16C, which not every compiler can ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  const bool has_bf16 = has_vnni && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
  // Intel's bf16 dot product has about half the rate of its fp32 arithmetic.
  const bool is_bf16_slow = __builtin_cpu_is("intel");
  if (has_bf16 && may_use_amx()) kernels.push_back(&kAmx);
  if (has_bf16 && !is_bf16_slow) kernels.push_back(&kAvx512Bf16);
  if (has_vnni) kernels.push_back(&kAvx512Vnni);
  if (has_bf16 && is_bf16_slow) kernels.push_back(&kAvx512Bf16);
  if (has_avx512) kernels.push_back(&kAvx512);
  if (has_avx2) kernels.push_back(&kAvx2);
#endif
  kernels.push_back(&kPortable);
  return kernels;
}

std::vector<const Kernels*> allowed_kernels() {
  std::vector<const Kernels*> kernels = supported_kernels();
  const char* name = std::getenv("BLOCKSCALE_CPU");
  if (name == nullptr || *name == 0) return kernels;
  for (auto first = kernels.begin(); first != kernels.end(); ++first) {
    if ((*first)->name == name) return {first, kernels.end()};
  }
  Argument{"blockscale", "BLOCKSCALE_CPU"}.refuse("be one of " + comma_list(kernels, &Kernels::name) + " on this CPU",
                                                  "'" + std::string(name) + "'");
}

}  // namespace

std::span<const Kernels* const> usable_kernels() {
  static const std::vector<const Kernels*> kernels = allowed_kernels();
  return kernels;
}

}  // namespace blockscale::cpu

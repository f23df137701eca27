// The little that code shared by the host and the device needs.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define BLOCKSCALE_HD __host__ __device__ __forceinline__
#else
#define BLOCKSCALE_HD inline
#endif

#ifdef __CUDA_ARCH__
#define BLOCKSCALE_UNROLL _Pragma("unroll")
#define BLOCKSCALE_NO_UNROLL _Pragma("unroll 1")
#else
#define BLOCKSCALE_UNROLL
#define BLOCKSCALE_NO_UNROLL
#endif

namespace blockscale {

template <class To, class From>
BLOCKSCALE_HD To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <class T, class U>
BLOCKSCALE_HD constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
BLOCKSCALE_HD constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// Calls `function` with each index below `Count`. On the GPU they are then constants.
template <int Count, class Function>
BLOCKSCALE_HD void for_each_index(Function function) {
  BLOCKSCALE_UNROLL
  for (int i = 0; i < Count; ++i) function(i);
}

BLOCKSCALE_HD bool is_aligned(const void* pointer, uintptr_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

/// 2^exponent, for a normal fp32 result.
BLOCKSCALE_HD float power_of_two(int exponent) { return bits_as<float>((exponent + 127) << 23); }

/// Each hex digit of `selectors` picks one of the eight bytes of `low` and `high`.
BLOCKSCALE_HD uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
#ifdef __CUDA_ARCH__
  return __byte_perm(low, high, selectors);
#else
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= static_cast<uint32_t>(bytes >> (selectors >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
#endif
}

/// The size of one vector access on the GPU.
struct alignas(16) Words {
  uint32_t word[4];
};

}  // namespace blockscale

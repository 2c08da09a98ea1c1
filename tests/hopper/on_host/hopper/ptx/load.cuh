// Stands in for src/hopper/ptx/load.cuh, and for what nvcc declares itself.
#pragma once

#include <cstdint>
#include <cstring>

#define __device__
#define __forceinline__ inline

struct uint2 {
  std::uint32_t x, y;
};

struct uint4 {
  std::uint32_t x, y, z, w;
};

inline std::uint32_t __byte_perm(std::uint32_t low, std::uint32_t high, std::uint32_t selectors) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  std::uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selectors >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return result;
}

namespace nybl::hopper::ptx {

/// A GPU faults at an address that is no multiple of the size.
template <class T>
T aligned_load(const void* source) {
  if (reinterpret_cast<std::uintptr_t>(source) % sizeof(T) != 0) __builtin_trap();
  T value;
  std::memcpy(&value, source, sizeof(T));
  return value;
}

inline constexpr auto ld_shared_v4 = aligned_load<uint4>;
inline constexpr auto ld_shared_v2 = aligned_load<uint2>;
inline constexpr auto ld_shared = aligned_load<std::uint32_t>;
inline constexpr auto ld_shared_u16 = aligned_load<std::uint16_t>;

}  // namespace nybl::hopper::ptx

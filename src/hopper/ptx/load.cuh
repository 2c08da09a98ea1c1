// Loads that the compiler leaves where they stand, ahead of their use.
#pragma once

#include <cstdint>

#include "hopper/ptx/sync.cuh"

namespace nybl::hopper::ptx {

__device__ __forceinline__ uint4 ld_shared_v4(const void* source) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(shared_address(source))
               : "memory");
  return v;
}

__device__ __forceinline__ uint2 ld_shared_v2(const void* source) {
  uint2 v;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(v.x), "=r"(v.y)
               : "r"(shared_address(source))
               : "memory");
  return v;
}

__device__ __forceinline__ std::uint32_t ld_shared(const void* source) {
  std::uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(shared_address(source)) : "memory");
  return word;
}

__device__ __forceinline__ std::uint32_t ld_shared_u16(const void* source) {
  std::uint32_t half;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(half) : "r"(shared_address(source)) : "memory");
  return half;
}

__device__ __forceinline__ std::uint32_t ld_shared_u8(const void* source) {
  std::uint32_t byte;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(byte) : "r"(shared_address(source)) : "memory");
  return byte;
}

}  // namespace nybl::hopper::ptx

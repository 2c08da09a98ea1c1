// Arithmetic that has no intrinsic.
#pragma once

#include <cstdint>

namespace nybl::hopper::ptx {

/// Keeps the compiler from moving uses of a register across a fence or a wait.
__device__ __forceinline__ void pin(std::uint32_t& value) {
  asm volatile("" : "+r"(value)::"memory");
}

__device__ __forceinline__ float ex2_approx(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ float rcp_approx(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

/// Unlike fminf, it keeps a NaN.
__device__ __forceinline__ float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// (value & mask) | fill. With two constants the compiler would make it two instructions.
__device__ __forceinline__ std::uint32_t and_or(std::uint32_t value, std::uint32_t mask,
                                                std::uint32_t fill) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(value) : "r"(mask), "r"(fill));
  return value;
}

/// The bits of `mask` from `set`, and the others from `clear`.
__device__ __forceinline__ std::uint32_t select_bits(std::uint32_t mask, std::uint32_t set,
                                                     std::uint32_t clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(set) : "r"(clear), "r"(mask));
  return set;
}

__device__ __forceinline__ std::uint32_t mul_bf16x2(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

__device__ __forceinline__ std::uint32_t sub_bf16x2(std::uint32_t a, std::uint32_t b) {
  std::uint32_t difference;
  asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  return difference;
}

__device__ __forceinline__ std::uint32_t mul_f16x2(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

__device__ __forceinline__ std::uint32_t sub_f16x2(std::uint32_t a, std::uint32_t b) {
  std::uint32_t difference;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  return difference;
}

__device__ __forceinline__ float cvt_f32_f16(std::uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

/// Bytes `first` and `first + 2` as a pair of 16-bit integers.
__device__ __forceinline__ std::uint32_t widen_signed_bytes(std::uint32_t word, int first) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(0xA280 + 0x1111 * first));
  return word;
}

/// One half of a pair, twice. An instruction on pairs picks that for free.
__device__ __forceinline__ std::uint32_t repeat_half(std::uint32_t pair, int half) {
  std::uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

}  // namespace nybl::hopper::ptx

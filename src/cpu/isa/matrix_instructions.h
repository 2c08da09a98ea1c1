// AMX, and AVX-512 BF16 and FP16, each named after its instruction. tests/cpu/matrix_model.h models
// them. GCC's own tile intrinsics do not tell it that they touch memory.
#pragma once

#include <cstdint>

#include "cpu/micro/vectors.h"

namespace nybl::cpu::micro {

NYBL_INLINE static void ldtilecfg(const void* config) {
  asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
}

NYBL_INLINE static void tilerelease() { asm volatile("tilerelease"); }

template <int kTile>
NYBL_INLINE static void tileloadd(const void* source, std::int64_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(source), "r"(stride), "i"(kTile) : "memory");
}

/// For data that should not push others out of the first-level cache.
template <int kTile>
NYBL_INLINE static void tileloaddt1(const void* source, std::int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(source), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
NYBL_INLINE static void tilestored(void* target, std::int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(target), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
NYBL_INLINE static void tilezero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kSums, int kRows, int kPanel>
NYBL_INLINE static void tdpbf16ps() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kRows), "i"(kPanel));
}

template <int kSums, int kRows, int kPanel>
NYBL_INLINE static void tdpbssd() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kRows), "i"(kPanel));
}

template <class Floats, class Words>
NYBL_INLINE static Floats vdpbf16ps(Floats sums, Words a, Words b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

/// Rounds to BF16, ties to even: first all of `low`, then all of `high`.
template <class Floats>
NYBL_INLINE static Floats vcvtne2ps2bf16(Floats high, Floats low) {
  Floats halves;
  asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(halves) : "v"(high), "v"(low));
  return halves;
}

template <class Halves>
NYBL_INLINE static Halves vsubph(Halves a, Halves b) {
  Halves difference;
  asm("vsubph %2, %1, %0" : "=v"(difference) : "v"(a), "v"(b));
  return difference;
}

template <class Halves>
NYBL_INLINE static Halves vmulph(Halves a, Halves b) {
  Halves product;
  asm("vmulph %2, %1, %0" : "=v"(product) : "v"(a), "v"(b));
  return product;
}

}  // namespace nybl::cpu::micro

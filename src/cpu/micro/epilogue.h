// From a slab's sums to its outputs.
#pragma once

#include <cstdint>

#include "cpu/micro/formats.h"

namespace nybl::cpu::micro {

static bool all_finite(const float* sums, int rows) {
  std::uint32_t largest = 0;
  for (int i = 0; i < rows * kSlabFeatures; ++i) {
    const std::uint32_t exponent = as<std::uint32_t>(sums[i]) & kInfinityBits;
    largest = exponent > largest ? exponent : largest;
  }
  return largest != kInfinityBits;
}

static void add_bias(const float* bias, int rows, float* __restrict sums) {
  for (int row = 0; row < rows; ++row, sums += kSlabFeatures) {
    for (int i = 0; i < kSlabFeatures; ++i) sums[i] += bias[i];
  }
}

static void scale_rows(const float* factors, int rows, float* __restrict sums) {
  for (int row = 0; row < rows; ++row, sums += kSlabFeatures) {
    for (int i = 0; i < kSlabFeatures; ++i) sums[i] *= factors[row];
  }
}

}  // namespace nybl::cpu::micro

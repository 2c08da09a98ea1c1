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

/// Unlike min and max instructions, this keeps a NaN.
template <class Floats>
NYBL_INLINE static Floats clamp(Floats value, float low, float high) {
  const Floats raised = value < low ? splat<Floats>(low) : value;
  return raised > high ? splat<Floats>(high) : raised;
}

/// e^x = 2^n·e^r with |r| ≤ ln(2)/2, to a few units in the last place. It is Inf from 88.4 on, and
/// never less than e^-87, which is as good as 0 next to the 1 in a sigmoid.
template <class Isa>
NYBL_INLINE static typename Isa::Floats exponential(typename Isa::Floats x) {
  using Floats = typename Isa::Floats;
  constexpr float kLog2E = 0x1.715476p0F;
  constexpr float kLn2High = 0x1.62E4p-1F;  // Short enough for its product with n to be exact.
  constexpr float kLn2Low = 0x1.7F7D1Cp-20F;
  constexpr float kRounder = 0x1.8p23F + 127;  // Leaves n's biased exponent in the low bits.
  x = clamp(x, -87, 89);
  const Floats rounded = x * kLog2E + kRounder;
  const Floats n = rounded - kRounder;
  const Floats r = x - n * kLn2High - n * kLn2Low;
  auto series = splat<Floats>(1.F / 5040);
  constexpr float kCoefficients[] = {1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1, 1};
  for (const float coefficient : kCoefficients) {
    series = Isa::fma(series, r, splat<Floats>(coefficient));
  }
  return series * as<Floats>(as<typename Isa::Words>(rounded) << kMantissaBits);
}

template <class Isa>
static void activate(const Activation& activation, const float* up, int rows,
                     float* __restrict gate) {
  using Floats = typename Isa::Floats;
  for (int i = 0; i < rows * kSlabFeatures; i += kLanes<Isa>) {
    const Floats g = clamp(load<Floats>(gate + i), -as<float>(kInfinityBits), activation.limit);
    const Floats u = clamp(load<Floats>(up + i), -activation.limit, activation.limit);
    store(gate + i,
          g / (1.F + exponential<Isa>(-activation.alpha * g)) * (u + activation.up_offset));
  }
}

}  // namespace nybl::cpu::micro

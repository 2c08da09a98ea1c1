// What `core::encode` gives, in a fifth of the instructions: float additions do the rounding.
#pragma once

#include <cmath>

#include "formats/mxfp4.h"
#include "formats/small_floats.h"

namespace nybl::hopper {

NYBL_HOST_DEVICE float saturate(float value) {
#ifdef __CUDA_ARCH__
  return __saturatef(value);
#else
  return std::fmin(std::fmax(value, 0.0F), 1.0F);
#endif
}

/// A word of codes, the first in its low nibble. `scale` is that of the values' block.
NYBL_HOST_DEVICE std::uint32_t encode_eight(const float (&values)[8], int scale) {
  constexpr float kUnits = 0x1p23F;  // Its last place is worth 1.
  const float half_inverse = core::float_of((254U - scale) << 23) / 2;
  std::uint32_t word = 0;
  for (int i = 7; i >= 0; --i) {
    // From 0 to 2 lie four codes, from there to 4 two, and from there to 6 one.
    float code = kUnits;
    for (int range = 0; range < 3; ++range) {
      const float part = saturate(fmaf(fabsf(values[i]), half_inverse, static_cast<float>(-range)));
      code = fmaf(part, static_cast<float>(4 >> range), code);
    }
    word = (word << 1 | core::bits_of(values[i]) >> 31) * 8 + core::bits_of(code);
  }
  return scale == core::kNanScale ? 0 : word - core::bits_of(kUnits) * 0x11111111U;
}

}  // namespace nybl::hopper

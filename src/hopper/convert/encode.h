// What `core::encode` gives, in a quarter of the instructions: a float addition does the rounding.
#pragma once

#include <cmath>

#include "formats/mxfp4.h"
#include "formats/small_floats.h"

namespace nybl::hopper {

/// A word of codes, the first in its low nibble. `scale` is that of the values' block.
NYBL_HOST_DEVICE std::uint32_t encode_eight(const float (&values)[8], int scale) {
  const float inverse = core::float_of((254U - scale) << 23);
  std::uint32_t word = 0;
  for (int i = 7; i >= 0; --i) {
    const float magnitude = fminf(fabsf(values[i]) * inverse, 6);
    const std::uint32_t binade = core::bits_of(fmaxf(magnitude, 1)) & core::kInfinityBits;
    // This sum's last place is half a binade, so its low bits count those: 0 to 4.
    const std::uint32_t sum = core::bits_of(magnitude + core::float_of(binade + (22U << 23)));
    const std::uint32_t code = (sum + (binade >> 22) + 2) & 7;
    word = word << 4 | (core::bits_of(values[i]) >> 28 & 8) | code;
  }
  return scale == core::kNanScale ? 0 : word;
}

}  // namespace nybl::hopper

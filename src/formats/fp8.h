// The FP8 format's rules. Each step is one IEEE operation, so every device gives the same bytes.
#pragma once

#include "formats/small_floats.h"

namespace nybl::core::fp8 {

inline constexpr float kLargest = 448;

NYBL_HOST_DEVICE float scale_for(const Range& block) {
  return block.is_finite ? block.largest() / kLargest : float_of(kNanBits);
}

/// The E8M0 byte of the least normal power of two that is at least `scale`; 0 for 0.
NYBL_HOST_DEVICE std::uint32_t power_for(float scale) {
  const std::uint32_t bits = bits_of(scale);
  return bits > kInfinityBits ? 255 : (bits + 0x7FFFFFU) >> 23;
}

NYBL_HOST_DEVICE std::uint32_t encode(float value, float scale) {
  return scale > 0 ? E4M3::narrow(value / scale) : 0;
}

NYBL_HOST_DEVICE float decode(std::uint32_t code, float scale) { return E4M3::widen(code) * scale; }

}  // namespace nybl::core::fp8

// The NVFP4 format's rules. Each step is one IEEE operation, so every device gives the same bytes.
#pragma once

#include "formats/fp8.h"

namespace nybl::core::nvfp4 {

inline constexpr int kBlockElements = 16;
inline constexpr float kLargest = 6;

NYBL_HOST_DEVICE float global_scale_for(const Range& matrix) {
  return matrix.largest() / (kLargest * fp8::kLargest);
}

/// An E4M3 byte.
NYBL_HOST_DEVICE std::uint32_t scale_for(const Range& block, float global_scale) {
  return block.is_finite ? fp8::encode(block.largest() / kLargest, global_scale) : E4M3::kNan;
}

NYBL_HOST_DEVICE std::uint32_t encode(float value, float scale, float global_scale) {
  const float step = scale * global_scale;
  return step > 0 ? E2M1::narrow(value / step) : 0;
}

/// The first product is exact.
NYBL_HOST_DEVICE float decode(std::uint32_t code, float scale, float global_scale) {
  return E2M1::widen(code) * scale * global_scale;
}

}  // namespace nybl::core::nvfp4

// The INT4 format's rules. Each step is one IEEE operation, so every device gives the same bytes.
#pragma once

#include <cmath>

#include "formats/small_floats.h"

namespace nybl::core::int4 {

inline constexpr int kSymmetricZero = 8;
/// The bits of a zero point that count. With no more, 128 + zero is a BF16.
inline constexpr int kZeroMask = 0x7F;

/// The bits of a BF16 or FP16.
NYBL_HOST_DEVICE std::uint32_t scale_for(const Range& group, const Scaling& scaling) {
  const float span = scaling.has_zeros ? group.high - group.low : 2 * group.largest();
  const float scale = group.is_finite ? span / 15 : float_of(kNanBits);
  return scaling.dtype == DType::bf16 ? Bf16::narrow(scale) : F16::narrow(scale);
}

NYBL_HOST_DEVICE std::uint32_t encode(float value, float scale, int zero) {
  const float code = (scale > 0 ? std::rint(value / scale) : 0) + static_cast<float>(zero);
  return static_cast<std::uint32_t>(code < 0 ? 0 : code > 15 ? 15 : code);
}

NYBL_HOST_DEVICE std::uint32_t zero_for(const Range& group, float scale) {
  return encode(-group.low, scale, 0);
}

/// The product is exact in FP32, so it is rounded once.
NYBL_HOST_DEVICE float decode(std::uint32_t code, float scale, int zero, DType scale_type) {
  const float value = static_cast<float>(static_cast<int>(code) - zero) * scale;
  return scale_type == DType::bf16 ? Bf16::widen(Bf16::narrow(value, false))
                                   : F16::widen(F16::narrow(value, false));
}

}  // namespace nybl::core::int4

// The MXFP4 format's rules, in integer arithmetic so that every device gives the same bytes.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "nybl/quantize.h"

namespace nybl::core {

inline constexpr int kBlockElements = 32;
inline constexpr int kBlockBytes = kBlockElements / 2;
inline constexpr int kScaleBias = 127;
inline constexpr int kNanScale = 255;

/// Each rule doubles the scale from some significand on, so it is a carry into the exponent.
NYBL_HOST_DEVICE constexpr std::uint32_t carry_of(Rounding rounding) {
  return rounding == Rounding::even    ? 0x200000U
         : rounding == Rounding::rceil ? 0x3FFFFFU
         : rounding == Rounding::ceil  ? 0x7FFFFFU
                                       : 0U;
}

/// The scale byte for a block whose largest magnitude has these FP32 bits.
NYBL_HOST_DEVICE constexpr int scale_for(std::uint32_t max_bits, Rounding rounding) {
  if (max_bits >= 0x7F800000U) return kNanScale;
  const int scale = static_cast<int>((max_bits + carry_of(rounding)) >> 23) - 2;
  return scale < 0 ? 0 : scale;
}

/// The code nearest to the FP32 value with these bits, ties to even. A NaN block's codes are 0.
NYBL_HOST_DEVICE constexpr std::uint32_t encode(std::uint32_t bits, int scale) {
  if (scale == kNanScale) return 0;
  const int exponent = static_cast<int>(bits >> 23 & 0xFF);
  const std::uint32_t significand = (bits & 0x7FFFFFU) | (exponent != 0 ? 0x800000U : 0U);
  // The magnitude over the scale, in units of 2^-23. Lost bits stick, so that ties stay exact.
  const int up = (exponent != 0 ? exponent : 1) - scale;
  const int down = up < -24 ? 24 : -up;
  const std::uint32_t fixed =
      up >= 0 ? significand << (up > 3 ? 3 : up)
              : significand >> down | ((significand & ((1U << down) - 1)) != 0 ? 1U : 0U);
  constexpr std::uint32_t kQuarter = 1U << 21;
  const int code = int{fixed > kQuarter} + int{fixed >= 3 * kQuarter} + int{fixed > 5 * kQuarter} +
                   int{fixed >= 7 * kQuarter} + int{fixed > 10 * kQuarter} +
                   int{fixed >= 14 * kQuarter} + int{fixed > 20 * kQuarter};
  return (bits >> 28 & 8U) | static_cast<std::uint32_t>(code);
}

/// Where aiter's shuffle puts code byte `byte` of `row`, for rows of `row_bytes` bytes.
NYBL_HOST_DEVICE constexpr std::int64_t shuffled_code_offset(std::int64_t row, std::int64_t byte,
                                                             std::int64_t row_bytes) {
  return row / 16 * 16 * row_bytes + byte / 16 * 256 + row % 16 * 16 + byte % 16;
}

/// Where aiter's shuffle puts the scale of `block` of `row`, for rows of `row_blocks` scales.
NYBL_HOST_DEVICE constexpr std::int64_t shuffled_scale_offset(std::int64_t row, std::int64_t block,
                                                              std::int64_t row_blocks) {
  return row / 32 * 32 * row_blocks + block / 8 * 256 + block % 4 * 64 + row % 16 * 4 +
         block / 4 % 2 * 2 + row / 16 % 2;
}

}  // namespace nybl::core

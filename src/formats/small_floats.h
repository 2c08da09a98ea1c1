// Floats narrower than FP32, converted alike on the host and on a GPU.
#pragma once

#include <bit>
#include <cstdint>

#include "core/arithmetic.h"

namespace nybl::core {

NYBL_HOST_DEVICE std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
NYBL_HOST_DEVICE float float_of(std::uint32_t bits) { return std::bit_cast<float>(bits); }

inline constexpr std::uint32_t kInfinityBits = 0x7F800000U, kNanBits = 0x7FC00000U;

/// Codes of a greater magnitude than `kLargest` are not finite; the first is infinite, or NaN.
template <int kExponentBits, int kFractionBits, std::uint32_t kLargest, bool kHasInfinity>
struct SmallFloat {
  static constexpr std::uint32_t kSign = 1U << (kExponentBits + kFractionBits);
  static constexpr std::uint32_t kNan = kSign - 1;

  static NYBL_HOST_DEVICE float widen(std::uint32_t code) {
    const std::uint32_t magnitude = code & (kSign - 1);
    std::uint32_t bits = (magnitude << kDropped) + kRebias;
    if (kRebias != 0 && magnitude >> kFractionBits == 0) {
      bits = bits_of(float_of(kSubnormalUnits + magnitude) - float_of(kSubnormalUnits));
    }
    if (magnitude > kLargest) {
      bits = kHasInfinity && magnitude == kLargest + 1 ? kInfinityBits : kNanBits;
    }
    return float_of(bits | ((code & kSign) != 0 ? 1U << 31 : 0U));
  }

  /// The nearest code, ties to the even one. Beyond the range it is the largest, or infinite.
  static NYBL_HOST_DEVICE std::uint32_t narrow(float value, bool saturates = true) {
    const std::uint32_t bits = bits_of(value) & ~(1U << 31);
    if (bits > kInfinityBits) return kNan;
    std::uint32_t code =
        (bits - kRebias + (1U << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
    if (kRebias != 0 && bits < kRebias + (1U << 23)) {
      code = bits_of(float_of(bits) + float_of(kSubnormalUnits)) - kSubnormalUnits;
    }
    const std::uint32_t limit = saturates ? kLargest : kLargest + 1;
    return (code < limit ? code : limit) | (bits != bits_of(value) ? kSign : 0U);
  }

 private:
  static constexpr int kDropped = 23 - kFractionBits;
  static constexpr std::uint32_t kRebias = (128U - (1U << (kExponentBits - 1))) << 23;
  /// The FP32 whose last bit is worth the smallest subnormal, so that adding it rounds.
  static constexpr std::uint32_t kSubnormalUnits = kRebias + ((kDropped + 1U) << 23);
};

using E2M1 = SmallFloat<2, 1, 0x7, false>;
using E4M3 = SmallFloat<4, 3, 0x7E, false>;
using F16 = SmallFloat<5, 10, 0x7BFF, true>;
using Bf16 = SmallFloat<8, 7, 0x7F7F, true>;

NYBL_HOST_DEVICE float widen_e8m0(std::uint32_t byte) {
  return float_of(byte == 255 ? kNanBits : byte == 0 ? 1U << 22 : byte << 23);
}

/// The extremes of some finite values and 0.
struct Range {
  float low = 0;
  float high = 0;
  bool is_finite = true;  ///< Whether no value had to be left out.

  NYBL_HOST_DEVICE void add(float value) {
    if ((bits_of(value) & kInfinityBits) == kInfinityBits) {
      is_finite = false;
      return;
    }
    low = value < low ? value : low;
    high = value > high ? value : high;
  }

  NYBL_HOST_DEVICE float largest() const { return -low > high ? -low : high; }
};

}  // namespace nybl::core

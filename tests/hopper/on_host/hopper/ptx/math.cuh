// Stands in for src/hopper/ptx/math.cuh.
#pragma once

#include <functional>

#include "formats/small_floats.h"

namespace nybl::hopper::ptx {

/// Where the decoders use them, the operation is exact in FP32, so this rounds once.
template <class Half, class Operation>
std::uint32_t on_pairs(std::uint32_t a, std::uint32_t b) {
  const auto one = [&](int shift) {
    return Half::narrow(Operation{}(Half::widen(a >> shift), Half::widen(b >> shift)), false);
  };
  return one(0) | one(16) << 16;
}

inline constexpr auto mul_bf16x2 = on_pairs<core::Bf16, std::multiplies<>>;
inline constexpr auto sub_bf16x2 = on_pairs<core::Bf16, std::minus<>>;
inline constexpr auto mul_f16x2 = on_pairs<core::F16, std::multiplies<>>;
inline constexpr auto sub_f16x2 = on_pairs<core::F16, std::minus<>>;

inline float cvt_f32_f16(std::uint16_t bits) { return core::F16::widen(bits); }

inline std::uint32_t and_or(std::uint32_t value, std::uint32_t mask, std::uint32_t fill) {
  return (value & mask) | fill;
}

inline std::uint32_t widen_signed_bytes(std::uint32_t word, int first) {
  const std::uint32_t pair = word >> 8 * first & 0x00FF00FFU;
  return pair | (pair & 0x00800080U) * 0x1FE;
}

inline std::uint32_t repeat_half(std::uint32_t pair, int half) {
  return (pair >> 16 * half & 0xFFFF) * 0x10001U;
}

inline void pin(std::uint32_t&) {}

}  // namespace nybl::hopper::ptx

// Number formats, without branches. `Words` is one 32-bit word or a vector of them.
#pragma once

#include <cstdint>

#include "cpu/micro/vectors.h"

namespace nybl::cpu::micro {

static constexpr std::uint32_t kSignBit = 0x80000000U;
static constexpr std::uint32_t kInfinityBits = 0x7F800000U;
static constexpr std::uint32_t kNanBits = 0x7FC00000U;
static constexpr int kMantissaBits = 23;

/// The value of the code in the low four bits.
template <class Floats, class Words>
NYBL_INLINE static Floats code_value(Words code) {
  constexpr std::uint32_t kHalf = 0x3F000000U;
  const Words magnitude = code & 7U;
  const Words bits = magnitude < 2U ? -magnitude & kHalf : (magnitude << 22) + kHalf;
  return as<Floats>(bits | (code << 28 & kSignBit));
}

template <class Floats, class Words>
NYBL_INLINE static Floats scale_value(Words byte) {
  // Bytes 0 and 255 both need the top mantissa bit: it makes one 2^-127 and the other NaN.
  const Words bits = byte << kMantissaBits;
  return as<Floats>(byte - 1U >= 254U ? bits | 0x400000U : bits);
}

/// Four times the scale. That is Inf just where some code would decode to Inf or NaN.
template <class Floats, class Words>
NYBL_INLINE static Floats quadrupled_scale(Words byte) {
  const Words exponent = byte + 2U;
  const auto top = splat<Words>(255U);
  return as<Floats>((exponent < top ? exponent : top) << kMantissaBits);
}

/// The value of the FP16 number in the low 16 bits.
template <class Floats, class Words>
NYBL_INLINE static Floats f16_value(Words half) {
  constexpr std::uint32_t kRebias = (127U - 15U) << kMantissaBits;
  const Words magnitude = half & 0x7FFFU;
  const Words normal = (magnitude << 13) + kRebias;
  const auto subnormal = as<Words>(as<Floats>(normal + (1U << kMantissaBits)) - 0x1p-14F);
  const Words finite = magnitude < 0x400U ? subnormal : normal;
  const Words bits = magnitude >= 0x7C00U ? normal + kRebias : finite;
  return as<Floats>(bits | (half << 16 & kSignBit));
}

/// The value of the E4M3 number in the low 8 bits.
template <class Floats, class Words>
NYBL_INLINE static Floats e4m3_value(Words byte) {
  const Words magnitude = byte & 0x7FU;
  const Words normal = (magnitude << 20) + ((127U - 7U) << kMantissaBits);
  const auto subnormal = as<Words>(as<Floats>(normal + (1U << kMantissaBits)) - 0x1p-6F);
  const Words finite = (byte & 0x78U) == 0U ? subnormal : normal;
  return as<Floats>((magnitude == 0x7FU ? ~Words{} : finite) | (byte << 24 & kSignBit));
}

NYBL_INLINE static std::uint16_t to_bf16(float value) {
  const auto bits = as<std::uint32_t>(value);
  const std::uint32_t rounded = bits + 0x7FFFU + (bits >> 16 & 1U);
  return ((bits & ~kSignBit) > kInfinityBits ? kNanBits : rounded) >> 16;
}

NYBL_INLINE static std::uint16_t to_f16(float value) {
  const auto bits = as<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & ~kSignBit;
  const std::uint32_t normal =
      (magnitude - ((127U - 15U) << kMantissaBits) + 0xFFFU + (magnitude >> 13 & 1U)) >> 13;
  // Next to 0.5, floats are spaced as FP16's subnormals are, so the addition rounds.
  const std::uint32_t subnormal =
      as<std::uint32_t>(as<float>(magnitude) + 0.5F) - as<std::uint32_t>(0.5F);
  const std::uint32_t finite = magnitude < as<std::uint32_t>(0x1p-14F) ? subnormal : normal;
  const std::uint32_t special = magnitude > kInfinityBits ? 0x7E00U : 0x7C00U;
  return (magnitude >= as<std::uint32_t>(0x1p16F) ? special : finite) | (bits >> 16 & 0x8000U);
}

using Bytes16 [[gnu::vector_size(16)]] = std::uint8_t;

/// A table for byte shuffles, in every 16 bytes of a vector.
template <class Words>
NYBL_INLINE static Words repeated(Bytes16 table) {
  using Quad [[gnu::vector_size(16)]] = std::uint32_t;
  Words words{};
  NYBL_UNROLL
  for (unsigned lane = 0; lane < sizeof(Words) / kWordBytes; ++lane) {
    words[lane] = as<Quad>(table)[lane % 4];
  }
  return words;
}

/// The first halves of four words, then their second halves, so that `Isa::interleave` gives each
/// word its own.
template <class Isa, class Words>
NYBL_INLINE static Words by_halves(Words words) {
  constexpr Bytes16 kOrder = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  return Isa::shuffle(words, repeated<Words>(kOrder));
}

template <class Floats, class Words>
NYBL_INLINE static Floats bf16_value(Words pairs, int index) {
  return as<Floats>(index == 0 ? pairs << 16 : pairs & 0xFFFF0000U);
}

/// Two E4M3 bytes of each word, as BF16. `Isa` has x86's `shuffle` and `interleave` of bytes.
template <class Isa, class Words>
NYBL_INLINE static Words e4m3_pairs(Words words, int pair) {
  constexpr Bytes16 kHigh = {0x3C, 0x3D, 0x3E, 0x3F, 0x40, 0x41, 0x42, 0x43,
                             0xBC, 0xBD, 0xBE, 0xBF, 0xC0, 0xC1, 0xC2, 0xC3};
  // The bits in which NaN, zero and the subnormals differ from that rule.
  constexpr Bytes16 kLowFlips = {0, 0, 0x10, 0xA0, 0xF0, 0x40, 0x70, 0x20, 0x10};
  constexpr Bytes16 kHighFlips = {0x3C, 0x3C, 7, 7, 7};
  using Bytes = typename Isa::Bytes;
  const auto look_up = [](Bytes16 table, Words indices) {
    return Isa::shuffle(repeated<Words>(table), indices);
  };
  const Words bytes = by_halves<Isa>(words);
  // Other magnitudes set the top bit, which selects no flips.
  const auto special = as<Words>(((as<Bytes>(bytes) + 1) & 0x7F) + 0x70);
  return Isa::interleave((bytes << 4 & 0xF0F0F0F0U) ^ look_up(kLowFlips, special),
                         look_up(kHigh, bytes >> 4 & 0x0F0F0F0FU) ^ look_up(kHighFlips, special),
                         pair);
}

/// Twice each code's value, plus `offset`.
template <class Words>
NYBL_INLINE static Words doubled_code_table(int offset) {
  using Bytes [[gnu::vector_size(16)]] = std::int8_t;
  return repeated<Words>(
      as<Bytes16>(Bytes{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12} +
                  static_cast<std::int8_t>(offset)));
}

/// Twice the value of each code in a vector of bytes, for want of a byte shuffle.
template <class Bytes>
NYBL_INLINE static Bytes doubled_codes(Bytes codes) {
  const Bytes low = codes & 7;
  const Bytes magnitude = low + ((low > 4) & (low - 4)) + ((low == 7) & 2);
  return codes > 7 ? -magnitude : magnitude;
}

}  // namespace nybl::cpu::micro

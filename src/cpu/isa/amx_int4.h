// INT4 weights with FP16 scales, as two BF16 terms: a weight's leading 8 bits, and its last 3.
// Every processor with AMX multiplies FP16, which rounds 32 weights at once as their format does.
#pragma once

#include <cstdint>

#include "cpu/micro/bf16_formats.h"
#include "cpu/micro/int4_group.h"

namespace nybl::cpu::micro::bf16 {
namespace {

/// The FP16 bits of a power of two.
constexpr std::uint16_t f16_power(int exponent) { return (15 + exponent) << 10; }

/// Each code less its zero, in FP16 and times 2^kExponent.
template <int kExponent>
class F16Steps {
 public:
  F16Steps() = default;
  NYBL_INLINE explicit F16Steps(Halves zeros)
      : zeros_{zeros + unit(0),
               vsubph(zeros + unit(0), vsubph(Halves{} + unit(0), Halves{} + unit(1)))} {}

  NYBL_INLINE Halves operator()(Words line, int pair) const {
    const int nibble = pair % 2;
    const Words codes = line >> pair % 4 / 2 * 8 & 0x000F000FU << 4 * nibble;
    return vsubph(as<Halves>(codes | unit(nibble) * 0x10001U), zeros_[nibble]);
  }

 private:
  /// The number in whose mantissa this nibble counts steps.
  static constexpr std::uint16_t unit(int nibble) { return f16_power(kExponent + 10 - 4 * nibble); }

  Halves zeros_[2];
};

/// Each word's low half, twice.
NYBL_INLINE Halves in_both_halves(Words words) {
  return as<Halves>(Vectors::shuffle(words, twice(0)));
}

/// Moves FP16's exponent and mantissa to where BF16 has them, and fills the rest with the sign.
NYBL_INLINE Halves shift_to_bf16(Halves values) {
  using Signed [[gnu::vector_size(kLineBytes)]] = std::int16_t;
  return as<Halves>(as<Signed>(values) >> 3);
}

NYBL_INLINE Words f16_term(Halves values, Halves leading, int term) {
  // By the last bits: how far they lie below the weight's power of two, as BF16 bits.
  constexpr std::uint16_t kDrops[] = {0xFFFF, 0x500, 0x480, 0x440, 0x400, 0x3E0, 0x3C0, 0x3A0};
  Halves drops{};
  NYBL_UNROLL
  for (int i = 0; i < kBlockElements; ++i) drops[i] = kDrops[i % 8];
  return as<Words>(term == 0 ? leading
                             : lower(leading & 0xFF80, look_up(drops, as<Words>(values))));
}

/// Scales that could overflow FP16 give NaN.
struct Int4WithAnyF16Scales : Decoder<4> {
  static constexpr int kTerms = 2;

  struct Group {
    F16Steps<0> steps;
    Halves scales;  ///< Subnormal ones are lifted, so that no product is subnormal.
    Halves rebias;  ///< From a product's exponent to that of its weight in BF16.
  };

  static Group group(const Slab& w, int panel, int index) {
    const Halves scales = in_both_halves(load_int4_scales<Vectors>(w, panel, index));
    const auto is_subnormal = (scales & 0x7FFF) < f16_power(-14);
    const auto is_large = (scales & 0x7FFF) > f16_power(9);
    const Halves lifted = is_subnormal ? vmulph(scales, Halves{} + f16_power(10)) : scales;
    const Halves rebias = is_subnormal ? Halves{} + (127 - 25) : Halves{} + (127 - 15);
    return {F16Steps<0>(in_both_halves(load_int4_zeros<Vectors>(w, panel, index))),
            is_large ? ~Halves{} : lifted, (is_large ? Halves{} + (255 - 31) : rebias) << 7};
  }

  template <int kPanels>
  static void prepare(const Slab& w, int first, Group (*__restrict out)[kPanels]) {
    for_groups<kPanels>(
        w, first, [&](int i, int panel) { out[i % kGroupsAtOnce][panel] = group(w, panel, i); });
  }

  static Words pair(Words line, const Group& group, int pair, int term) {
    const Halves values = vmulph(group.steps(line, pair), group.scales);
    const Halves rebiased = (shift_to_bf16(values) & 0x8FFF) + group.rebias;
    return f16_term(values, (values & 0x7FFF) == 0 ? Halves{} : rebiased, term);
  }
};

/// Saves two instructions for weights below 1. Their BF16 exponent is 011, then the FP16 exponent
/// of 2^16 times them. That of an eighth of a step starts with 011 too, or 000 where both are zero.
struct Int4WithF16Scales : Decoder<4> {
  using Fallback = Int4WithAnyF16Scales;
  static constexpr int kTerms = 2;

  struct Group {
    F16Steps<-3> eighths;
    Halves scales;  ///< Times 2^19.
  };

  /// Takes scales that are not zero and below 1/16 in magnitude, and zeros up to 15.
  template <int kPanels>
  static bool prepare(const Slab& w, int first, Group (*__restrict out)[kPanels]) {
    Words unusual{};
    for_groups<kPanels>(w, first, [&](int index, int panel) {
      const Halves scales = in_both_halves(load_int4_scales<Vectors>(w, panel, index));
      const Halves zeros = in_both_halves(load_int4_zeros<Vectors>(w, panel, index));
      const Halves magnitudes = scales & 0x7FFF;
      unusual |= as<Words>((magnitudes == 0) | (magnitudes >= f16_power(-4)) | (zeros > 15));
      out[index % kGroupsAtOnce][panel] = {
          F16Steps<-3>(zeros),
          vmulph(vmulph(scales, Halves{} + f16_power(10)), Halves{} + f16_power(9))};
    });
    return !any(unusual);
  }

  static Words pair(Words line, const Group& group, int pair, int term) {
    const Halves eighths = group.eighths(line, pair);
    const Halves values = vmulph(eighths, group.scales);
    return f16_term(values, select_bits(0x7000, eighths, shift_to_bf16(values)), term);
  }
};

}  // namespace
}  // namespace nybl::cpu::micro::bf16

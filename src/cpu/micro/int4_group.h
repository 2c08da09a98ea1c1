// INT4 weights, rounded to the type of their scales in four steps for each vector.
#pragma once

#include <cstdint>

#include "cpu/micro/formats.h"
#include "formats/int4.h"

namespace nybl::cpu::micro {

/// In the low half of each word.
template <class Isa>
NYBL_INLINE static typename Isa::Words load_int4_scales(const Slab& w, int vector, int index) {
  return load_words<Isa>(w.scales, vector, index / 2) >> index % 2 * 16;
}

template <class Isa>
NYBL_INLINE static typename Isa::Words load_int4_zeros(const Slab& w, int vector, int index) {
  using Words = typename Isa::Words;
  if (w.zeros.data == nullptr) return splat<Words>(std::uint32_t{core::int4::kSymmetricZero});
  return load_words<Isa>(w.zeros, vector, index / 4) >> index % 4 * 8 &
         std::uint32_t{core::int4::kZeroMask};
}

/// What a vector of features shares along one group of K.
template <class Isa>
class Int4Group {
 public:
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;

  Int4Group() = default;

  /// Scales that are subnormal in BF16, or that could overflow FP16, give NaN.
  NYBL_INLINE Int4Group(const Slab& w, int vector, int index) {
    const bool is_bf16 = w.scale_type == DType::bf16;
    const Words stored = load_int4_scales<Isa>(w, vector, index);
    const auto bits = is_bf16 ? stored << 16 : as<Words>(f16_value<Floats>(stored));
    const Words magnitude = bits & ~kSignBit;
    constexpr std::uint32_t kLeast = 1U << kMantissaBits;
    constexpr std::uint32_t kLargest = (127U + 9U) << kMantissaBits;
    const auto scale = as<Floats>(
        magnitude - kLeast > kLargest - kLeast ? (magnitude == 0U ? bits : ~Words{}) : bits);
    minus_lifted_ = scale * (is_bf16 ? -0x1p16F : -0x1p13F);
    lifted_and_plain_ = scale - minus_lifted_;

    const Words zero = load_int4_zeros<Isa>(w, vector, index);
    NYBL_UNROLL
    for (int place = 0; place < 4; ++place) {
      zeros_[place] = as<Floats>(zero << 4 * place | exponent(place));
    }
  }

  /// The weight of code `index` of each word. Adding a lifted copy of a product rounds it to the
  /// bits of the scale's type, ties to even, and taking the copy away again is exact.
  NYBL_INLINE Floats value(Words words, int index) const {
    const int place = index % 4;
    Words half = words >> index / 4 * 16 | 0xFFFF0000U;
    // AVX-512 joins these two steps. The others share the first among four codes.
    if constexpr (sizeof(Words) < kLineBytes) half = in_register(half);
    const Floats steps = as<Floats>(half & (exponent(place) | 15U << 4 * place)) - zeros_[place];
    return Isa::fma(steps, minus_lifted_, steps * lifted_and_plain_);
  }

 private:
  /// Of a float in which this nibble of the mantissa counts ones.
  static constexpr std::uint32_t exponent(int place) {
    return (127U + kMantissaBits - 4 * place) << kMantissaBits;
  }

  Floats zeros_[4];
  Floats minus_lifted_;
  Floats lifted_and_plain_;
};

}  // namespace nybl::cpu::micro

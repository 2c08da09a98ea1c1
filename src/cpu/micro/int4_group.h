// INT4 weights, rounded to the type of their scales in four steps for each vector.
#pragma once

#include <cstdint>

#include "cpu/micro/formats.h"
#include "formats/int4.h"

namespace nybl::cpu::micro {

/// Two lines of scales and one of zeros hold so many groups.
static constexpr int kGroupsAtOnce = kWordBytes;

namespace {

/// Counts a slab's groups, which saves a division for each.
struct GroupPlace {
  GroupPlace() = default;
  NYBL_INLINE explicit GroupPlace(const Slab& w)
      : index(w.first_scale - 1), end(-w.blocks_passed) {}

  /// Moves on, and says whether `first` is new.
  NYBL_INLINE bool next(const Slab& w) {
    const bool is_start = end <= 0;
    ++index;
    end += w.scale_blocks;
    return is_start || offset() == 0;
  }

  NYBL_INLINE int offset() const { return index & (kGroupsAtOnce - 1); }
  NYBL_INLINE int first() const { return index - offset(); }

  /// The block after the `kGroupsAtOnce` groups from `first` on, or the slab's end.
  NYBL_INLINE int end_of_all(const Slab& w) const {
    const int last = end + (kGroupsAtOnce - 1 - offset()) * w.scale_blocks;
    return last < w.blocks ? last : w.blocks;
  }

  int index;
  int end;  ///< The block after the group's last, which may lie past the slab.
};

}  // namespace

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

/// Calls `body(index, vector)` for those of the groups from `first` on that a slab stores.
template <int kVectors, class Body>
NYBL_INLINE static void for_groups(const Slab& w, int first, const Body& body) {
  NYBL_UNROLL
  for (int i = 0; i < kGroupsAtOnce; ++i) {
    // The mask changes nothing, but lets the compiler know the shifts.
    const int index = (first & 0x7FFFFFFC) + i;
    if (index >= 2 * w.scale_lines) return;
    _Pragma("GCC unroll 1") for (int vector = 0; vector < kVectors; ++vector) body(index, vector);
  }
}

/// What a vector of features shares along one group of K.
template <class Isa>
class Int4Group {
 public:
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;

  /// For the groups from `first` on. `out` must hold the previous ones, whose zeros may stay.
  template <int kVectors>
  NYBL_INLINE static void prepare(const Slab& w, int first, Int4Group (*__restrict out)[kVectors]) {
    for_groups<kVectors>(w, first, [&](int index, int v) {
      out[index % kGroupsAtOnce][v].set_scales(load_int4_scales<Isa>(w, v, index), w.scale_type);
    });
    if (first != 0 && w.zeros.data == nullptr) return;
    for_groups<kVectors>(w, first, [&](int index, int v) {
      out[index % kGroupsAtOnce][v].set_zeros(load_int4_zeros<Isa>(w, v, index));
    });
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
  /// Scales that could overflow FP16 give NaN. In BF16, the lifted products overflow first.
  NYBL_INLINE void set_scales(Words stored, DType type) {
    auto scale = as<Floats>(stored << 16);
    minus_lifted_ = scale * -0x1p16F;
    if (type == DType::f16) {
      constexpr int kLargest = (15 + 9) << 10;
      const auto magnitude = as<typename Isa::Ints>(stored & 0x7FFFU);
      scale = magnitude > kLargest ? as<Floats>(~Words{}) : f16_value<Floats>(stored);
      minus_lifted_ = scale * -0x1p13F;
    }
    lifted_and_plain_ = scale - minus_lifted_;
  }

  NYBL_INLINE void set_zeros(Words zeros) {
    const auto values = __builtin_convertvector(as<typename Isa::Ints>(zeros), Floats);
    NYBL_UNROLL
    for (int place = 0; place < 4; ++place) zeros_[place] = values + as<float>(exponent(place));
  }

  /// Of a float in which this nibble of the mantissa counts ones.
  static constexpr std::uint32_t exponent(int place) {
    return (127U + kMantissaBits - 4 * place) << kMantissaBits;
  }

  Floats zeros_[4];
  Floats minus_lifted_;
  Floats lifted_and_plain_;
};

}  // namespace nybl::cpu::micro

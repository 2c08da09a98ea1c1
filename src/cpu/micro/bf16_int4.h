// INT4 weights as pairs of BF16 numbers, each rounded to the type of its scale.
#pragma once

#include <cstdint>

#include "cpu/micro/bf16_formats.h"
#include "cpu/micro/int4_group.h"

namespace nybl::cpu::micro::bf16 {
namespace {

struct Int4Groups : Decoder<4> {
  static constexpr bool kKeepsCommon = true;

  template <class Strip>
  NYBL_INLINE static void prefetch(const Slab& w, int block) {
    if (starts_scale(w, block)) prefetch_int4_scales<Strip>(w, scale_index(w, block));
  }

  static int end_of_run(const Slab& w, int block) { return end_of_scale(w, block); }
};

/// One exact multiply-add makes a weight of a code, and the conversion rounds it. That joins two
/// vectors end to end, so each holds the pairs of half the features. Subnormal scales give NaN.
struct Int4WithBf16Scales : Int4Groups {
  struct Common {
    Floats scales[2];
    Floats offsets[2];
  };

  static Common common(const Slab& w, int panel, int block) {
    const int index = scale_index(w, block);
    const Words bits = load_int4_scales<Vectors>(w, panel, index) << 16;
    const auto scale = as<Floats>(bits + bits - 1 < 0xFFFFFFU ? ~Words{} : bits);
    const auto zero = as<Vectors::Ints>(load_int4_zeros<Vectors>(w, panel, index));
    const Floats offset = __builtin_convertvector(-zero, Floats) * scale;
    return {{Vectors::permute(scale, kLane / 2), Vectors::permute(scale, kLane / 2 + 8)},
            {Vectors::permute(offset, kLane / 2), Vectors::permute(offset, kLane / 2 + 8)}};
  }

  static Words pair(Words line, const Common& group, int pair, int /*term*/) {
    constexpr Floats kCodes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const auto weights = [&](int half) {
      const auto codes = as<Words>(look_up(as<Halves>(line), kLane + 16 * half));
      return Vectors::fma(Vectors::permute(kCodes, codes >> pair % 4 * 4), group.scales[half],
                          group.offsets[half]);
    };
    return as<Words>(vcvtne2ps2bf16(weights(1), weights(0)));
  }
};

/// BF16 scales without zeros. A code less 8 is a power of two times 1, 1.25, 1.5 or 1.75, so a
/// feature's group has only four rounded significands, and a line of bytes holds those of a panel.
/// The first subtraction lowers a lifted code most of the way, and leaves the index of its byte in
/// the low six bits. The second takes that byte away.
struct SymmetricInt4 : Int4Groups {
  struct Common {
    Halves amounts;
    Words rests;
  };

  using Fallback = Int4WithBf16Scales;

  /// Whether a group's scales are all positive, normal and below 4.
  static bool takes(const Slab& w, int panels, int block) {
    const unsigned index = scale_index(w, block);
    Halves bits{};
    NYBL_UNROLL
    for (int panel = 0; panel < panels; ++panel) {
      bits |= as<Halves>(load_words<Vectors>(w.scales, panel, static_cast<int>(index / 2))) - 0x80;
    }
    return !any(as<Words>(bits) & 0xC000U << index % 2 * 16);
  }

  static Common common(const Slab& w, int panel, int block) {
    const unsigned index = scale_index(w, block);
    const Words twins =
        Vectors::shuffle(load_words<Vectors>(w.scales, panel, static_cast<int>(index / 2)),
                         twice(static_cast<int>(index % 2)));
    const auto scale = as<Floats>(twins << 16);
    // Byte i is the low one of significand i times the scale, rounded as in `Int4Group`.
    auto products = as<__m512i>(four_times(twins));
    NYBL_UNROLL
    for (int i = 1; i < 4; ++i) {
      const float significand = 1 + static_cast<float>(i) / 4;
      const Floats product = Vectors::fma(scale, splat<Floats>(significand * -0x1p16F),
                                          scale * (significand * (0x1p16F + 1)));
      products = _mm512_mask_shuffle_epi8(products, 0x1111111111111111U << i, as<__m512i>(product),
                                          as<__m512i>(byte_of_each_word(2)));
    }
    // A product's bits exceed the scale's by at most 110, so each rest is from 19 to 255.
    const auto lifted = as<Halves>(((252U << 7) - 192 - 4 * kLane) * 0x10001U);
    const Halves amounts = lifted - (as<Halves>(twins) & 0xFFC0);
    using Bytes = Vectors::Bytes;
    return {amounts, as<Words>(as<Bytes>(splat<Words>(0x03020100U)) -
                               as<Bytes>(four_times(as<Words>(amounts))) - as<Bytes>(products))};
  }

  static Words pair(Words line, const Common& group, int pair, int /*term*/) {
    // The power of two times 2^125, plus the number of the significand.
    constexpr std::uint16_t kCodes[] = {0xFF80, 0xFF03, 0xFF02, 0xFF01, 0xFF00, 0xFE82,
                                        0xFE80, 0xFE00, 0,      0x7E00, 0x7E80, 0x7E82,
                                        0x7F00, 0x7F01, 0x7F02, 0x7F03};
    const Halves near = lower(lifted_codes(kCodes, line, pair % 4), group.amounts);
    return as<Words>(
        lower(near, as<Halves>(look_up_bytes(group.rests, as<Words>(near), 0x5555555555555555U))));
  }
};

struct Int4WithF16Scales : Int4Groups {
  static constexpr int kTerms = 2;

  static Int4Group<Vectors> common(Slab w, int panel, int block) {
    w.scale_type = DType::f16;  // Known at compile time.
    return {w, panel, scale_index(w, block)};
  }

  static Words pair(Words line, const Int4Group<Vectors>& group, int pair, int term) {
    return term_of(group.value(line, pair % 4), group.value(line, pair % 4 + 4), term);
  }
};

}  // namespace
}  // namespace nybl::cpu::micro::bf16

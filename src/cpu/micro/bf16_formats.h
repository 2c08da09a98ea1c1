// Operands as pairs of BF16 numbers, for the instructions that multiply those. A word is a pair,
// and a vector a line. A wider float is the exact sum of two or three BF16 terms.
//
// These instructions read and write subnormals as zeros. A gain lifts activations, MXFP4 weights
// and sums clear of that. What it overflows, and a subnormal BF16 weight, leave sums that are not
// finite, which the driver then takes from the FP32 product.
#pragma once

#include <cstdint>

#include "cpu/isa/avx512_vectors.h"
#include "cpu/micro/formats.h"
#include "cpu/micro/int4_group.h"
#include "cpu/micro/strips.h"

namespace nybl::cpu::micro::bf16 {

using Vectors = Avx512Vectors;
using Floats = Vectors::Floats;
using Words = Vectors::Words;
using Halves [[gnu::vector_size(kLineBytes)]] = std::uint16_t;

static constexpr int kPairs = kBlockElements / 2;
static constexpr Words kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

/// The gain of a sum. MXFP4 weights take a factor of 4 of it, and activations the rest.
static constexpr float kGain = 0x1p32F;

/// Each word's first or second half, twice.
NYBL_INLINE static Words twice(int half) {
  constexpr Bytes16 kFirst = {0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13};
  return repeated<Words>(kFirst) + half * 0x02020202U;
}

/// Truncates both to BF16, and leaves in them what that lost.
NYBL_INLINE static Words take_term(Floats& first, Floats& second) {
  const auto pair = as<Words>(_mm512_mask_shuffle_epi8(as<__m512i>(second), 0x3333333333333333U,
                                                       as<__m512i>(first), as<__m512i>(twice(1))));
  first -= as<Floats>(as<Words>(first) & 0xFFFF0000U);
  second -= as<Floats>(as<Words>(second) & 0xFFFF0000U);
  return pair;
}

NYBL_INLINE static Words term_of(Floats first, Floats second, int term) {
  const Words leading = take_term(first, second);
  return term == 0 ? leading : take_term(first, second);
}

NYBL_INLINE static Halves look_up(Halves table, Words indices) {
  return as<Halves>(_mm512_permutexvar_epi16(as<__m512i>(indices), as<__m512i>(table)));
}

/// Codes j and j + 4 of each word, times 2^125. A subtraction from the exponent brings them down.
NYBL_INLINE static Halves lifted_codes(Words line, int j) {
  constexpr Halves kValues = {0, 0x7D80, 0x7E00, 0x7E40, 0x7E80, 0x7EC0, 0x7F00, 0x7F40,
                              0, 0xFD80, 0xFE00, 0xFE40, 0xFE80, 0xFEC0, 0xFF00, 0xFF40,
                              0, 0x7D80, 0x7E00, 0x7E40, 0x7E80, 0x7EC0, 0x7F00, 0x7F40,
                              0, 0xFD80, 0xFE00, 0xFE40, 0xFE80, 0xFEC0, 0xFF00, 0xFF40};
  return look_up(kValues, line >> j * 4);
}

/// It saturates, so zeros stay.
NYBL_INLINE static Halves lower(Halves values, Halves amounts) {
  return as<Halves>(_mm512_subs_epu16(as<__m512i>(values), as<__m512i>(amounts)));
}

namespace {

/// A format decodes one block of one panel, which it stores in `kLines` lines. `common` reads what
/// the blocks up to `end_of_run` share, and `pair` needs its number only up to `kPeriod`.
template <int kBits>
struct Decoder {
  static constexpr int kLines = kBits;
  static constexpr int kTerms = 1;
  static constexpr int kPeriod = kPairs / kLines;
  static constexpr bool kScalesSums = false;

  template <class Strip>
  NYBL_INLINE static void prefetch(const Slab& /*w*/, int /*block*/) {}
  static Words common(const Slab& /*w*/, int /*panel*/, int /*block*/) { return Words{}; }
  static int end_of_run(const Slab& /*w*/, int block) { return block + 1; }
};

struct Bf16Weights : Decoder<16> {
  static Words pair(Words line, Words /*common*/, int /*pair*/, int /*term*/) {
    const auto values = as<Halves>(line);
    return as<Words>(values + values - 1 < 0xFF ? ~Halves{} : values);
  }
};

struct F16Weights : Decoder<16> {
  static constexpr int kTerms = 2;

  static Words pair(Words line, Words /*common*/, int /*pair*/, int term) {
    return term_of(f16_value<Floats>(line), f16_value<Floats>(line >> 16), term);
  }
};

struct Fp8Weights : Decoder<8> {
  static constexpr bool kScalesSums = true;

  static int end_of_run(const Slab& w, int block) {
    const int end = end_of_scale(w, block);
    const int longest = (block / kFp8SumBlocks + 1) * kFp8SumBlocks;
    return end < longest ? end : longest;
  }

  static Words pair(Words line, Words /*common*/, int pair, int /*term*/) {
    return e4m3_pairs<Vectors>(line, pair % 2);
  }
};

struct Mxfp4Weights : Decoder<4> {
  static constexpr int kPeriod = kPairs;
  static constexpr std::uint16_t kLargestScale = 250;

  template <class Strip>
  NYBL_INLINE static void prefetch(const Slab& w, int block) {
    prefetch_scales<Strip>(w, block);
  }

  /// The scale byte, in the exponent of both halves.
  static Words common(const Slab& w, int panel, int block) {
    const Words scale = load_scale_bytes<Vectors>(w, panel, block);
    return scale << 7 | scale << kMantissaBits;
  }

  static Words pair(Words line, Words scales, int pair, int /*term*/) {
    const Halves largest = Halves{} + (kLargestScale << 7);
    const Halves values = lower(lifted_codes(line, pair % 4), largest - as<Halves>(scales));
    if (pair != 0) return as<Words>(values);
    return as<Words>(as<Halves>(scales) > largest ? ~Halves{} : values);
  }
};

/// A code is a power of two, or 1.5 times one. So a weight has the mantissa of its scale or of 1.5
/// times that, and one of two amounts lowers the lifted code to it. Negative scales give NaN.
struct Nvfp4Weights : Decoder<4> {
  static constexpr int kPeriod = kPairs;

  /// Each half of a word is for that half of the block.
  struct Common {
    Halves bytes;
    Halves for_powers;
    Halves for_others;
  };

  struct Amounts {
    std::uint16_t entries[kBlockElements];
  };

  /// For the scale bytes below 16, each plus 16 times its byte. A higher exponent adds as much to
  /// that as to the scale's BF16 bits.
  static consteval Amounts amounts(float code) {
    const auto bits = [](float value) { return __builtin_bit_cast(std::uint32_t, value) >> 16; };
    Amounts table{{0xFFFF}};
    for (int byte = 1; byte < 16; ++byte) {
      table.entries[byte] = bits(code * 0x1p125F) - bits(code * byte * 0x1p-9F) + 16 * byte;
    }
    return table;
  }

  template <class Strip>
  NYBL_INLINE static void prefetch(const Slab& w, int block) {
    prefetch_scales<Strip>(w, 2 * block);
  }

  static Common common(const Slab& w, int panel, int block) {
    static constexpr Amounts kForPowers = amounts(1);
    static constexpr Amounts kForOthers = amounts(1.5);
    constexpr Bytes16 kWiden = {0, 128, 1, 128, 4, 128, 5, 128, 8, 128, 9, 128, 12, 128, 13, 128};
    const unsigned index = w.first_scale + 2 * block;
    const Words stored = load_words<Vectors>(w.scales, panel, static_cast<int>(index / kWordBytes));
    const auto bytes =
        as<Halves>(Vectors::shuffle(stored >> index % kWordBytes * 8, repeated<Words>(kWiden)));
    const Halves least_normal = (bytes & 7) | 8;
    const auto entry = as<Words>(bytes < least_normal ? bytes : least_normal);
    return {bytes, look_up(load<Halves>(&kForPowers), entry) - (bytes << 4),
            look_up(load<Halves>(&kForOthers), entry) - (bytes << 4)};
  }

  static Words pair(Words line, const Common& scales, int pair, int /*term*/) {
    const auto of_half = [=](Halves amounts) {
      return as<__m512i>(Vectors::shuffle(as<Words>(amounts), twice(pair / (kPairs / 2))));
    };
    const Halves codes = lifted_codes(line, pair % 4);
    const auto others = _mm512_test_epi16_mask(as<__m512i>(codes), _mm512_set1_epi16(0x40));
    const Halves values =
        lower(codes, as<Halves>(_mm512_mask_blend_epi16(others, of_half(scales.for_powers),
                                                        of_half(scales.for_others))));
    if (pair != 0) return as<Words>(values);
    return as<Words>(scales.bytes > 0x7E ? ~Halves{} : values);
  }
};

struct Int4Groups : Decoder<4> {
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

NYBL_INLINE static Words load_line(const Slab& w, int panel, std::int64_t line) {
  return load<Words>(w.values.data + vector_offset<Vectors>(w.values.stride, panel, line));
}

/// Writes `kPairs` lines for each term.
template <class Format>
NYBL_INLINE static void decode_block(const Slab& w, int panel, int block,
                                     std::byte* __restrict out) {
  constexpr int kPerLine = kPairs / Format::kLines;
  const auto common = Format::common(w, panel, block);
  Words line{};
  NYBL_UNROLL
  for (int pair = 0; pair < kPairs; ++pair) {
    if (pair % kPerLine == 0) {
      line = load_line(w, panel, std::int64_t{block} * Format::kLines + pair / kPerLine);
    }
    NYBL_UNROLL
    for (int term = 0; term < Format::kTerms; ++term) {
      store(out + (term * kPairs + pair) * kLineBytes, Format::pair(line, common, pair, term));
    }
  }
}

static void split(const float* values, int blocks, Format weights, int terms, Bf16Block* out,
                  std::int64_t term_stride) {
  const bool codes =
      weights == Format::mxfp4 || weights == Format::nvfp4 || weights == Format::int4;
  const Words firsts = codes ? kLane + (kLane & ~3U) : kLane * 2;
  const Words seconds = firsts + (codes ? 4U : 1U);
  const float gain = weights == Format::mxfp4 ? kGain / 4 : kGain;
  for (int block = 0; block < blocks; ++block, values += kBlockElements) {
    const auto pick = [&](Words indices) {
      return as<Floats>(_mm512_permutex2var_ps(load<__m512>(values), as<__m512i>(indices),
                                               load<__m512>(values + kPairs))) *
             gain;
    };
    Floats first = pick(firsts);
    Floats second = pick(seconds);
    for (int term = 0; term < terms; ++term) {
      store(out + (block * terms + term) * term_stride, take_term(first, second));
    }
  }
}

static void remove_gain(float* sums, int rows) {
  for (int i = 0; i < rows * kSlabFeatures; ++i) sums[i] *= 1 / kGain;
}

}  // namespace nybl::cpu::micro::bf16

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

NYBL_INLINE static Words byte_of_each_word(int byte) {
  return (kLane % 4 * kWordBytes + byte) * 0x01010101U;
}

/// Each word's low byte, four times.
NYBL_INLINE static Words four_times(Words words) {
  return Vectors::shuffle(words, byte_of_each_word(0));
}

NYBL_INLINE static bool any(Words mask) {
  return _mm512_test_epi32_mask(as<__m512i>(mask), as<__m512i>(mask)) != 0;
}

/// The bits of `chosen` that `mask` has in each half, and the rest from `others`.
template <class Vector>
NYBL_INLINE static Vector select_bits(std::int16_t mask, Vector chosen, Vector others) {
  return as<Vector>(_mm512_ternarylogic_epi32(as<__m512i>(chosen), as<__m512i>(others),
                                              _mm512_set1_epi16(mask), 0xE4));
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

/// In a table of 64 or 128 bytes.
NYBL_INLINE static Words look_up_bytes(const Words (&table)[1], Words indices) {
  return as<Words>(
      _mm512_maskz_permutexvar_epi8(~0ULL, as<__m512i>(indices), as<__m512i>(table[0])));
}

/// Bytes that are not `wanted` keep their index.
NYBL_INLINE static Words look_up_bytes(const Words (&table)[2], Words indices,
                                       std::uint64_t wanted = ~0ULL) {
  return as<Words>(_mm512_mask2_permutex2var_epi8(as<__m512i>(table[0]), as<__m512i>(indices),
                                                  wanted, as<__m512i>(table[1])));
}

/// `values` for codes j and j + 4 of each word. They are lifted to BF16's highest exponents, and a
/// subtraction brings them down.
NYBL_INLINE static Halves lifted_codes(const std::uint16_t (&values)[16], Words line, int j) {
  Halves table{};
  NYBL_UNROLL
  for (int i = 0; i < kBlockElements; ++i) table[i] = values[i % 16];
  return look_up(table, line >> j * 4);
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
    // Times 2^125.
    constexpr std::uint16_t kCodes[] = {0, 0x7D80, 0x7E00, 0x7E40, 0x7E80, 0x7EC0, 0x7F00, 0x7F40,
                                        0, 0xFD80, 0xFE00, 0xFE40, 0xFE80, 0xFEC0, 0xFF00, 0xFF40};
    const Halves largest = Halves{} + (kLargestScale << 7);
    const Halves values = lower(lifted_codes(kCodes, line, pair % 4), largest - as<Halves>(scales));
    if (pair != 0) return as<Words>(values);
    return as<Words>(as<Halves>(scales) > largest ? ~Halves{} : values);
  }
};

/// A code is a power of two, or 1.5 times one. The latter are looked up with a mantissa of all
/// ones, of which a mask keeps what the factor adds to the scale's bits. Negative scales give NaN.
struct Nvfp4Weights : Decoder<4> {
  static constexpr int kPeriod = kPairs;

  /// Each half of a word is for that half of the block.
  struct Common {
    Halves bytes;
    Halves masks;
    Halves amounts;
  };

  /// For the scale bytes below 16. Each amount is plus 16 times its byte: a higher exponent adds as
  /// much to that as to the scale's BF16 bits.
  struct Tables {
    std::uint16_t masks[kBlockElements];
    std::uint16_t amounts[kBlockElements];
  };

  static consteval Tables tables() {
    const auto bits = [](float value) { return __builtin_bit_cast(std::uint32_t, value) >> 16; };
    Tables tables{{0}, {0xFFFF}};  // GCC 12 may load zeros for a table whose first is left out.
    for (int byte = 1; byte < 16; ++byte) {
      const float scale = byte * 0x1p-9F;
      tables.masks[byte] = 0xFF80 | (bits(1.5F * scale) - bits(scale));
      tables.amounts[byte] = bits(0x1p125F) - bits(scale) + 16 * byte;
    }
    return tables;
  }

  template <class Strip>
  NYBL_INLINE static void prefetch(const Slab& w, int block) {
    prefetch_scales<Strip>(w, 2 * block);
  }

  static Common common(const Slab& w, int panel, int block) {
    static constexpr Tables kTables = tables();
    constexpr Bytes16 kWiden = {0, 128, 1, 128, 4, 128, 5, 128, 8, 128, 9, 128, 12, 128, 13, 128};
    const unsigned index = w.first_scale + 2 * block;
    const Words stored = load_words<Vectors>(w.scales, panel, static_cast<int>(index / kWordBytes));
    const auto bytes =
        as<Halves>(Vectors::shuffle(stored >> index % kWordBytes * 8, repeated<Words>(kWiden)));
    const Halves least_normal = (bytes & 7) | 8;
    const auto entry = as<Words>(bytes < least_normal ? bytes : least_normal);
    return {bytes, look_up(load<Halves>(kTables.masks), entry),
            look_up(load<Halves>(kTables.amounts), entry) - (bytes << 4)};
  }

  static Words pair(Words line, const Common& scales, int pair, int /*term*/) {
    constexpr std::uint16_t kCodes[] = {0, 0x7D80, 0x7E00, 0x7E7F, 0x7E80, 0x7EFF, 0x7F00, 0x7F7F,
                                        0, 0xFD80, 0xFE00, 0xFE7F, 0xFE80, 0xFEFF, 0xFF00, 0xFF7F};
    const auto of_half = [=](Halves both) {
      return as<Halves>(Vectors::shuffle(as<Words>(both), twice(pair / (kPairs / 2))));
    };
    const Halves values = lower(lifted_codes(kCodes, line, pair % 4) & of_half(scales.masks),
                                of_half(scales.amounts));
    if (pair != 0) return as<Words>(values);
    return as<Words>(scales.bytes > 0x7E ? ~Halves{} : values);
  }
};

}  // namespace

NYBL_INLINE static Words load_line(const Panels& values, int panel, std::int64_t line) {
  return load<Words>(values.data + vector_offset<Vectors>(values.stride, panel, line));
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

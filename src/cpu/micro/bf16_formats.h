// Operands as pairs of BF16 numbers, for the instructions that multiply those. A word is a pair,
// and a vector a line. A wider float is the exact sum of two or three BF16 terms.
//
// These instructions read and write subnormals as zeros. A gain lifts activations, MXFP4 weights
// and sums clear of that. What it overflows, and a subnormal BF16 weight, leave sums that are not
// finite, which the driver then takes from the FP32 product.
#pragma once

#include <cstdint>

#include "cpu/isa/avx512_intrinsics.h"
#include "cpu/micro/formats.h"

namespace nybl::cpu::micro::bf16 {

using Floats [[gnu::vector_size(kLineBytes)]] = float;
using Words [[gnu::vector_size(kLineBytes)]] = std::uint32_t;
using Halves [[gnu::vector_size(kLineBytes)]] = std::uint16_t;

static constexpr int kPairs = kBlockElements / 2;

/// The gain of a sum. MXFP4 weights take a factor of 4 of it, and activations the rest.
static constexpr float kGain = 0x1p32F;

/// Truncates both to BF16, and leaves in them what that lost.
NYBL_INLINE static Words take_term(Floats& first, Floats& second) {
  const Words low = as<Words>(first) & 0xFFFF0000U;
  const Words high = as<Words>(second) & 0xFFFF0000U;
  first -= as<Floats>(low);
  second -= as<Floats>(high);
  return low >> 16 | high;
}

namespace {

struct Vectors {
  using Floats = bf16::Floats;
  using Words = bf16::Words;
};

// Each format decodes one block of one panel, which it stores in `kLines` lines.

struct Bf16Weights {
  static constexpr int kLines = 16;
  static constexpr int kTerms = 1;

  static Words common(const Slab& /*w*/, int /*panel*/, int /*block*/) { return Words{}; }

  static Words pair(Words line, Words /*common*/, int /*pair*/, int /*term*/) {
    const auto values = as<Halves>(line);
    return as<Words>(values + values - 1 < 0xFF ? ~Halves{} : values);
  }
};

struct F16Weights {
  static constexpr int kLines = 16;
  static constexpr int kTerms = 2;

  static Words common(const Slab& /*w*/, int /*panel*/, int /*block*/) { return Words{}; }

  static Words pair(Words line, Words /*common*/, int /*pair*/, int term) {
    auto first = f16_value<Floats>(line);
    auto second = f16_value<Floats>(line >> 16);
    const Words leading = take_term(first, second);
    return term == 0 ? leading : take_term(first, second);
  }
};

/// A pair is codes j and j + 4 of a word. A table has their values at the largest scale, and a
/// subtraction from the exponent brings them down. It saturates, so zeros stay.
struct Mxfp4Weights {
  static constexpr int kLines = 4;
  static constexpr int kTerms = 1;
  static constexpr std::uint16_t kLargestScale = 250;

  /// The scale byte, in the exponent of both halves.
  static Words common(const Slab& w, int panel, int block) {
    const Words scale = load_scale_bytes<Vectors>(w, panel, block);
    return scale << 7 | scale << kMantissaBits;
  }

  static Words pair(Words line, Words scales, int pair, int /*term*/) {
    constexpr Halves kValues = {0, 0x7D80, 0x7E00, 0x7E40, 0x7E80, 0x7EC0, 0x7F00, 0x7F40,
                                0, 0xFD80, 0xFE00, 0xFE40, 0xFE80, 0xFEC0, 0xFF00, 0xFF40,
                                0, 0x7D80, 0x7E00, 0x7E40, 0x7E80, 0x7EC0, 0x7F00, 0x7F40,
                                0, 0xFD80, 0xFE00, 0xFE40, 0xFE80, 0xFEC0, 0xFF00, 0xFF40};
    const Halves largest = Halves{} + (kLargestScale << 7);
    const auto values = as<Halves>(_mm512_subs_epu16(
        _mm512_permutexvar_epi16(as<__m512i>(line >> pair % 4 * 4), as<__m512i>(kValues)),
        as<__m512i>(largest - as<Halves>(scales))));
    if (pair != 0) return as<Words>(values);
    return as<Words>(as<Halves>(scales) > largest ? ~Halves{} : values);
  }
};

}  // namespace

template <class Format>
NYBL_INLINE static Words decode_pair(const Slab& w, int panel, int block, Words common, int pair,
                                     int term) {
  const std::int64_t line = std::int64_t{block} * Format::kLines + pair * Format::kLines / kPairs;
  return Format::pair(
      load<Words>(w.values.data + vector_offset<Vectors>(w.values.stride, panel, line)), common,
      pair, term);
}

/// Writes `kPairs` lines for each term.
template <class Format>
NYBL_INLINE static void decode_block(const Slab& w, int panel, int block,
                                     std::byte* __restrict out) {
  const Words common = Format::common(w, panel, block);
  NYBL_UNROLL
  for (int pair = 0; pair < kPairs; ++pair) {
    NYBL_UNROLL
    for (int term = 0; term < Format::kTerms; ++term) {
      store(out + (term * kPairs + pair) * kLineBytes,
            decode_pair<Format>(w, panel, block, common, pair, term));
    }
  }
}

static void split(const float* values, int blocks, Format weights, int terms, Bf16Block* out,
                  std::int64_t term_stride) {
  constexpr Words kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const bool codes = weights == Format::mxfp4;
  const Words firsts = codes ? kLane + (kLane & ~3U) : kLane * 2;
  const Words seconds = firsts + (codes ? 4U : 1U);
  const float gain = codes ? kGain / 4 : kGain;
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

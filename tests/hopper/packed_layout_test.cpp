#include "hopper/operands/packed_layout.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <random>

#include "hopper/operands/fold_packed.h"

namespace nybl::hopper {
namespace {

double value_of_code(unsigned code) {
  constexpr double kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return code >= 8 ? -kMagnitudes[code - 8] : kMagnitudes[code];
}

double value_of_bf16(std::uint32_t bits) { return std::bit_cast<float>(bits << 16); }

TEST(PackedLayout, APairHoldsItsCodesTimesTwoToTheMinus126) {
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    const std::uint32_t pair = pair_of_byte(byte);
    EXPECT_EQ(std::ldexp(value_of_bf16(pair & 0xFFFF), 126), value_of_code(byte & 15));
    EXPECT_EQ(std::ldexp(value_of_bf16(pair >> 16), 126), value_of_code(byte >> 4));
    EXPECT_EQ(byte_of_pair(pair), byte);
  }
}

TEST(PackedLayout, FourPairsShareAWordWithoutLoss) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 1000; ++trial) {
    std::uint32_t pairs[4];
    std::uint32_t word = 0;
    for (int p = 0; p < 4; ++p) {
      pairs[p] = pair_of_byte(random() % 256);
      word |= deposit_pair(pairs[p], p);
    }
    for (int p = 0; p < 4; ++p) ASSERT_EQ(extract_pair(word, p), pairs[p]);
  }
}

TEST(PlainWeights, EveryCodeMeetsItsOwnActivation) {
  std::mt19937 random(5);
  for (int word = 0; word < 32; ++word) {
    const std::uint32_t codes = random();
    for (int p = 0; p < 4; ++p) {
      const std::uint32_t pair = plain_pair(codes, p);
      EXPECT_EQ(std::ldexp(value_of_bf16(pair & 0xFFFF), 126), value_of_code(codes >> 4 * p & 15));
      EXPECT_EQ(std::ldexp(value_of_bf16(pair >> 16), 126),
                value_of_code(codes >> 4 * (p + 4) & 15));
      // Thread t of a quad has block t, and a word of it fills two wgmmas of 16 k.
      const int stage = word / 16, thread = word / 4 % 4, wgmma = 2 * (word % 4) + p / 2;
      EXPECT_EQ(2 * interleaved_pair(word, p), 128 * stage + 16 * wgmma + 8 * (p % 2) + 2 * thread);
    }
  }
}

double value_of_e4m3(std::uint32_t bits) {
  const int exponent = static_cast<int>(bits >> 3 & 15);
  const double magnitude =
      exponent == 0 ? std::ldexp(bits & 7, -9) : std::ldexp(8 + (bits & 7), exponent - 10);
  return (bits & 0x7F) == 0x7F ? std::nan("") : (bits & 0x80) != 0 ? -magnitude : magnitude;
}

TEST(FoldWord, GivesEachPlaceOfABlockItsValue) {
  std::mt19937 random(7);
  for (int trial = 0; trial < 1200; ++trial) {
    const int level = trial % (kTopLevel + 1);
    unsigned codes[32];
    for (unsigned& code : codes) code = random() % 16;
    for (int thread = 0; thread < 4; ++thread) {
      std::uint32_t word = 0;
      for (int p = 0; p < 4; ++p) {
        const int k = 8 * p + 2 * thread;
        word |= deposit_pair(pair_of_byte(codes[k] | codes[k + 1] << 4), p);
      }
      const EightBytes bytes = fold_word(word, level);
      for (int i = 0; i < 8; ++i) {
        const int place = i / 4 * 16 + 4 * thread + i % 4;
        ASSERT_EQ(value_of_e4m3((i < 4 ? bytes.first : bytes.second) >> i % 4 * 8 & 0xFF),
                  std::ldexp(value_of_code(codes[folded_k(place)]), level - kTopLevel + kHeadroom));
      }
    }
  }
}

TEST(FoldWord, ZerosStayZerosAtAnyLevel) {
  for (int level = -255; level <= 255; ++level) {
    const EightBytes bytes = fold_word(0, level);
    EXPECT_EQ(bytes.first | bytes.second, 0U);
  }
}

}  // namespace
}  // namespace nybl::hopper

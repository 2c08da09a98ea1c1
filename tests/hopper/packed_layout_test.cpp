#include "hopper/packed_layout.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <random>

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

}  // namespace
}  // namespace nybl::hopper

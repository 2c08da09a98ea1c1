#include "hopper/convert/encode.h"

#include <gtest/gtest.h>

namespace nybl::hopper {
namespace {

/// Every BF16, and its neighbours in FP32, which stand on both sides of every tie.
TEST(EncodeEight, IsTheFormatsRuleUnderEveryScale) {
  for (int scale = 0; scale < 256; ++scale) {
    if (scale == 254) continue;  // No finite float has it.
    for (std::uint32_t high = 1; high < 0x7F80; ++high) {
      float values[8];
      std::uint32_t want = 0;
      for (int i = 0; i < 8; ++i) {
        const std::uint32_t bits = i == 7 ? 0 : (high << 16) + i % 3 - 1 + (i / 3 % 2 * (1U << 31));
        values[i] = core::float_of(bits);
        want |= core::encode(bits, scale) << 4 * i;
      }
      ASSERT_EQ(encode_eight(values, scale), want) << scale << " " << high;
    }
  }
}

}  // namespace
}  // namespace nybl::hopper

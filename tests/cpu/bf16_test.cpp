// What the BF16 product must get right. Sets that have none meet the same bounds in FP32.
#include <gtest/gtest.h>

#include <cmath>
#include <string>

#include "fixture.h"

namespace nybl::cpu_test {
namespace {

/// Random values near 2^exponent(row).
Operand operand_near(Buffers& memory, support::Random& random, DType dtype, std::int64_t rows,
                     std::int64_t cols, const std::function<int(std::int64_t)>& exponent) {
  if (dtype != DType::mxfp4) {
    const MutableTensor values = memory.matrix(dtype, rows, cols);
    fill(values, [&](auto row, auto) { return std::ldexp(random.normal(), exponent(row)); });
    return Tensor(values);
  }
  const MutableMXFP4 q{memory.matrix(DType::u8, rows, cols / 2),
                       memory.matrix(DType::u8, rows, cols / 32)};
  fill(q.codes, [&](auto, auto) { return random.integer(0, 255); });
  fill(q.scales, [&](auto row, auto) { return std::max(0, exponent(row) + 127); });
  return MXFP4(q);
}

TEST(CpuBf16, TinyAndHugeOperandsKeepTheErrorBound) {
  // Subnormal x, subnormal weights, subnormal sums, and what the gain overflows.
  constexpr std::pair<int, int> kExponents[] = {{-140, 100}, {-131, 60}, {-131, 0},  {60, -131},
                                                {0, -131},   {-72, -72}, {-128, -5}, {110, -10},
                                                {45, 45},    {-100, 118}};
  support::Random random(3);
  for (const auto& [x_type, w_type] : {std::pair{DType::bf16, DType::bf16},
                                       {DType::bf16, DType::mxfp4},
                                       {DType::f32, DType::mxfp4}}) {
    for (const auto& pair : kExponents) {
      for (const std::int64_t m : {3, 34}) {
        Buffers memory;
        const Operand x = operand_near(memory, random, x_type, m, 64,
                                       [&](auto row) { return pair.first + row % 7; });
        const Operand w = operand_near(memory, random, w_type, 21, 64,
                                       [&](auto row) { return pair.second + row % 8; });
        ASSERT_TRUE(is_within_bound(memory, x, w, 64))
            << "2^" << pair.first << " × 2^" << pair.second << ", M = " << m;
      }
    }
  }
}

TEST(CpuBf16, OneProductOfWideFloatsIsExact) {
  support::Random random(4);
  for (const auto& [x_type, w_type] : {std::pair{DType::f16, DType::f16},
                                       {DType::f16, DType::mxfp4},
                                       {DType::f32, DType::mxfp4}}) {
    Buffers memory;
    const MutableTensor x = memory.matrix(x_type, 64, 64);
    // At most 22 bits, so that FP32 holds the product with a weight.
    fill(x, [&](auto row, auto col) {
      return row == col ? std::ldexp(random.integer(-(1 << 22), 1 << 22), -10 - row / 2) : 0;
    });
    const Operand w = random_operand(memory, random, w_type, 20, 64);
    EXPECT_EQ(multiply(memory, Tensor(x), w), expected_product(Tensor(x), w));
  }
}

TEST(CpuBf16, TermsTooLargeToShareGiveTheSameBits) {
  constexpr std::int64_t kK = 32768;
  support::Random random(7);
  Buffers memory;
  const Tensor x = std::get<Tensor>(random_operand(memory, random, DType::f32, 34, kK));
  const Operand w = random_operand(memory, random, DType::mxfp4, 2, kK);
  Tensor few = x;
  few.shape[0] = 2;
  // All of x in three terms would not fit the workspace, so each tile makes its own.
  const std::vector<double> all = multiply(memory, x, w);
  EXPECT_EQ(multiply(memory, few, w), std::vector(all.begin(), all.begin() + 4));
  EXPECT_TRUE(is_within_bound(memory, x, w, kK));
}

TEST(CpuBf16, AMendedSumLeavesItsNeighboursBitsAlone) {
  support::Random random(5);
  Buffers memory;
  const MutableTensor x = memory.matrix(DType::bf16, 18, 200);
  const MutableTensor w = memory.matrix(DType::bf16, 20, 200);
  for (const MutableTensor& t : {x, w}) fill(t, [&](auto, auto) { return random.normal(); });
  const std::vector<double> before = multiply(memory, Tensor(x), Tensor(w));
  support::set(x, {17, 3}, 0x1p110);
  support::set(w, {19, 5}, 0x1p-130);
  const std::vector<double> after = multiply(memory, Tensor(x), Tensor(w));
  for (std::size_t i = 0; i < std::size_t{17} * 20; ++i) {
    if (i % 20 == 19) continue;
    ASSERT_EQ(after[i], before[i]) << i;
  }
  EXPECT_TRUE(is_within_bound(memory, Tensor(x), Tensor(w), 200));
}

/// The FP32 product mends whatever is not finite, and so could hide a broken kernel. Its sums are
/// in the order of K, which shows in their last bits.
TEST(CpuBf16, OrdinaryOperandsReachTheSetsOwnInstructions) {
  const std::string set = backends().front().description;
  support::Random random(6);
  constexpr std::int64_t kN = 64;
  constexpr std::int64_t kK = 1024;
  for (const Types& types : kAllTypes) {
    for (const std::int64_t m : {2, 35}) {
      Buffers memory;
      const Operand x = random_operand(memory, random, types.x, m, kK);
      const Operand w = random_operand(memory, random, types.w, kN, kK);
      const Options options{.precision = types.precision};
      const bool integers = types.x == DType::mxfp4 || types.precision == Precision::fast;
      const bool bf16 = set.starts_with("amx")
                            ? types.w != DType::f32 && types.x != DType::mxfp4
                            : set.starts_with("avx512_bf16") && types.x == DType::bf16;
      const GemmArgs args{x, w, memory.matrix(DType::f32, m, kN)};
      ASSERT_EQ(explain(args, options).at(0).tier, bf16 ? "bf16" : integers ? "int8" : "f32");
      if (!bf16) continue;

      const std::vector<double> got = multiply(memory, x, w, options);
      const std::vector<double> xs = elements_of(memory, x);
      const std::vector<double> ws = elements_of(memory, w);
      for (std::int64_t first = 0; first < m * kN; first += 32) {
        bool differs = false;
        for (std::int64_t i = first; i < first + 32 && !differs; ++i) {
          float sum = 0;
          for (int k = 0; k < kK; ++k)
            sum = std::fmaf(xs[i / kN * kK + k], ws[i % kN * kK + k], sum);
          differs = got[i] != sum;
        }
        ASSERT_TRUE(differs) << "types " << &types - kAllTypes << ", output " << first;
      }
    }
  }
}

}  // namespace
}  // namespace nybl::cpu_test

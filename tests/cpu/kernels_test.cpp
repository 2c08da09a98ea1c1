// The edges of the micro-kernels: tile sizes, integer ranges, extreme scales and conversions.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <span>

#include "fixture.h"
#include "support/floats.h"

namespace nybl::cpu_test {
namespace {

bool same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

MXFP4 uniform_mxfp4(Buffers& memory, std::int64_t rows, std::int64_t cols, int code, int scale) {
  const MutableMXFP4 q{memory.matrix(DType::u8, rows, cols / 2),
                       memory.matrix(DType::u8, rows, cols / 32)};
  fill(q.codes, [=](auto, auto) { return code * 0x11; });
  fill(q.scales, [=](auto, auto) { return scale; });
  return q;
}

TEST(CpuKernels, TheForcedInstructionSetIsTheOneInUse) {
  const char* forced = std::getenv("NYBL_CPU_ISA");
  if (forced == nullptr) GTEST_SKIP() << "NYBL_CPU_ISA is not set";
  EXPECT_TRUE(backends().front().description.starts_with(forced + std::string(",")))
      << backends().front().description;
}

TEST(CpuKernels, EveryTileHeightAndTailIsRightAndStaysInsideItsBuffers) {
  support::Random random(1);
  for (const Types& types : kAllTypes) {
    for (const std::int64_t m :
         {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 32, 33, 49}) {
      Buffers memory(m % 2 == 0 ? Guard::before : Guard::behind);
      const std::int64_t n =
          16 * random.integer(1, 9) - random.integer(0, 1) * random.integer(1, 15);
      const std::int64_t k =
          types.w == DType::mxfp4 ? 2 * random.integer(32, 300) : random.integer(1, 600);
      SCOPED_TRACE(testing::Message()
                   << "types " << &types - kAllTypes << ", " << m << "×" << n << "×" << k);
      const Operand x = random_operand(memory, random, types.x, m, k, m % 4 == 3);
      const Operand w = random_operand(memory, random, types.w, n, k, m % 3 == 2);
      const Options options{.precision = types.precision, .config = {.split_k = 1 << m / 2 % 4}};
      const std::vector<double> got = multiply(memory, x, w, options);
      const std::vector<double> expected = expected_product(x, w);
      const double largest =
          std::abs(std::ranges::max(expected, {}, [](double v) { return std::abs(v); }));
      const double tolerance = largest * (types.precision == Precision::fast ? 2e-2 : 4e-6);
      for (std::size_t i = 0; i < got.size(); ++i) ASSERT_NEAR(got[i], expected[i], tolerance) << i;
      ASSERT_EQ(multiply(memory, x, pack(w, memory.buffer(packed_size(w))), options), got);
    }
  }
}

TEST(CpuKernels, TheLargestIntegerSumsDoNotOverflow) {
  for (const std::int64_t m : {1, 19}) {
    for (const double value : {127.0, -127.0}) {
      for (const int code : {0x7, 0xF}) {
        Buffers memory;
        const MutableTensor x = memory.matrix(DType::f32, m, 128);
        fill(x, [=](auto, auto) { return value; });
        const MXFP4 w = uniform_mxfp4(memory, 3, 128, code, 127);
        EXPECT_EQ(multiply(memory, Tensor(x), w, {.precision = Precision::fast}),
                  std::vector<double>(m * 3, 128 * value * (code == 0x7 ? 6 : -6)));
      }
    }
  }
}

TEST(CpuKernels, ExtremeScalesGiveTheFloat64Result) {
  constexpr int kScales[] = {0, 1, 2, 100, 127, 200, 252, 253, 254, 255};
  constexpr int kCodes[] = {0x0, 0x1, 0x4, 0xF};
  constexpr std::int64_t kRows = std::size(kScales) * std::size(kCodes);
  Buffers memory;
  const MutableMXFP4 q{memory.matrix(DType::u8, kRows, 32), memory.matrix(DType::u8, kRows, 2)};
  // One element to a row, so that each result is one product.
  fill(q.codes, [&](auto row, auto col) { return col == 20 ? kCodes[row % 4] : 0; });
  fill(q.scales, [&](auto row, auto col) { return col == 1 ? kScales[row / 4] : 127; });
  const std::vector<double> expected = expected_product(MXFP4(q), MXFP4(q));
  const std::vector<double> got = multiply(memory, MXFP4(q), MXFP4(q));
  for (std::size_t i = 0; i < got.size(); ++i) {
    const double rounded = support::round_to(DType::f32, expected[i]);
    // A block is lost where the product of its two scales is too small even for a subnormal.
    const bool underflow = got[i] == 0 && std::abs(rounded) <= 36 * 0x1p-148;
    EXPECT_TRUE(same(got[i], rounded) || underflow)
        << got[i] << " for " << rounded << " in row " << i / kRows << ", column " << i % kRows;
  }
}

TEST(CpuKernels, OneRowHasTheBitsOfManyAtEveryMagnitude) {
  support::Random random(8);
  for (int round = 0; round < 120; ++round) {
    Buffers memory;
    const auto exponent = static_cast<int>(random.integer(-140, 120));
    const std::int64_t low = round % 2 == 0 ? random.integer(0, 250) : random.integer(55, 155);
    const MutableTensor x = memory.matrix(DType::f32, 2, 192);
    fill(x, [&](auto, auto) { return std::ldexp(random.normal(), exponent / (1 + round % 3)); });
    const MutableMXFP4 w{memory.matrix(DType::u8, 64, 96), memory.matrix(DType::u8, 64, 6)};
    fill(w.codes, [&](auto, auto) { return random.integer(0, 255); });
    // One block lies anywhere, so that ordinary ones meet extreme sums.
    const std::int64_t odd = random.integer(0, 250);
    fill(w.scales,
         [&](auto, auto block) { return (block == 2 ? odd : low) + random.integer(0, 4); });
    Tensor first = x;
    first.shape[0] = 1;
    const std::vector<double> both = multiply(memory, Tensor(x), MXFP4(w));
    ASSERT_TRUE(
        std::ranges::equal(multiply(memory, first, MXFP4(w)), std::span(both).first(64), same))
        << "round " << round;
  }
}

TEST(CpuKernels, FastPrecisionKeepsTinyAndHugeActivations) {
  for (const int exponent : {-149, -127, -101, -100, 0, 127}) {
    Buffers memory;
    const MutableTensor x = memory.matrix(DType::f32, 1, 64);
    fill(x, [=](auto, auto) { return std::ldexp(1, exponent); });
    const int scale = exponent < 0 ? 227 : 27;
    const double expected = std::ldexp(64, exponent + scale - 127);
    EXPECT_NEAR(multiply(memory, Tensor(x), uniform_mxfp4(memory, 1, 64, 0x2, scale),
                         {.precision = Precision::fast})[0],
                expected, expected * 1e-6)
        << exponent;
  }
}

TEST(CpuKernels, Every16BitValueIsReadExactly) {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    Buffers memory;
    const MutableTensor all = memory.matrix(dtype, 1 << 16, 1);
    for (int bits = 0; bits < 1 << 16; ++bits) static_cast<std::uint16_t*>(all.data)[bits] = bits;
    const MutableTensor one = memory.matrix(dtype, 1, 1);
    support::set(one, {}, 1);
    const std::vector<double> expected = support::values(all);
    EXPECT_TRUE(std::ranges::equal(multiply(memory, Tensor(one), Tensor(all)), expected, same));
    EXPECT_TRUE(std::ranges::equal(multiply(memory, Tensor(all), Tensor(one)), expected, same));
  }
}

TEST(CpuKernels, OutputsRoundToNearestEven) {
  // Each exponent, with the bit patterns on and around a tie at each position.
  std::vector<float> values;
  for (std::uint32_t head = 0; head < 512; ++head) {
    for (int bit = 12; bit < 23; ++bit) {
      for (const std::uint32_t tie : {1U << bit, 3U << bit, ~0U << bit}) {
        for (const int nudge : {-1, 0, 1}) {
          const std::uint32_t bits = head << 23 | ((tie + nudge) & 0x7FFFFFU);
          std::memcpy(&values.emplace_back(), &bits, sizeof bits);
        }
      }
    }
  }
  const float one = 1;
  const auto count = static_cast<std::int64_t>(values.size());
  for (const DType dtype : {DType::bf16, DType::f16}) {
    Buffers memory;
    const GemmArgs args{Tensor(&one, DType::f32, {}, {1, 1}),
                        Tensor(values.data(), DType::f32, {}, {count, 1}),
                        memory.matrix(dtype, 1, count)};
    gemm(args, {nullptr, memory.buffer(workspace_size(args))});
    for (std::int64_t i = 0; i < count; ++i) {
      ASSERT_PRED2(same, support::get(args.out, {0, i}), support::round_to(dtype, values[i]));
    }
  }
}

TEST(CpuKernels, TheActivationIsAccurateOverItsWholeRange) {
  constexpr std::int64_t kRows = 1601;
  Buffers memory;
  const MutableTensor x = memory.matrix(DType::f32, kRows, 1);
  fill(x, [](auto row, auto) { return (row - 800) / 8.0; });
  const float one = 1;
  const Tensor w(&one, DType::f32, {}, {1, 1});
  const SwigluArgs args{x, {w, w, w}, memory.matrix(DType::f32, kRows, 1)};
  swiglu(args, {nullptr, memory.buffer(workspace_size(args))});
  for (std::int64_t row = 0; row < kRows; ++row) {
    const double g = support::get(x, {row, 0});
    const double expected = g * g / (1 + std::exp(-g));
    ASSERT_NEAR(support::get(args.out, {row, 0}), expected, expected * 5e-7 + 1e-34) << g;
  }
}

TEST(CpuKernels, EveryKindOfActivationIsAccurateWithoutAGate) {
  const auto sigmoid = [](double z) { return 1 / (1 + std::exp(-z)); };
  const std::pair<ActivationKind, std::function<double(double)>> kinds[] = {
      {ActivationKind::silu, [&](double g) { return g * sigmoid(g); }},
      {ActivationKind::gelu, [](double g) { return g * std::erfc(-g / std::sqrt(2)) / 2; }},
      {ActivationKind::gelu_tanh,
       [&](double g) { return g * sigmoid(std::sqrt(8 / M_PI) * (g + 0.044715 * g * g * g)); }},
      {ActivationKind::relu2, [](double g) { return g > 0 ? g * g : 0; }},
      {ActivationKind::situ, [&](double g) { return 4 * std::tanh(g / 4) * sigmoid(g); }},
      {ActivationKind::swiglustep, [&](double g) { return g * sigmoid(g); }}};
  constexpr std::int64_t kRows = 2000;
  Buffers memory;
  const MutableTensor x = memory.matrix(DType::f32, kRows, 1);
  fill(x, [](auto row, auto) { return (row % 2 * 2 - 1) * std::exp2(row / 64.0 - 20); });
  const float one = 1;
  const Tensor w(&one, DType::f32, {}, {1, 1});
  for (const auto& [kind, f] : kinds) {
    const SwigluArgs args{x,
                          {.gate = std::nullopt, .up = w, .down = w, .activation = {.kind = kind}},
                          memory.matrix(DType::f32, kRows, 1)};
    swiglu(args, {nullptr, memory.buffer(workspace_size(args))});
    for (std::int64_t row = 0; row < kRows; ++row) {
      const double g = support::get(x, {row, 0});
      // In a far tail, rounding the exponential's argument costs as much as that is large.
      const double tail = f(g) == 0 ? 0 : std::max(0.0, std::log(std::abs(g / f(g))));
      ASSERT_NEAR(support::get(args.out, {row, 0}), f(g),
                  std::abs(f(g)) * (5e-7 + 3e-7 * tail) + 1e-34)
          << "kind " << static_cast<int>(kind) << " at " << g;
    }
  }
}

TEST(CpuKernels, ExplainShowsTheConfigAndItsSplits) {
  Buffers memory;
  const GemmArgs args{Tensor(nullptr, DType::f32, {}, {3, 64}), uniform_mxfp4(memory, 5, 64, 0, 0),
                      memory.matrix(DType::f32, 3, 5)};
  const Config config{.tile_m = 16, .tile_n = 64, .tile_k = 64, .split_k = 2};
  const std::vector<Step> steps = explain(args, {.precision = Precision::fast, .config = config});
  ASSERT_EQ(steps.size(), 1);
  EXPECT_EQ(steps[0].reduction, "workspace");
  EXPECT_EQ(steps[0].config, config);
}

}  // namespace
}  // namespace nybl::cpu_test

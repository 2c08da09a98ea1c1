// FP8, NVFP4 and INT4: each instruction set's conversions and decoders.
#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>
#include <string>

#include "nybl/reference.h"
#include "scaled_fixture.h"
#include "support/floats.h"

namespace nybl::cpu_test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr DType kFloatTypes[] = {DType::bf16, DType::f16, DType::f32};

testing::AssertionResult same(std::span<const double> got, std::span<const double> expected) {
  if (got.size() != expected.size()) return testing::AssertionFailure() << "sizes differ";
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] != expected[i] && !(std::isnan(got[i]) && std::isnan(expected[i]))) {
      return testing::AssertionFailure() << got[i] << " for " << expected[i] << " at " << i;
    }
  }
  return testing::AssertionSuccess();
}

std::vector<double> exact_values(const ScaledMatrix& q) {
  std::vector<double> values(q.codes.shape[0] * q.k);
  reference::dequantize(q.input(), {values.data(), DType::f64, {}, {q.codes.shape[0], q.k}});
  return values;
}

/// Within the worst case of docs/precision.md, and not finite just where float64 is not.
testing::AssertionResult is_product(std::span<const double> got, std::span<const double> x,
                                    std::span<const double> w, std::size_t k) {
  const std::size_t n = w.size() / k;
  for (std::size_t i = 0; i < got.size(); ++i) {
    double sum = 0;
    double magnitudes = 0;
    for (std::size_t j = 0; j < k; ++j) {
      sum += x[i / n * k + j] * w[i % n * k + j];
      magnitudes += std::abs(x[i / n * k + j] * w[i % n * k + j]);
    }
    const double bound = static_cast<double>(k + 8) * (0x1p-23 * magnitudes + 0x1p-149);
    if (!(std::isfinite(sum) ? std::abs(got[i] - sum) <= bound : same({&got[i], 1}, {&sum, 1}))) {
      return testing::AssertionFailure()
             << got[i] << " for " << sum << " in row " << i / n << ", column " << i % n;
    }
  }
  return testing::AssertionSuccess();
}

class CpuScaled : public testing::TestWithParam<Kind> {
 protected:
  const Kind& kind = GetParam();
  support::Random random{16};
};

INSTANTIATE_TEST_SUITE_P(, CpuScaled, testing::ValuesIn(kAllKinds),
                         [](const auto& info) { return std::string(info.param.name); });

TEST_P(CpuScaled, QuantizeAndDequantizeAgreeWithTheReference) {
  constexpr double kOdd[] = {0, -0.0, kNan, kInf, -kInf, 3e38, -3e38, 1e-44};
  for (int round = 0; round < 12; ++round) {
    Buffers memory(round % 2 == 0 ? Guard::before : Guard::behind);
    const std::int64_t rows = random.integer(1, round < 2 ? 140 : 9);
    const ScaledMatrix got(memory, kind, rows, random.integer(1, 700), round % 4 == 3);
    const ScaledMatrix expected(memory, kind, rows, got.k);
    const MutableTensor x = memory.matrix(kFloatTypes[round % 3], rows, got.k, round % 5 == 4);
    const int exponent = round < 6 ? 0 : static_cast<int>(random.integer(-140, 100));
    fill(x, [&](auto row, auto) {
      if (round >= 9 && random.integer(0, 300) == 0) return kOdd[random.integer(0, 7)];
      // Whole numbers make ties.
      const double value = row % 2 == 0 ? random.normal() : random.integer(-30, 30);
      return row == 3 ? 0 : std::ldexp(value, exponent);
    });
    quantize(x, got.output());
    reference::quantize(x, expected.output());
    ASSERT_TRUE(same(got.contents(), expected.contents())) << "round " << round;

    const MutableTensor values = memory.matrix(x.dtype, rows, got.k);
    dequantize(got.input(), x);
    reference::dequantize(got.input(), values);
    ASSERT_TRUE(same(support::values(x), support::values(values))) << "round " << round;
  }
}

TEST(CpuScaledQuantize, ThreadsShareTheRangeOfALargeBlock) {
  Buffers memory;
  const MutableTensor x = memory.matrix(DType::f32, 520, 512);
  const ScaledMatrix tensor(memory, kAllKinds[3], 520, 512);
  const ScaledMatrix nvfp4(memory, kAllKinds[4], 520, 512);
  const int threads = omp_get_max_threads();
  omp_set_num_threads(3);
  for (const std::int64_t row : {0, 260, 519}) {
    std::fill_n(static_cast<float*>(x.data), 520 * 512, 1.F);
    support::set(x, {row, 300}, -448 * 6);
    quantize(x, tensor.output());
    quantize(x, nvfp4.output());
    EXPECT_EQ(support::get(tensor.scales, {0, 0}), 6);
    EXPECT_EQ(support::get(nvfp4.global_scale, {}), 1);
  }
  omp_set_num_threads(threads);
}

TEST_P(CpuScaled, UnpackGivesBackEveryByte) {
  for (const bool transposed : {false, true}) {
    Buffers memory;
    const ScaledMatrix w(memory, kind, 131, 650, transposed);
    w.randomize(random);
    if (w.zeros) fill(*w.zeros, [&](auto, auto) { return random.integer(0, 255); });
    const ScaledMatrix back(memory, kind, 131, w.k, !transposed);
    unpack(pack(w.operand(), memory.buffer(packed_size(w.operand()))), back.output());
    EXPECT_TRUE(same(back.contents(), w.contents()));
  }
}

TEST_P(CpuScaled, EveryTileHeightAndTailIsRightAndStaysInsideItsBuffers) {
  int round = 0;
  for (const std::int64_t m : {1, 1, 2, 3, 4, 12, 13, 14, 15, 16, 17, 18, 33, 49}) {
    Buffers memory(++round % 2 == 0 ? Guard::before : Guard::behind);
    const ScaledMatrix w(memory, kind, random.integer(1, m < 5 ? 140 : 70),
                         random.integer(1, m < 5 ? 700 : 350), round % 5 == 2);
    w.randomize(random);
    const DType dtype = kFloatTypes[round % 2 == 0 ? 0 : round % 3];
    const Operand x = random_operand(memory, random, dtype, m, w.k, round % 4 == 3);
    SCOPED_TRACE(testing::Message() << m << "×" << w.codes.shape[0] << "×" << w.k);
    const Options options{.config = {.split_k = 1 << round % 7 % 4}};
    const std::vector<double> got = multiply(memory, x, w.operand(), options);
    ASSERT_TRUE(is_product(got, support::values(std::get<Tensor>(x)), exact_values(w), w.k));
    const Packed packed = pack(w.operand(), memory.buffer(packed_size(w.operand())));
    ASSERT_EQ(multiply(memory, x, packed, options), got);
  }
}

TEST_P(CpuScaled, ARowHasTheSameBitsInAnyBatchAndTile) {
  Buffers memory;
  const ScaledMatrix w(memory, kind, 20, 4300);
  w.randomize(random);
  const Packed packed = pack(w.operand(), memory.buffer(packed_size(w.operand())));
  auto x = std::get<Tensor>(random_operand(memory, random, DType::bf16, 33, w.k));
  const std::vector<double> all = multiply(memory, x, packed);
  for (const std::int64_t m : {1, 2}) {
    x.shape[0] = m;
    const std::span first = std::span(all).first(m * 20);
    EXPECT_TRUE(same(multiply(memory, x, packed), first)) << m;
    EXPECT_TRUE(same(multiply(memory, x, w.operand()), first)) << m;
    EXPECT_TRUE(same(multiply(memory, x, packed, {.config = {.tile_k = 64}}), first)) << m;
  }
}

TEST(CpuScaledProduct, Fp8ActivationsMeetFp8Weights) {
  support::Random random(2);
  for (const std::int64_t m : {1, 35}) {
    Buffers memory;
    const ScaledMatrix x(memory, {"", DType::fp8, {{1, 128}, DType::f32}}, m, 333, m > 1);
    const ScaledMatrix w(memory, kAllKinds[0], 40, 333);
    x.randomize(random);
    w.randomize(random);
    EXPECT_TRUE(is_product(multiply(memory, x.operand(), w.operand()), exact_values(x),
                           exact_values(w), w.k));
  }
}

}  // namespace
}  // namespace nybl::cpu_test

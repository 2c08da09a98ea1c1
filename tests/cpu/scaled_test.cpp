// FP8, NVFP4 and INT4: each instruction set's conversions and decoders.
#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>
#include <string>
#include <utility>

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
  for (const std::int64_t m :
       {1, 1, 2, 3, 4, 12, 13, 14, 15, 16, 17, 18, 33, 49, 5, 6, 7, 8, 9, 10, 11}) {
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
  for (const std::int64_t m : {1, 2, 5, 12}) {
    x.shape[0] = m;
    const std::span first = std::span(all).first(m * 20);
    EXPECT_TRUE(same(multiply(memory, x, packed), first)) << m;
    EXPECT_TRUE(same(multiply(memory, x, w.operand()), first)) << m;
    EXPECT_TRUE(same(multiply(memory, x, packed, {.config = {.tile_k = 64}}), first)) << m;
  }
}

/// Each output is one weight, so any rounding of it shows.
void expect_exact_weights(Buffers& memory, const ScaledMatrix& w) {
  const MutableTensor identity = memory.matrix(DType::bf16, w.k, w.k);
  fill(identity, [](auto row, auto col) { return row == col ? 1 : 0; });
  const std::vector<double> values = exact_values(w);
  const std::int64_t n = w.codes.shape[0];
  // Up to 12 rows, weights are decoded in registers.
  for (const std::int64_t m : {std::int64_t{12}, w.k}) {
    Tensor x = identity;
    x.shape[0] = m;
    const std::vector<double> got = multiply(memory, x, w.operand());
    std::vector<double> expected(got.size());
    for (std::int64_t i = 0; i < std::ssize(got); ++i) expected[i] = values[i % n * w.k + i / n];
    EXPECT_TRUE(same(got, expected)) << w.kind.name;
  }
}

TEST(CpuScaledProduct, EveryFp8ValueIsExact) {
  Buffers memory;
  const ScaledMatrix w(memory, kAllKinds[2], 256, 20);
  // Rows 127 and 255 are NaN.
  fill(w.codes, [](auto row, auto col) {
    return row % 128 == 127 ? row : (row + 31 * col) % 127 + row / 128 * 128;
  });
  fill(w.scales, [](auto row, auto) { return row + 1; });
  expect_exact_weights(memory, w);
}

TEST(CpuScaledProduct, EveryNvfp4CodeIsExactAtEveryScale) {
  Buffers memory;
  const ScaledMatrix w(memory, kAllKinds[4], 256, 32);
  fill(w.codes, [](auto, auto col) { return 0x10 + col % 8 * 0x22; });
  fill(w.scales, [](auto row, auto col) {
    return row % 128 == 127 ? row : (row + 50 * col) % 127 + row / 128 * 128;
  });
  support::set(w.global_scale, {}, 0.375);
  expect_exact_weights(memory, w);
}

TEST(CpuScaledProduct, EveryInt4WeightIsRoundedAsItsFormatSays) {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const std::int64_t mantissas = dtype == DType::bf16 ? 128 : 1024;
    constexpr int kZeros[] = {0, 15, 127, 40};
    Buffers memory;
    const ScaledMatrix w(memory, {"int4", DType::int4, {{1, 32}, dtype, true}},
                         mantissas * (dtype == DType::bf16 ? 4 : 3), 32);
    fill(w.codes, [](auto, auto col) { return 0x10 + col % 8 * 0x22; });
    fill(w.scales, [&](auto row, auto) {
      const auto significand = static_cast<double>(mantissas + row % mantissas);
      return std::ldexp(row % 3 == 0 ? -significand : significand, -4 - row % 23);
    });
    fill(*w.zeros, [&](auto row, auto) { return kZeros[row / mantissas]; });
    expect_exact_weights(memory, w);
  }
}

/// Takes the identity a few rows at a time, which each have a kernel of their own.
void expect_exact_weights_by_few_rows(Buffers& memory, const ScaledMatrix& w) {
  const std::vector<double> values = exact_values(w);
  const std::int64_t n = w.codes.shape[0];
  const Packed packed = pack(w.operand(), memory.buffer(packed_size(w.operand())));
  for (std::int64_t first = 0, m = 1; first < w.k; first += m, m = m % 12 + 1) {
    Buffers own;
    const MutableTensor x = own.matrix(DType::bf16, m, w.k);
    fill(x, [&](auto row, auto col) { return (first + row) % w.k == col ? 1 : 0; });
    const std::vector<double> got = multiply(own, Tensor(x), packed);
    std::vector<double> expected(got.size());
    for (std::int64_t i = 0; i < m * n; ++i)
      expected[i] = values[i % n * w.k + (first + i / n) % w.k];
    ASSERT_TRUE(same(got, expected)) << m << " rows from " << first;
  }
}

TEST(CpuScaledProduct, EverySymmetricInt4WeightIsRoundedInEveryLane) {
  Buffers memory;
  const ScaledMatrix w(memory, {"int4", DType::int4, {{1, 32}, DType::bf16}}, 128 * 8, 64);
  fill(w.codes, [](auto row, auto col) { return 0x10 + (row + col) % 8 * 0x22; });
  // Each significand meets each of a panel's rows, at exponents from the least normal one up to 2.
  fill(w.scales, [](auto row, auto group) {
    return std::ldexp(128 + (row / 16 + 64 * group + row % 16) % 128, row / 8 - 133);
  });
  expect_exact_weights(memory, w);
  expect_exact_weights_by_few_rows(memory, w);
}

TEST(CpuScaledProduct, EveryInt4WeightIsRoundedAtEveryUsualZero) {
  constexpr int kZeros = 17;
  Buffers memory;
  const ScaledMatrix w(memory, {"int4", DType::int4, {{1, 32}, DType::bf16, true}}, 32 * kZeros,
                       128);
  fill(w.codes, [](auto row, auto col) { return 0x10 + (row + col) % 8 * 0x22; });
  // Each significand meets each zero, and each row meets exponents of both parities.
  fill(w.scales, [](auto row, auto group) {
    return std::ldexp(128 + row / kZeros * 4 + group, (row + 53 * group) % 210 - 133);
  });
  fill(*w.zeros, [](auto row, auto group) { return (row + 5 * group) % kZeros; });
  expect_exact_weights(memory, w);
  expect_exact_weights_by_few_rows(memory, w);
}

/// Below 1/16 AMX has a decoder of its own, which one larger scale would keep from its neighbours.
TEST(CpuScaledProduct, EveryInt4WeightIsRoundedAtEveryFp16Scale) {
  constexpr int kSixteenth = 11 << 10;
  constexpr int kLargest = 24 << 10;
  for (const auto [least, count, zeros] :
       {std::array{1, kSixteenth - 1, 16}, std::array{0, kLargest + 1, 128}}) {
    Buffers memory;
    const ScaledMatrix w(memory, {"int4", DType::int4, {{1, 32}, DType::f16, true}},
                         (count + 63) / 64 * 32, 64);
    fill(w.codes, [](auto row, auto col) { return 0x10 + (row + col) % 8 * 0x22; });
    auto* scales = static_cast<std::uint16_t*>(w.scales.data);
    for (std::int64_t i = 0; i < 2 * w.scales.shape[0]; ++i) {
      scales[i / 2 * w.scales.strides[0] + i % 2] = (least + i % count) | (i % 3 == 0 ? 0x8000 : 0);
    }
    fill(*w.zeros, [zeros = zeros](auto row, auto group) { return (row / 3 + 7 * group) % zeros; });
    expect_exact_weights(memory, w);
  }
}

TEST(CpuScaledProduct, Int4WeightsAreRoundedAtSubnormalAndHugeScales) {
  for (const int exponent : {-133, 80, 115}) {
    Buffers memory;
    const ScaledMatrix w(memory, {"int4", DType::int4, {{1, 32}, DType::bf16}}, 256, 32);
    fill(w.codes, [](auto, auto col) { return 0x10 + col % 8 * 0x22; });
    fill(w.scales, [&](auto row, auto) { return std::ldexp(row, exponent); });
    expect_exact_weights(memory, w);
  }
}

/// Decoders take four groups at a time, and leave those with such a value to a slower one.
TEST(CpuScaledProduct, OneUnusualInt4GroupIsRightAnywhere) {
  struct Case {
    double scale;
    int zero;
  };
  constexpr Case kCases[] = {{-0.01, 3},      {0, 3},     {1e-39, 3}, {0x1p120, 3},
                             {0x1p123, 3},    {kInf, 3},  {kNan, 3},  {0.01, 17},
                             {0.01, 128 + 5}, {0.01, 16}, {0.07, 3},  {600, 3}};
  constexpr std::int64_t kGroups = 11;
  support::Random random(9);
  int round = 0;
  for (const auto [scale, zero] : kCases) {
    for (const auto& [m, dtype] : {std::pair{1, DType::bf16},
                                   {4, DType::bf16},
                                   {7, DType::bf16},
                                   {13, DType::bf16},
                                   {7, DType::f16},
                                   {35, DType::f16}}) {
      const bool has_zeros = zero != 3 || random.integer(0, 1) == 0;
      const int width = ++round % 3 == 0 ? 96 : 32;
      const std::int64_t group = round % kGroups;
      Buffers memory;
      const ScaledMatrix w(memory, {"int4", DType::int4, {{1, width}, dtype, has_zeros}}, 64,
                           kGroups * width);
      w.randomize(random);
      const std::int64_t row = random.integer(0, 63);
      support::set(w.scales, {row, group}, scale);
      if (w.zeros) support::set(*w.zeros, {row, group}, zero);
      const MutableTensor x = memory.matrix(DType::bf16, m, w.k);
      // Beside the other groups, a tiny one would be lost in the bound.
      const bool is_alone = scale == 1e-39;
      fill(x, [&](auto, auto col) {
        return is_alone && col / width != group ? 0 : random.normal() / 256;
      });
      for (const int split_k : {1, 2}) {
        EXPECT_TRUE(
            is_product(multiply(memory, Tensor(x), w.operand(), {.config = {.split_k = split_k}}),
                       support::values(x), exact_values(w), w.k))
            << scale << " and zero " << zero << " in group " << group << ", M = " << m;
      }
    }
  }
}

/// Multiplies INT4 weights of zero, and looks at what their decoder left in the workspace.
class DecodedZeros {
 public:
  DecodedZeros(const Scaling& scaling, std::int64_t m, std::int64_t n, std::int64_t k)
      : w_(memory_, {"int4", DType::int4, scaling}, n, k) {
    fill(w_.codes, [](auto, auto) { return 0x88; });
    if (w_.zeros) fill(*w_.zeros, [](auto, auto) { return 8; });
    const MutableTensor x = memory_.matrix(DType::bf16, m, k);
    fill(x, [](auto, auto) { return 1; });
    args_ = {Tensor(x), w_.operand(), memory_.matrix(DType::f32, m, n)};
    workspace_ = memory_.buffer(workspace_size(args_));
  }

  bool is_bf16_product() const { return explain(args_).at(0).tier == "bf16"; }

  /// How often they decode to this pair of BF16 numbers, where every group has this scale.
  std::int64_t count(std::uint32_t pair, double scale) const {
    const std::span words(static_cast<std::uint32_t*>(workspace_.data), workspace_.bytes / 4);
    fill(w_.scales, [&](auto, auto) { return scale; });
    std::ranges::fill(words, 0);
    gemm(args_, {nullptr, workspace_});
    return std::ranges::count(words, pair);
  }

 private:
  Buffers memory_;
  ScaledMatrix w_;
  GemmArgs args_;
  Buffer workspace_;
};

/// The slower decoder could hide broken tables. They show in the workspace, since they decode a
/// weight of zero to a subnormal number.
TEST(CpuScaledProduct, OrdinaryInt4ScalesAreDecodedByTable) {
  constexpr std::uint32_t kSubnormals = 0x00010001U;
  constexpr std::int64_t k = 96;
  for (const bool has_zeros : {false, true}) {
    for (const std::int64_t m : {13, 35}) {
      // Both the last panels and the last word of scales are padded.
      const DecodedZeros decoded({{1, 32}, DType::bf16, has_zeros}, m, 40, k);
      if (!decoded.is_bf16_product()) GTEST_SKIP() << "This set has no BF16 product";
      // At least the last strip is still there, with 8 features.
      EXPECT_GE(decoded.count(kSubnormals, 129), 8 * k / 2) << "M = " << m;
      EXPECT_EQ(decoded.count(kSubnormals, -129), 0) << "M = " << m;
    }
  }
}

/// The same for AMX's faster decoder of FP16 scales, which keeps the sign of a weight of zero.
TEST(CpuScaledProduct, OrdinaryFp16ScalesTakeTheFasterDecoder) {
  constexpr std::uint32_t kNegativeZeros = 0x80008000U;
  constexpr std::int64_t k = 128;
  for (const std::int64_t m : {1, 35}) {
    const DecodedZeros decoded({{1, 32}, DType::f16}, m, 64, k);
    if (!decoded.is_bf16_product()) GTEST_SKIP() << "This set multiplies them in FP32";
    // At least the last strip is still there, with 32 features.
    EXPECT_GE(decoded.count(kNegativeZeros, -0x1p-24), 32 * k / 2) << "M = " << m;
    EXPECT_GE(decoded.count(kNegativeZeros, -0.0624), 32 * k / 2) << "M = " << m;
    EXPECT_EQ(decoded.count(kNegativeZeros, -0.0625), 0) << "M = " << m;
  }
}

TEST_P(CpuScaled, ExtremeScalesKeepTheErrorBound) {
  struct Case {
    double scale;
    int x_exponent;
  };
  constexpr Case kCases[] = {{0, 0},      {-0.01, 0}, {1e-39, 60}, {3e-7, 0}, {1e-30, 100},
                             {1e30, -90}, {6e4, 0},   {kNan, 0},   {kInf, 0}};
  for (const auto [scale, x_exponent] : kCases) {
    Buffers memory;
    const ScaledMatrix w(memory, kind, 17, 130);
    w.randomize(random);
    if (kind.format == DType::nvfp4) {
      support::set(w.global_scale, {}, scale);
    } else if (w.scales.dtype == DType::u8) {
      const double byte = std::isfinite(scale) ? std::logb(scale) + 127 : 255;
      fill(w.scales, [&](auto, auto) { return std::max(byte, 0.0); });
    } else {
      fill(w.scales, [value = scale](auto, auto) { return value; });
    }
    for (const std::int64_t m : {1, 13}) {
      const MutableTensor x = memory.matrix(DType::bf16, m, w.k);
      fill(x, [&, exponent = x_exponent](auto, auto) {
        return std::ldexp(random.normal(), exponent);
      });
      EXPECT_TRUE(is_product(multiply(memory, Tensor(x), w.operand()), support::values(x),
                             exact_values(w), w.k))
          << "scale " << scale << ", M = " << m;
    }
  }
}

/// Mending could hide a broken decoder. It shows, since it dequantises a slab into the workspace.
TEST_P(CpuScaled, OrdinaryWeightsNeedNoMending) {
  Buffers memory;
  const ScaledMatrix w(memory, kind, 64, 256);
  w.randomize(random);
  const Packed packed = pack(w.operand(), memory.buffer(packed_size(w.operand())));
  const std::string set = backends().front().description;
  const bool is_bf16 = set.starts_with("amx") ||
                       (set.starts_with("avx512_bf16") && kind.scaling.dtype != DType::f16);
  for (const std::int64_t m : {1, 3, 35}) {
    const MutableTensor x = memory.matrix(DType::bf16, m, w.k);
    fill(x, [&](auto, auto) { return random.normal(); });
    const GemmArgs args{Tensor(x), packed, memory.matrix(DType::f32, m, 64)};
    EXPECT_EQ(explain(args).at(0).tier, is_bf16 ? "bf16" : "f32");
    const Buffer workspace = memory.buffer(workspace_size(args));
    const std::span words(static_cast<std::uint64_t*>(workspace.data), workspace.bytes / 8);
    const auto untouched_bytes = [&] {
      std::ranges::fill(words, 1);
      gemm(args, {nullptr, workspace});
      return 8 * std::ranges::count(words, 1);
    };
    const std::int64_t ordinary = untouched_bytes();
    support::set(x, {0, 0}, kNan);
    EXPECT_GT(ordinary - untouched_bytes(), 60'000) << "M = " << m;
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

// FP8, NVFP4 and INT4 in the reference, and the small floats that back ends share, against values
// that follow from the formats' definitions alone.
#include <algorithm>
#include <cmath>

#include "formats/small_floats.h"
#include "nybl/reference.h"
#include "support/floats.h"
#include "tests/support/compare.h"
#include "tests/support/device_test.h"
#include "tests/support/test_matrix.h"

namespace nybl::test {
namespace {

using enum DType;
using Values = std::vector<double>;

/// Of the bytes 0 to 126: sixteen steps of 2^-9, and then each eight twice as long as the last.
Values e4m3_magnitudes() {
  Values all{0};
  for (int byte = 0; byte < 126; ++byte)
    all.push_back(all.back() + std::exp2(std::max(byte / 8, 1) - 10));
  return all;
}

const Values kE2m1{0, 0.5, 1, 1.5, 2, 3, 4, 6};

void assign(const TestTensor& row, const Values& values) {
  row.fill([&](const Dims& at) { return values.at(at[1]); });
}

/// One row, which is filled up to `length` with zeros.
TestMatrix quantized(const Format& format, Values values, std::size_t length = 0) {
  values.resize(std::max(values.size(), length));
  const TestTensor x({}, f32, {1, std::ssize(values)});
  assign(x, values);
  TestMatrix q({}, stored(format), {1, std::ssize(values)});
  reference::quantize(x.host(), q.host_parts().scaled());
  return q;
}

Values decoded(const TestMatrix& q, std::int64_t cols, DType dtype = f64) {
  const TestTensor out({}, dtype, {q.values().host().shape[0], cols});
  reference::dequantize(support::as_scaled(q.host()), out.host());
  return support::values(out.host());
}

Values numbers(const TestTensor& tensor) { return support::values(tensor.host()); }

Bytes first_codes(const TestMatrix& q, std::size_t count) {
  Bytes bytes = q.values().bytes();
  bytes.resize(count);
  return bytes;
}

/// Calls `visit(value, code)` for each magnitude, each midpoint, and the floats beside that.
void for_each_rounding(const Values& magnitudes, const std::function<void(float, int)>& visit) {
  for (int code = 0; code < std::ssize(magnitudes); ++code) {
    visit(static_cast<float>(magnitudes[code]), code);
    if (code + 1 == std::ssize(magnitudes)) return;
    const auto midpoint = static_cast<float>((magnitudes[code] + magnitudes[code + 1]) / 2);
    visit(std::nextafter(midpoint, 0.0F), code);
    visit(midpoint, code + code % 2);
    visit(std::nextafter(midpoint, HUGE_VALF), code + 1);
  }
}

template <class Small>
void check_small_float(const Values& magnitudes) {
  for (std::uint32_t code = 0; code < magnitudes.size(); ++code) {
    ASSERT_EQ(Small::widen(code), magnitudes[code]);
    ASSERT_EQ(core::bits_of(Small::widen(code | Small::kSign)),
              core::bits_of(-static_cast<float>(magnitudes[code])));
  }
  for_each_rounding(magnitudes, [](float value, int code) {
    ASSERT_EQ(Small::narrow(value), code) << value;
    ASSERT_EQ(Small::narrow(-value), code | Small::kSign) << value;
  });
  for (const float beyond : {static_cast<float>(magnitudes.back()) * 1.003F, 3.4e38F, HUGE_VALF}) {
    EXPECT_EQ(Small::narrow(beyond), magnitudes.size() - 1);
  }
  EXPECT_EQ(Small::narrow(0x1p-149F), 0);
}

template <class Half>
void check_half(DType dtype) {
  Values magnitudes;
  for (std::uint16_t bits = 0; std::isfinite(support::load(&bits, dtype)); ++bits)
    magnitudes.push_back(support::load(&bits, dtype));
  check_small_float<Half>(magnitudes);
  const auto overflows = static_cast<float>(1.5 * magnitudes.back() - magnitudes.end()[-2] / 2);
  EXPECT_EQ(Half::widen(Half::narrow(overflows, false)), kInfinity);
  EXPECT_EQ(Half::widen(Half::narrow(std::nextafter(overflows, 0.0F), false)), magnitudes.back());
  EXPECT_TRUE(std::isnan(Half::widen(Half::narrow(NAN))));
}

TEST(SmallFloats, WidenEveryCodeAndRoundAtEveryTie) {
  ASSERT_EQ(e4m3_magnitudes()[0x38], 1);
  ASSERT_EQ(e4m3_magnitudes().back(), 448);
  check_small_float<core::E2M1>(kE2m1);
  check_small_float<core::E4M3>(e4m3_magnitudes());
  check_half<core::F16>(f16);
  check_half<core::Bf16>(bf16);
  for (const int byte : {0x7F, 0xFF}) EXPECT_TRUE(std::isnan(core::E4M3::widen(byte)));
  for (int byte = 0; byte < 255; ++byte) EXPECT_EQ(core::widen_e8m0(byte), std::exp2(byte - 127));
  EXPECT_TRUE(std::isnan(core::widen_e8m0(255)));
}

TEST(ReferenceFp8, DecodesEveryByte) {
  const TestMatrix q({}, stored({fp8, {{1, 128}, u8}}), {1, 256});
  q.values().fill([](const Dims& at) { return static_cast<double>(at[1]); });
  assign(q.scales(), {128, 0});
  const Values got = decoded(q, 256);
  for (int byte = 0; const double magnitude : e4m3_magnitudes()) {
    EXPECT_EQ(got[byte], 2 * magnitude);
    EXPECT_EQ(got[128 + byte++], -0x1p-127 * magnitude);
  }
  EXPECT_TRUE(std::isnan(got[127]) && std::isnan(got[255]) && std::signbit(got[128]));
  assign(q.scales(), {255, 127});
  EXPECT_TRUE(std::isnan(decoded(q, 256)[0]));
}

TEST(ReferenceFp8, FindsEachElementsBlockAndRoundsNoWeight) {
  const TestMatrix q({}, stored({fp8, {{32, 64}, f32}}), {33, 65});
  q.values().fill(0x3F);  // 1.875
  const Values scales{1, -2, 0, 1 + 0x1p-23};
  q.scales().fill([&](const Dims& at) { return scales[2 * at[0] + at[1]]; });
  const Values got = decoded(q, 65);
  EXPECT_EQ((Values{got[31 * 65 + 63], got[31 * 65 + 64], got[32 * 65 + 63], got.back()}),
            (Values{1.875, -3.75, 0, 1.875 + 0x1.Ep-23}));
  EXPECT_EQ(decoded(q, 65, f32).back(), 1.875 + 0x1p-22);
}

TEST(ReferenceFp8, QuantizesEveryTieToEven) {
  Values values;
  Bytes codes;
  for_each_rounding(e4m3_magnitudes(), [&](float value, int code) {
    values.insert(values.end(), {value / 4, -value / 4});
    codes.insert(codes.end(),
                 {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(code + 128)});
  });
  const TestMatrix q = quantized({fp8, {{1, kWhole}, f32}}, values);
  EXPECT_EQ(numbers(q.scales()), Values{0.25});
  EXPECT_EQ(q.values().bytes(), codes);
}

TEST(ReferenceFp8, ChoosesScales) {
  struct Known {
    double largest;
    double scale;
    double power;
    std::uint8_t code_under_the_power;
  };
  for (const Known& known : {Known{448, 1, 127, 0x7E},
                             {-455, 1.015625, 128, 0xF6},
                             {336, 0.75, 127, 0x7A},
                             {0, 0, 0, 0},
                             {0x1.Cp-132, 0x1p-140, 1, 0x0E}}) {
    EXPECT_EQ(numbers(quantized(fp8, {known.largest}).scales()), Values{known.scale});
    const TestMatrix q = quantized({fp8, {{}, u8}}, {known.largest});
    EXPECT_EQ(numbers(q.scales()), Values{known.power});
    EXPECT_EQ(q.values().bytes(), Bytes{known.code_under_the_power});
  }
  // The scale is subnormal and rounds down, so the value saturates.
  EXPECT_EQ(quantized(fp8, {600 * 0x1p-149}).values().bytes(), Bytes{0x7E});
}

TEST(ReferenceNvfp4, DecodesEveryCodeUnderEveryScale) {
  const TestMatrix q({}, {nvfp4}, {256, 18});
  q.values().fill([](const Dims& at) { return static_cast<double>(at[1] % 8 * 0x22 + 0x10); });
  q.scales().fill([](const Dims& at) { return at[1] == 0 ? static_cast<double>(at[0]) : 0x40; });
  q.extra().fill(3);
  Values scales = e4m3_magnitudes();
  scales.push_back(kNan);
  const Values got = decoded(q, 18);
  for (int byte = 0; byte < 256; ++byte) {
    for (int code = 0; code < 16; ++code) {
      const double want = kE2m1[code % 8] * scales[byte % 128] * (code / 8 == byte / 128 ? 3 : -3);
      const double value = got[byte * 18 + code];
      ASSERT_TRUE(std::isnan(want) ? std::isnan(value) : value == want) << byte << " " << code;
    }
    ASSERT_EQ(got[byte * 18 + 17], 0.5 * 2 * 3);
  }
}

TEST(ReferenceNvfp4, QuantizesInThreeSteps) {
  Values values(16 * 6);
  values[0] = 2 * 6 * 448;  // The global scale is 2, so a block's is its largest over 12.
  const Values ties{0.5, 1.5, 2.5, 3.5, 5, 7, 10, -12};
  std::ranges::copy(ties, values.begin() + 16);
  values[32] = 12 * 1.0625;  // A tie, which goes down, and the value saturates.
  values[48] = 12 * 0x1p-9;
  values[64] = 12 * 0x1p-10;
  const TestMatrix q = quantized(nvfp4, values);
  EXPECT_EQ(numbers(q.extra()), Values{2});
  EXPECT_EQ(q.scales().bytes(), (Bytes{0x7E, 0x38, 0x38, 0x01, 0, 0}));
  Bytes codes(48);
  codes[0] = codes[16] = codes[24] = 0x07;
  std::ranges::copy(Bytes{0x20, 0x42, 0x64, 0xF6}, codes.begin() + 8);
  EXPECT_EQ(q.values().bytes(), codes);
  EXPECT_EQ(decoded(quantized(nvfp4, {0, 0}), 2), (Values{0, 0}));
}

TEST(ReferenceInt4, RoundsOnceToTheTypeOfTheScales) {
  // Codes 15, 11, 5 and 0, and a scale one step above 1: 7 steps round to 8, and 3 tie and go to 4.
  for (const auto& [dtype, step] : {std::pair{bf16, 0x1p-7}, {f16, 0x1p-10}}) {
    const TestMatrix q({}, stored({int4, {{1, kWhole}, dtype}}), {1, 4});
    assign(q.values(), {0xBF, 0x05});
    q.scales().fill(1 + step);
    EXPECT_EQ(decoded(q, 4), (Values{7 + 8 * step, 3 + 4 * step, -3 - 4 * step, -8 - 8 * step}));
  }
  const TestMatrix q({}, stored({int4, {{1, kWhole}, f16, true}}), {1, 2});
  q.values().fill(0xF0);
  for (const auto& [scale, zero, want] : {std::tuple{-0.5, 16, Values{8, 0.5}},
                                          {1, 128 + 3, {-3, 12}},
                                          {1, 127, {-127, -112}},
                                          {0x1p-24, 0, {0, 15 * 0x1p-24}},
                                          {8192, 7, {-57344, kInfinity}}}) {
    q.scales().fill(scale);
    q.extra().fill(zero);
    EXPECT_EQ(decoded(q, 2), want);
  }
}

TEST(ReferenceInt4, QuantizesWithAndWithoutZeros) {
  const TestMatrix symmetric = quantized(int4, {15, -15, 1, 3, -1, -3, 5, 0.9}, 64);
  EXPECT_EQ(numbers(symmetric.scales()), (Values{2, 0}));
  EXPECT_EQ(first_codes(symmetric, 5), (Bytes{0x0F, 0xA8, 0x68, 0x8A, 0x88}));
  EXPECT_EQ(symmetric.values().bytes().back(), 0x88);

  // The range always takes in 0.
  const Format with_zeros{int4, {{1, kWhole}, f16, true}};
  for (const auto& [values, zero, codes] : {std::tuple{Values{-6, 24}, 3.0, 0xF0},
                                            {{-5, 25}, 2, 0xE0},
                                            {{10, 30}, 0, 0xF5},
                                            {{-30, -10}, 15, 0xA0}}) {
    const TestMatrix q = quantized(with_zeros, values);
    EXPECT_EQ(numbers(q.scales()), Values{2});
    EXPECT_EQ(numbers(q.extra()), Values{zero});
    EXPECT_EQ(q.values().bytes()[0], codes);
  }
  const TestMatrix saturated = quantized(with_zeros, {1e9, -1e9});
  EXPECT_EQ(numbers(saturated.scales()), Values{65504});
}

TEST(ReferenceScaled, NanAndInfinitySpoilOnlyTheirBlock) {
  for (const Format& format :
       {Format{fp8, {{1, 32}, f32}}, {fp8, {{1, 32}, u8}}, {nvfp4}, {int4}}) {
    for (const double bad : {kNan, kInfinity, -kInfinity}) {
      Values values(64, 3);
      values[63] = bad;
      const Values got = decoded(quantized(format, values), 64);
      for (int k = 0; k < 64; ++k) {
        const bool is_spoilt = k >= 64 - format.scaling.block.cols;
        ASSERT_TRUE(is_spoilt ? std::isnan(got[k]) : std::abs(got[k] - 3) < 0.25)
            << stored(format) << k;
      }
    }
  }
}

}  // namespace
}  // namespace nybl::test

// Every back end converts FP8, NVFP4 and INT4 to the bit as the reference does.
#include <cmath>

#include "nybl/reference.h"
#include "tests/support/case.h"
#include "tests/support/device_test.h"
#include "tests/support/test_matrix.h"

namespace nybl::test {
namespace {

using enum DType;

void expect_equal(const TestMatrix& got, const TestMatrix& want) {
  if (got.extra().host().rank != 0) {
    EXPECT_TRUE(equals(got.extra(), want.extra())) << "\n  in the zeros or global scales";
  }
  EXPECT_TRUE(equals(got.scales(), want.scales())) << "\n  in the scales";
  EXPECT_TRUE(equals(got.values(), want.values())) << "\n  in the codes";
}

Shape random_shape(Random& random, const Format& format) {
  Shape shape{random.integer(1, 140),
              format.fit(core::round_up(random.integer(1, 270), pick<int>(random, {1, 32})))};
  if (random.integer(0, 2) == 0) shape.insert(shape.begin(), random.integer(1, 3));
  return shape;
}

MatrixSpec random_destination(Random& random, const Format& format) {
  MatrixSpec spec = stored(format);
  spec.layout = random_layout(random, false);
  spec.scale_layout = random_layout(random, false);
  return spec;
}

/// Any bytes, and among the float scales every kind of number. Zero points keep to seven bits.
void fill_with_anything(const TestMatrix& q, Random& random) {
  q.fill(random, {.zeros = {0, 127}});
  random.fill_integers(q.values().host(), 0, 255);
  const std::vector<double> factors{1,      -1,      0,         -0.0, 0x1p-18, 0x1p-130,
                                    0x1p15, 0x1p127, kInfinity, kNan, 1};
  if (q.format().scaling.dtype == u8) return random.fill_integers(q.scales().host(), 0, 255);
  q.multiply_scales(
      [&](const Dims& at) { return factors[(at[0] + 3 * at[1] + 5 * at[2]) % factors.size()]; });
}

class ScaledFormats : public DeviceTest {
 protected:
  /// Those of weights, and for FP8 also those of activations.
  static std::vector<Format> scalings() {
    std::vector<Format> all = scalings_of(format());
    if (format() == fp8)
      all.insert(all.end(), {kFp8Activations, {fp8, {{1, 32}, u8}}, {fp8, {{3, 64}, f32}}});
    return all;
  }

  static void check_quantize(const TestTensor& x, const MatrixSpec& spec) {
    const Shape shape(x.host().shape.begin(), x.host().shape.begin() + x.host().rank);
    SCOPED_TRACE(testing::Message()
                 << "quantize " << name(x.host().dtype) << testing::PrintToString(shape)
                 << " strides " << testing::PrintToString(x.host().strides) << " to " << spec);
    const TestMatrix got(device(), spec, shape);
    const TestMatrix want({}, stored(spec.format()), shape);
    x.upload();
    const support::DeviceStream stream(device());
    quantize(x.view(), got.plain_parts().scaled(), stream.get());
    reference::quantize(x.host(), want.host_parts().scaled());
    expect_equal(got, want);
  }

  static void check_dequantize(const MatrixSpec& spec, const Shape& shape, DType dtype,
                               Random& random) {
    TestMatrix q(device(), spec, shape);
    const Layout layout = random_layout(random, false);
    const TestTensor got(device(), dtype, shape, layout);
    const TestTensor want({}, dtype, shape);
    fill_with_anything(q, random);
    if (format() == int4 && spec.format().scaling.has_zeros)
      random.fill_integers(q.extra().host(), 0, 255);
    q.upload();
    const support::DeviceStream stream(device());
    dequantize(support::as_scaled(q.view()), got.view(), stream.get());
    reference::dequantize(support::as_scaled(q.host()), want.host());
    EXPECT_TRUE(equals(got, want)) << "\n  dequantize " << spec << " to " << name(dtype)
                                   << testing::PrintToString(shape) << layout;
  }

  /// Gives what was packed, and what came back.
  static std::array<TestMatrix, 2> round_trip(MatrixSpec from, const Shape& shape, Random& random) {
    from.storage = Storage::packed;
    TestMatrix w(device(), from, shape);
    const TestMatrix back(device(), random_destination(random, from.format()), shape);
    fill_with_anything(w, random);
    w.upload();
    // Packed bytes may be moved to another buffer.
    Packed moved = std::get<Packed>(w.view());
    const GuardedMemory elsewhere(device(), packed_size(back.view()), 0, kBufferAlignment);
    elsewhere.write(moved.data);
    moved.data = elsewhere.data();
    const support::DeviceStream stream(device());
    unpack(moved, back.plain_parts().scaled(), stream.get());
    stream.synchronize();
    return {w, back};
  }
};

NYBL_INSTANTIATE_WITH_EVERY_SCALED_FORMAT(ScaledFormats);

TEST_P(ScaledFormats, QuantizeRandomShapesAndStrides) {
  Random random(1);
  for (int trial = 0; trial < sized(18, 36) && !failed_enough(); ++trial) {
    const Format to = scalings()[trial % scalings().size()];
    const auto dtype = pick<DType>(random, {bf16, f16, f32});
    const Shape shape = random_shape(random, to);
    const TestTensor x(device(), dtype, shape, random_layout(random));
    x.fill(Data::normal, random, std::exp2(random.normal() * 4));
    check_quantize(x, random_destination(random, to));
  }
}

TEST_P(ScaledFormats, QuantizeAgreesAtEveryExponentAndTie) {
  // With these extremes a row's step is a power of two, so multiples of 1/64 of it hold the ties.
  const double largest = format() == fp8 ? 448 : format() == nvfp4 ? 6 : 7.5;
  for (const Format& to : scalings()) {
    if (to.scaling.block.rows != 1 || to.scaling.block.cols > 32) continue;
    // NVFP4's matrix has one global scale, so each exponent gets a matrix.
    const TestTensor x(device(), f32, {140, 1, 128});
    x.fill([&](const Dims& at) {
      const auto any = static_cast<double>((at[0] * 131 + at[2] * 29) % 769 - 384);
      double value = std::ldexp(any / 64, format() == fp8 ? static_cast<int>(at[2] % 15) - 8 : 0);
      if (at[2] % 4 == 1) value = std::round(value * 4) / 4;
      if (at[2] % 16 < 2 && at[2] % 32 != 17) value = at[2] % 2 == 0 ? largest : -largest;
      if (format() == nvfp4) value *= at[2] < 16 ? 448 : std::exp2(8 - 3 * (at[2] >> 4));
      return std::ldexp(value, 2 * static_cast<int>(at[0]) - 163);
    });
    check_quantize(x, stored(to));
    if (failed_enough()) return;
  }
}

TEST_P(ScaledFormats, QuantizeZerosNanInfinityAndTheLargestFloat) {
  Random random(2);
  const std::vector<double> odd{kNan, kInfinity, -kInfinity, 0x1.FEp127, -0x1.FEp127};
  for (const Format& to : scalings()) {
    const TestTensor x(device(), bf16, {8, 33, to.fit(130)});
    x.fill(Data::normal, random);
    // Matrices 5 to 7 are zeros of both signs, all positive, and all negative.
    x.fill([&](const Dims& at) {
      const double value = x.get(at);
      if (at[0] < 5) return at[1] == 32 && at[2] == 129 ? odd[at[0]] : value;
      return at[0] == 5 ? 0 * value : std::copysign(1 + std::abs(value), at[0] == 6 ? 1 : -1);
    });
    check_quantize(x, stored(to));
    if (failed_enough()) return;
  }
}

TEST_P(ScaledFormats, DequantizeRandomShapesAndStrides) {
  Random random(3);
  for (int trial = 0; trial < sized(18, 36) && !failed_enough(); ++trial) {
    const Format from = scalings()[trial % scalings().size()];
    const Shape shape = random_shape(random, from);
    const auto dtype = pick<DType>(random, {bf16, f16, f32});
    check_dequantize(random_matrix(random, from, false), shape, dtype, random);
  }
}

TEST_P(ScaledFormats, UnpackGivesBackThePackedBytes) {
  Random random(4);
  const std::vector<Format> all = scalings_of(format());
  for (int trial = 0; trial < sized(18, 36) && !failed_enough(); ++trial) {
    const MatrixSpec from = random_matrix(random, all[trial % all.size()], false);
    const Shape shape = random_shape(random, from.format());
    SCOPED_TRACE(testing::Message() << "pack and unpack " << from << testing::PrintToString(shape));
    const auto [w, back] = round_trip(from, shape, random);
    expect_equal(back, w);
  }
}

TEST_P(ScaledFormats, ZeroSizes) {
  Random random(5);
  for (const Shape& shape : {Shape{0, 128}, {3, 0}, {0, 3, 128}, {2, 0, 128}}) {
    for (const Pairing& types : usual_pairings(format())) {
      check_quantize(TestTensor(device(), bf16, shape), stored(types.w));
      check_dequantize(stored(types.w), shape, f32, random);
      const TestTensor global_scales = round_trip(stored(types.w), shape, random)[1].extra();
      if (format() != nvfp4) continue;
      global_scales.download();
      for (const double scale : support::values(global_scales.host())) EXPECT_EQ(scale, 0);
    }
  }
}

}  // namespace
}  // namespace nybl::test

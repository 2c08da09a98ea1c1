#include <cmath>

#include "nybl/reference.h"
#include "tests/support/case.h"
#include "tests/support/device_test.h"
#include "tests/support/test_matrix.h"

namespace nybl::test {
namespace {

using enum DType;

constexpr Rounding kRoundings[] = {Rounding::even, Rounding::floor, Rounding::rceil,
                                   Rounding::ceil};

MutableMXFP4 writable(const TestMatrix& q) { return {q.values().view(), q.scales().view()}; }

Shape random_shape(Random& random) {
  Shape shape{random.integer(1, 140),
              2 * core::round_up(random.integer(1, 150), pick<int>(random, {1, 16}))};
  if (random.integer(0, 2) == 0) shape.insert(shape.begin(), random.integer(1, 3));
  return shape;
}

MatrixSpec random_destination(Random& random, DType dtype) {
  return {dtype, Storage::plain, random_layout(random, false), random_layout(random, false)};
}

class Formats : public DeviceTest {
 protected:
  /// Returns the device's result, on the host too.
  TestMatrix check_quantize(const TestTensor& x, Rounding rounding,
                            const MatrixSpec& spec = {mxfp4}) {
    const Shape shape(x.host().shape.begin(), x.host().shape.begin() + x.host().rank);
    SCOPED_TRACE(testing::Message()
                 << "quantize " << name(x.host().dtype) << testing::PrintToString(shape)
                 << " strides " << testing::PrintToString(x.host().strides) << " rule "
                 << static_cast<int>(rounding) << " to " << spec);
    TestMatrix got(device(), spec, shape);
    const TestMatrix want({}, {mxfp4}, shape);
    x.upload();
    const support::DeviceStream stream(device());
    quantize(x.view(), writable(got), rounding, stream.get());
    reference::quantize(x.host(), {want.values().host(), want.scales().host()}, rounding);
    EXPECT_TRUE(equals(got.scales(), want.scales()));
    EXPECT_TRUE(equals(got.values(), want.values()));
    return got;
  }

  TestTensor check_dequantize(TestMatrix& q, const Shape& shape, DType dtype,
                              const Layout& layout = {}) {
    TestTensor got(device(), dtype, shape, layout);
    const TestTensor want({}, dtype, shape);
    q.upload();
    const support::DeviceStream stream(device());
    dequantize(std::get<MXFP4>(q.view()), got.view(), stream.get());
    reference::dequantize(std::get<MXFP4>(q.host()), want.host());
    EXPECT_TRUE(equals(got, want))
        << "dequantize to " << name(dtype) << testing::PrintToString(shape) << layout;
    return got;
  }

  void check_round_trip(const MatrixSpec& from, const MatrixSpec& to, const Shape& shape,
                        Random& random) {
    SCOPED_TRACE(testing::Message()
                 << "pack " << from << testing::PrintToString(shape) << " unpack " << to);
    TestMatrix w(device(), from, shape);
    const TestMatrix back(device(), to, shape);
    w.fill(Data::normal, random);
    w.upload();
    const support::DeviceStream stream(device());

    // Packed bytes may be moved to another buffer.
    Packed moved = std::get<Packed>(w.view());
    const GuardedMemory elsewhere(device(), packed_size(back.view()), 0, kBufferAlignment);
    elsewhere.write(moved.data);
    moved.data = elsewhere.data();
    if (to.dtype == mxfp4) {
      unpack(moved, writable(back), stream.get());
      EXPECT_TRUE(equals(back.scales(), w.scales()));
    } else {
      unpack(moved, back.values().view(), stream.get());
    }
    EXPECT_TRUE(equals(back.values(), w.values()));
  }
};

NYBL_INSTANTIATE_ON_EVERY_DEVICE(Formats);

TEST_P(Formats, EvenRuleChoosesTheScale) {
  for (const auto& [largest, scale, value] :
       {std::tuple{2.7, 126, 3}, {5.5, 127, 6}, {7.0, 128, 8}}) {
    const TestTensor x(device(), f32, {1, 32});
    x.fill(0);
    x.set({0, 5}, largest);
    TestMatrix q = check_quantize(x, Rounding::even);
    EXPECT_EQ(q.scales().get({0, 0}), scale);
    EXPECT_EQ(check_dequantize(q, {1, 32}, f32).get({0, 5}), value);
  }
}

TEST_P(Formats, NanAndInfinitySpoilOnlyTheirBlock) {
  for (const DType dtype : {bf16, f16, f32}) {
    for (const double bad : {kNan, kInfinity, -kInfinity}) {
      const TestTensor x(device(), dtype, {1, 64});
      x.fill(1);
      x.set({0, 31}, bad);
      EXPECT_EQ(check_quantize(x, Rounding::even).scales().bytes(), (Bytes{255, 125}));
    }
  }
}

TEST_P(Formats, QuantizeAgreesAtEveryExponentAndTie) {
  // Multiples of 1/16 hold every tie, and every maximum at which a rule changes the scale.
  Random random(1);
  for (const auto& [dtype, nudge] : {std::pair{bf16, 0x1p-7}, {f16, 0x1p-10}, {f32, 0x1p-23}}) {
    const TestTensor x(device(), dtype, {280, 512});
    for (int row = 0; row < 280; ++row) {
      for (int col = 0; col < 512; ++col) {
        const std::int64_t largest = 64 + col / 32 % 8 * 8;
        const std::int64_t sixteenths =
            col % 32 == 0 ? largest : random.integer(-largest + 1, largest - 1);
        const double off = col < 256 ? 0 : static_cast<double>(random.integer(-1, 1)) * nudge;
        x.set({row, col}, std::ldexp(static_cast<double>(sixteenths) / 16 * (1 + off), row - 153));
      }
    }
    for (const Rounding rounding : kRoundings) check_quantize(x, rounding);
    if (failed_enough()) return;
  }
}

TEST_P(Formats, QuantizeRandomShapesAndStrides) {
  Random random(2);
  for (int trial = 0; trial < 100 && !failed_enough(); ++trial) {
    const TestTensor x(device(), pick<DType>(random, {bf16, f16, f32}), random_shape(random),
                       random_layout(random));
    x.fill(Data::normal, random, std::exp2(random.normal() * 4));
    check_quantize(x, kRoundings[trial % 4], random_destination(random, mxfp4));
  }
}

TEST_P(Formats, DequantizeEveryCodeUnderEveryScale) {
  TestMatrix q(device(), {mxfp4}, {256, 32});
  q.values().fill(
      [](const Dims& index) { return static_cast<double>(index[1] + 16 * (15 - index[1])); });
  q.scales().fill([](const Dims& index) { return static_cast<double>(index[0]); });
  check_dequantize(q, {256, 32}, bf16);
  check_dequantize(q, {256, 32}, f16);
  const TestTensor values = check_dequantize(q, {256, 32}, f32);
  EXPECT_EQ(values.get({0, 4}), 0x1p-127);
  EXPECT_EQ(values.get({254, 6}), 0x1.8p127);
  EXPECT_EQ(values.get({254, 8}), kInfinity);
  EXPECT_TRUE(std::isnan(values.get({255, 0})));
}

TEST_P(Formats, DequantizeRandomShapesAndStrides) {
  Random random(3);
  for (int trial = 0; trial < 60 && !failed_enough(); ++trial) {
    const bool shuffled = trial % 10 == 0;
    const Shape shape = shuffled ? Shape{2, 48, 320} : random_shape(random);
    const MatrixSpec spec =
        shuffled ? MatrixSpec{mxfp4, Storage::preshuffled} : random_matrix(random, mxfp4, false);
    SCOPED_TRACE(testing::Message() << spec);
    TestMatrix q(device(), spec, shape);
    q.fill(Data::normal, random);
    check_dequantize(q, shape, pick<DType>(random, {bf16, f16, f32}), random_layout(random, false));
  }
}

TEST_P(Formats, UnpackGivesBackThePackedBytes) {
  Random random(4);
  for (int trial = 0; trial < 80 && !failed_enough(); ++trial) {
    const DType dtype = trial % 2 == 0 ? mxfp4 : pick(random, float_types());
    MatrixSpec from = random_matrix(random, dtype, false);
    from.storage = Storage::packed;
    from.low_scale = 0;
    from.high_scale = 255;
    Shape shape = random_shape(random);
    if (trial % 4 == 1) --shape.back();
    if (trial % 10 == 0) {
      from.storage = Storage::preshuffled_then_packed;
      shape = {2, 48, 320};
    }
    check_round_trip(from, random_destination(random, dtype), shape, random);
  }
}

TEST_P(Formats, PackingPadsByAtMostATileASide) {
  const MXFP4 w{{nullptr, u8, device(), {128, 5760, 1440}},
                {nullptr, u8, device(), {128, 5760, 90}}};
  EXPECT_LE(packed_size(w), std::size_t{128} * 5760 * (1440 + 90) + (std::size_t{256} << 20));
}

TEST_P(Formats, ZeroSizes) {
  Random random(5);
  for (const Shape& shape : {Shape{0, 64}, {3, 0}, {0, 3, 64}}) {
    TestMatrix q = check_quantize(TestTensor(device(), bf16, shape), Rounding::even);
    check_dequantize(q, shape, f32);
    for (const DType dtype : {bf16, mxfp4})
      check_round_trip({dtype, Storage::packed}, {dtype}, shape, random);
  }
}

}  // namespace
}  // namespace nybl::test

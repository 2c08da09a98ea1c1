// `quantize` and `dequantize` give the bytes that the reference and the CPU give.

#include <bit>
#include <cmath>

#include "harness.h"
#include "nybl/reference.h"

namespace nybl::test {
namespace {

using enum DType;

const std::vector<DType> kFloats{bf16, f16, f32};
const std::vector<Rounding> kRules{Rounding::even, Rounding::floor, Rounding::rceil,
                                   Rounding::ceil};

Shape shape_of(const Tensor& tensor) {
  return {tensor.shape.begin(), tensor.shape.begin() + tensor.rank};
}

Bytes downloaded(const TestTensor& tensor) {
  tensor.download();
  EXPECT_TRUE(tensor.surroundings_intact());
  return tensor.bytes();
}

void check_quantize(const TestTensor& x, Rounding rule, const MatrixSpec& spec = {mxfp4}) {
  const TestMatrix got(kRocm, spec, shape_of(x.host()));
  const TestMatrix want({}, {mxfp4}, shape_of(x.host()));
  x.upload();
  fence(x.view(), false);
  quantize(x.view(), {got.values().view(), got.scales().view()}, rule);
  const std::pair bytes{downloaded(got.scales()), downloaded(got.values())};

  const MutableMXFP4 on_host{want.values().host(), want.scales().host()};
  reference::quantize(x.host(), on_host, rule);
  EXPECT_EQ(bytes, std::pair(want.scales().bytes(), want.values().bytes()));
  quantize(x.host(), on_host, rule);
  EXPECT_EQ(bytes, std::pair(want.scales().bytes(), want.values().bytes()));
}

/// Zeros differ by their sign, but all NaNs are one.
std::vector<std::uint64_t> bits_of(const TestTensor& tensor) {
  std::vector<std::uint64_t> bits;
  for (const double value : support::values(tensor.host())) {
    bits.push_back(std::isnan(value) ? ~0ULL : std::bit_cast<std::uint64_t>(value));
  }
  return bits;
}

void check_dequantize(TestMatrix& q, const Shape& shape, DType dtype, const Layout& layout = {}) {
  const TestTensor got(kRocm, dtype, shape, layout);
  const TestTensor want({}, dtype, shape);
  q.upload();
  fence(q.values().view(), false);
  fence(q.scales().view(), false);
  dequantize(std::get<MXFP4>(q.view()), got.view());
  downloaded(got);

  reference::dequantize(std::get<MXFP4>(q.host()), want.host());
  EXPECT_EQ(bits_of(got), bits_of(want));
  dequantize(std::get<MXFP4>(q.host()), want.host());
  EXPECT_EQ(bits_of(got), bits_of(want));
}

Shape random_shape(Random& random) {
  Shape shape{random.integer(1, 40),
              2 * core::round_up(random.integer(1, 100), pick<int>(random, {1, 16}))};
  if (random.integer(0, 2) == 0) shape.insert(shape.begin(), random.integer(1, 3));
  return shape;
}

// A row has one exponent, from below FP32's subnormals to past its largest. Its blocks have maxima
// at, under and over each rule's threshold, among every tie and the neighbours of each.
TEST_F(Gfx950, QuantizeAtEveryExponentAndTie) {
  Random random(1);
  for (const DType dtype : kFloats) {
    const double last_bit = dtype == bf16 ? 0x1p-7 : dtype == f16 ? 0x1p-10 : 0x1p-23;
    const TestTensor x(kRocm, dtype, {282, 128});
    x.fill([&](const Dims& index) {
      const std::int64_t largest = 16 + 4 * (index[1] / 32);
      const std::int64_t quarters =
          index[1] % 32 == 9 ? largest : random.integer(-largest, largest);
      const double nudge = 1 + last_bit * static_cast<double>(random.integer(-1, 1));
      return std::ldexp(static_cast<double>(quarters) * nudge, index[0] - 157);
    });
    x.set({150, 31}, std::nan(""));
    for (const Rounding rule : kRules) check_quantize(x, rule);
  }
}

TEST_F(Gfx950, DequantizeEveryCodeUnderEveryScale) {
  TestMatrix q(kRocm, {mxfp4}, {256, 16});
  q.values().fill([](const Dims& index) { return 16.0 + 34 * index[1]; });
  q.scales().fill([](const Dims& index) { return static_cast<double>(index[0]); });
  for (const DType dtype : kFloats) check_dequantize(q, {256, 16}, dtype);
}

TEST_F(Gfx950, ConversionsOfRandomShapesAndStrides) {
  Random random(2);
  for (int trial = 0; trial < 40 && !failed_enough(); ++trial) {
    SCOPED_TRACE(trial);
    const TestTensor x(kRocm, pick(random, kFloats), random_shape(random), random_layout(random));
    x.fill(Data::normal, random, std::exp2(4 * random.normal()));
    check_quantize(
        x, pick(random, kRules),
        {mxfp4, Storage::plain, random_layout(random, false), random_layout(random, false)});

    const bool shuffled = trial % 10 == 0;
    const Shape shape = shuffled ? Shape{2, 48, 320} : random_shape(random);
    TestMatrix q(
        kRocm,
        shuffled ? MatrixSpec{mxfp4, Storage::preshuffled} : random_matrix(random, mxfp4, false),
        shape);
    q.fill(Data::normal, random);
    check_dequantize(q, shape, pick(random, kFloats), random_layout(random, false));
  }
}

TEST_F(Gfx950, WorkgroupsLoopOverGroups) {
  Random random(3);
  const TestTensor x(kRocm, bf16, {1030, 1, 2});
  x.fill(Data::normal, random);
  check_quantize(x, Rounding::even);
  EXPECT_LT(machine().launches.back().workgroups, 1030);
}

}  // namespace
}  // namespace nybl::test

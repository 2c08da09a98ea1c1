// Float activations are multiplied as they are, whatever the weights' scales.

#include <cmath>
#include <limits>

#include "harness.h"

namespace nybl::test {
namespace {

using enum DType;
using testing::ElementsAre;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// With one weight in each row of w, an output is a single product, which FP32 holds.
void keep_diagonal(const FencedGemm& test) {
  test.w.values().fill([](const Dims& index) {
    const std::int64_t column = index[0] % 32;
    const std::int64_t code = 1 + index[0] % 15;
    return index[1] == column / 2 ? static_cast<double>(code << column % 2 * 4) : 0;
  });
}

TEST_F(Gfx950, EveryBitOfAFloatCounts) {
  // FP16 has an exponent of −24 only in its subnormals.
  for (const auto& [x, bits] : {std::pair{bf16, 8}, {f16, 11}}) {
    for (const GemmKernel& kernel : {GemmKernel{x, 64, 128}, {x, 32, 16, 8}}) {
      FencedGemm test(exact(x, 30, 32, 32));
      Random random(bits);
      const std::int64_t most = (1 << bits) - 1;
      test.x.values().fill([&](const Dims& index) {
        const std::int64_t significand = index[1] == 0 ? most : random.integer(-most, most);
        return std::ldexp(static_cast<double>(significand), index[0] - 24);
      });
      keep_diagonal(test);
      test.w.scales().fill([](const Dims& index) { return 40.0 + 6 * index[0]; });
      EXPECT_TRUE(test.passes(kernel.options()));
      EXPECT_THAT(take_launches(), ElementsAre(kernel.symbol()));
    }
  }
}

TEST_F(Gfx950, FloatsMeetScalesOfTheWholeRange) {
  for (const DType type : {bf16, f16}) {
    for (const auto& [x, scale, product] : {std::tuple{0x1p15, 0, 0x1p-107},
                                            {0x1p-14, 254, 0x1p118},
                                            {0.0, 255, std::nan("")},
                                            {kInfinity, 127, kInfinity},
                                            {-kInfinity, 200, -kInfinity}}) {
      GemmSpec spec = ones(1, 1, 32);
      spec.x.dtype = type;
      FencedGemm test(spec);
      test.x.values().fill(x);
      test.w.scales().fill(scale);
      EXPECT_TRUE(test.gives(product));
    }
  }
}

TEST_F(Gfx950, NanAmongFloatsStaysInItsRowAndColumn) {
  for (const DType type : {bf16, f16}) {
    FencedGemm test(exact(type, 40, 40, 328));
    test.x.values().set({17, 327}, std::nan(""));
    test.w.scales().set({3, 10}, 255);
    EXPECT_TRUE(test.passes());
    EXPECT_TRUE(test.passes({.config = {64, 128}}));
  }
}

// The README's first example, with fewer weights. Its sums are rounded.
TEST_F(Gfx950, QuantizeThenPackThenMultiply) {
  GemmSpec spec = exact(bf16, 3, 80, 2880, Storage::packed);
  spec.data = Data::normal;
  spec.out = bf16;
  GemmCase test(kRocm, spec);
  const TestTensor weight(kRocm, bf16, {spec.n, spec.k});
  Random random(1);
  weight.fill(Data::normal, random);
  weight.upload();
  quantize(weight.view(), {test.w.values().view(), test.w.scales().view()});
  test.w.values().download();
  test.w.scales().download();
  EXPECT_TRUE(test.passes());
  EXPECT_THAT(take_launches(),
              ElementsAre("nybl_quantize", "nybl_relayout", "nybl_gemm_bf16_16x16"));
}

}  // namespace
}  // namespace nybl::test

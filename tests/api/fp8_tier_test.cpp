// FP8 weights under "fast", in products and layers large enough for Hopper's FP8 tensor cores.
#include "tests/support/device_test.h"
#include "tests/support/feed_forward_case.h"
#include "tests/support/gemm_case.h"

namespace nybl::test {
namespace {

using enum DType;

class Fp8Tier : public DeviceTest {
 protected:
  static constexpr int kRowStep = 97;

  /// K ends within a k-block's first packed tile.
  static GemmSpec product(const Format& w, DType x = bf16) {
    return {.m = sized(30, 3200),
            .n = sized(72, 1544),
            .k = sized(290, 4130),
            .x = {x},
            .w = stored(w, x == bf16 ? Storage::packed : Storage::plain),
            .row_step = sized(1, kRowStep)};
  }

  static void check(Case& test) {
    if (on_gpu()) {
      EXPECT_TRUE(test.launches({.tier = "fp8"}, kFast));
    }
    EXPECT_TRUE(test.passes(kFast));
  }
};

NYBL_INSTANTIATE_ON_EVERY_DEVICE(Fp8Tier);

TEST_P(Fp8Tier, TakesEveryScalingThatHoldsFor128K) {
  for (int turn = 0; const Format& w : scalings_of(fp8)) {
    GemmCase test(device(), product(w, ++turn % 2 == 0 ? bf16 : f16));
    const int side = w.scaling.block.cols;
    if (side == kWhole || side % 128 == 0) {
      check(test);
    } else if (on_gpu()) {
      EXPECT_FALSE(test.launches({.tier = "fp8"}, kFast));
    }
  }
}

TEST_P(Fp8Tier, EveryConfig) {
  GemmSpec spec = product(fp8);
  spec.out = bf16;
  spec.bias = f32;
  GemmCase test(device(), spec);
  check(test);
  if (is_large()) {
    EXPECT_TRUE(test.passes_with_every_config(kFast));
  }
}

TEST_P(Fp8Tier, ScalesMayBeZeroNegativeNanOrFarApart) {
  const auto factors = {0.0, -1.0, 0x1p-100, 0x1p-40, 0x1p40, 0x1p90, kNan};
  GemmSpec spec = product(fp8);
  spec.random = false;
  GemmCase test(device(), spec);
  test.w.multiply_scales([&](const Dims& block) {
    // The first, the last, and some between; the last rows have nothing else.
    const bool is_edited = block[1] % 8 == 0 || block[0] >= 7;
    return is_edited ? std::data(factors)[block[0] % factors.size()] : 1;
  });
  check(test);
}

TEST_P(Fp8Tier, NanStaysInItsRowAndColumn) {
  GemmCase test(device(), product(fp8));
  test.x.values().set({sized(7, kRowStep), 100}, kNan);
  test.w.values().set({70, 289}, 0x7F);
  check(test);
}

TEST_P(Fp8Tier, GroupsAndRowsPastThem) {
  GemmSpec spec = product(fp8);
  spec.ends = is_large() ? std::vector{5, 5, 700, 3001} : std::vector{5, 5, 9, 20};
  GemmCase test(device(), spec);
  check(test);
}

TEST_P(Fp8Tier, Layers) {
  for (const DType w : {fp8, mxfp4}) {
    for (const int turn : {0, 1, 2}) {
      FeedForwardCase test(device(), {.m = sized(20, 2100),
                                      .d = sized(96, 1568),
                                      .h = sized(160, 864),
                                      .x = {turn == 1 ? f16 : bf16},
                                      .w = {w, Storage::packed},
                                      .experts = 5,
                                      .top_k = 3,
                                      .bias = bf16,
                                      .activation = kEveryActivation[turn],
                                      .gated = turn != 2,
                                      .weigh_input = turn == 1,
                                      .row_step = sized(1, kRowStep)});
      check(test);
      if (turn == 0 && is_large()) {
        EXPECT_TRUE(test.passes_with_every_config(kFast));
      }
    }
  }
}

TEST_P(Fp8Tier, ALayerTakesFp8Activations) {
  for (const std::int64_t tokens : {3, 70}) {
    const FeedForwardSpec spec{
        .m = tokens, .d = 296, .h = 160, .w = {fp8, Storage::packed}, .experts = 3};
    FeedForwardCase test(device(), spec);
    TestMatrix x(device(), stored(kFp8Activations), {tokens, spec.d});
    Random random(5);
    x.fill(Data::normal, random);
    x.upload();
    dequantize(support::as_scaled(x.host()), test.x.values().host());
    EXPECT_TRUE(test.passes());
    const Bytes want = test.result();

    MoeArgs args = test.moe_args();
    args.x = x.values().view();
    args.x_scales = x.scales().view();
    EXPECT_EQ(explain(args).front().kernel, "dequantize");
    const Scratch scratch(device(), workspace_size(args));
    test.reset_outputs();
    moe(args, scratch.context());
    scratch.stream.synchronize();
    EXPECT_TRUE(test.is_right());
    EXPECT_EQ(test.result(), want);
  }
}

}  // namespace
}  // namespace nybl::test

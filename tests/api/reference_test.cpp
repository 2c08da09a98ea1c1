// The reference and the comparison judge all other tests, so they are checked against known values.
#include "nybl/reference.h"

#include <cmath>

#include "support/floats.h"
#include "tests/support/device_test.h"
#include "tests/support/gemm_case.h"

namespace nybl::test {
namespace {

using enum DType;

TEST(Reference, DecodesTheLowNibbleFirst) {
  const std::uint8_t codes[] = {0x21, 0xF7};
  const std::uint8_t scale = 128;
  const float x[] = {1, 10, 100, 1000};
  const float bias = 0.5;
  Table out(1, 1);
  reference::gemm({Tensor(x, f32, {}, {1, 4}),
                   MXFP4{{codes, u8, {}, {1, 2}}, {&scale, u8, {}, {1, 1}}}, out.view(),
                   Tensor(&bias, f32, {}, {1})});
  EXPECT_EQ(out.at(0, 0), 2 * (0.5 + 10 + 600 - 6000) + 0.5);
}

TEST(Reference, QuantizesTiesToEvenUnderEachRule) {
  float x[] = {0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -4};
  Bytes codes(4);
  std::uint8_t scale = 0;
  const auto run = [&](Rounding rounding) {
    reference::quantize({x, f32, {}, {1, 8}},
                        {{codes.data(), u8, {}, {1, 4}}, {&scale, u8, {}, {1, 1}}}, rounding);
    return scale;
  };
  EXPECT_EQ(run(Rounding::even), 127);
  EXPECT_EQ(codes, (Bytes{0x20, 0x42, 0x64, 0xE6}));
  for (const auto& [largest, scales] : {std::pair<float, Bytes>{6, {127, 127, 127, 128}},
                                        {6.5, {127, 127, 128, 128}},
                                        {7, {128, 127, 128, 128}},
                                        {8, {128, 128, 128, 128}}}) {
    x[0] = largest;
    EXPECT_EQ((Bytes{run(Rounding::even), run(Rounding::floor), run(Rounding::rceil),
                     run(Rounding::ceil)}),
              scales);
  }
}

TEST(Reference, RoundsOutputsOnce) {
  Random random(1);
  const float one = 1;
  for (int trial = 0; trial < 3000; ++trial) {
    const DType dtype = trial % 2 == 0 ? bf16 : f16;
    const auto x = static_cast<float>(
        std::ldexp(random.integer(-5000, 5000),
                   static_cast<int>(random.integer(-40, 10)) * (dtype == bf16 ? 4 : 1)));
    std::uint16_t out = 0;
    reference::gemm(
        {Tensor(&x, f32, {}, {1, 1}), Tensor(&one, f32, {}, {1, 1}), {&out, dtype, {}, {1, 1}}});
    ASSERT_EQ(support::load(&out, dtype), support::round_to(dtype, x)) << x;
  }
}

TEST(Reference, ReadsPreshuffledWeights) {
  Random random(2);
  TestMatrix q({}, {mxfp4, Storage::preshuffled}, {48, 320});
  q.fill(Data::normal, random);
  q.upload();
  Table shuffled(48, 320);
  Table plain(48, 320);
  reference::dequantize(std::get<MXFP4>(q.view()), shuffled.view());
  reference::dequantize(std::get<MXFP4>(q.host()), plain.view());
  EXPECT_EQ(shuffled.values, plain.values);
}

/// One token of 1, so that the weights are the activation's inputs.
double hidden_value(const Activation& activation, std::optional<float> gate, float up) {
  const float one = 1;
  const auto scalar = [](const float& value) { return Tensor(&value, f32, {}, {1, 1}); };
  FeedForward ffn{
      .gate = std::nullopt, .up = scalar(up), .down = scalar(one), .activation = activation};
  if (gate) ffn.gate = scalar(*gate);
  Table out(1, 1);
  reference::swiglu({scalar(one), ffn, out.view()});
  return out.at(0, 0);
}

TEST(Reference, ActivationsGiveWhatTorchGivesInFloat64) {
  using enum ActivationKind;
  struct Known {
    Activation activation;
    double f_of_minus_1_5;
    double f_of_3;
    double h_of_3_and_minus_30;
  };
  for (const Known& known : {Known{{}, -0.27363828571, 2.85772238047, -85.731671414},
                             {{.alpha = 1.5, .limit = 2, .up_offset = 1},
                              -0.143024197349,
                              1.90514825364,
                              -1.90514825364},
                             {{.kind = gelu}, -0.100210801903, 2.99595030591, -89.8785091772},
                             {{.kind = gelu_tanh}, -0.10042842302, 2.99636260792, -89.8908782375},
                             {{.kind = relu2}, 0, 9, -270},
                             {{.kind = situ}, -0.261494144416, 2.42010583489, -50.4383094678},
                             {{.limit = 2, .kind = swiglustep}, -0.27363828571, 2, -4}}) {
    SCOPED_TRACE(static_cast<int>(known.activation.kind));
    Activation ungated = known.activation;
    ungated.up_offset = 0;
    EXPECT_NEAR(hidden_value(ungated, std::nullopt, -1.5), known.f_of_minus_1_5, 1e-9);
    EXPECT_NEAR(hidden_value(ungated, std::nullopt, 3), known.f_of_3, 1e-9);
    EXPECT_NEAR(hidden_value(known.activation, 3, -30), known.h_of_3_and_minus_30, 1e-9);
    EXPECT_TRUE(std::isnan(hidden_value(known.activation, kNan, 1)));
    EXPECT_TRUE(std::isnan(hidden_value(known.activation, 1, kNan)));
  }
}

TEST(Reference, RefusesWhatItCannotRead) {
  Table out(1, 1);
  const float x = 1;
  const Tensor on_host(&x, f32, {}, {1, 1});
  const Tensor on_gpu(&x, f32, {DeviceType::cuda}, {1, 1});
  EXPECT_TRUE(fails_with(
      [&] {
        reference::gemm({on_gpu, on_gpu, out.view()});
      },
      {"x: expected device cpu"}));
  EXPECT_TRUE(fails_with(
      [&] {
        reference::gemm({on_host, Packed{}, out.view()});
      },
      {"w: ", "unpacked"}));
}

TEST(Comparison, NoticesOneMissingProductAndOneStrayByte) {
  GemmCase test({}, {.m = 20, .n = 70, .k = 512, .out_layout = {.padding = 1}});
  test.x.values().set({7, 100}, 1);
  test.w.values().set({33, 100}, 1);
  ASSERT_TRUE(test.passes());
  float* const element = static_cast<float*>(test.out.view().data) + 7 * 71 + 33;
  const float right = *element;
  *element = right - 1;
  EXPECT_NE(std::string(test.is_right().message()).find("1 of 1400 wrong"), std::string::npos);
  *element = right * (1 + 0x1p-23F);
  EXPECT_TRUE(test.is_right());
  element[70 - 33] = 0;
  EXPECT_FALSE(test.is_right());
}

}  // namespace
}  // namespace nybl::test

// Every activation, with and without a gate.
#include <algorithm>
#include <cmath>

#include "tests/support/device_test.h"
#include "tests/support/feed_forward_case.h"

namespace nybl::test {
namespace {

using enum DType;
using enum Storage;

/// Completes `spec` in each way, and calls `visit(test, number of the activation)`.
void for_each_activation(Device device, FeedForwardSpec spec,
                         const std::function<void(FeedForwardCase&, std::size_t)>& visit) {
  for (const bool gated : {true, false}) {
    for (std::size_t number = 0; number < kEveryActivation.size() && !failed_enough(); ++number) {
      spec.gated = gated;
      spec.activation = kEveryActivation[number];
      FeedForwardCase test(device, spec);
      visit(test, number);
    }
  }
}

NYBL_ON_EVERY_DEVICE(Activations);

/// The kind is chosen when the kernel runs, so the kinds share out the Configs.
TEST_P(Activations, EveryConfig) {
  for (const std::optional<std::int64_t> experts : {std::optional<std::int64_t>(), {3}}) {
    for (const DType w : {bf16, mxfp4}) {
      if (!on_gpu() && experts.has_value() != (w == mxfp4)) continue;
      const FeedForwardSpec spec{.m = sized(20, 275),
                                 .d = sized(64, 544),
                                 .h = sized(224, 608),
                                 .w = {w, packed},
                                 .experts = experts,
                                 .bias = f32};
      for_each_activation(device(), spec, [](FeedForwardCase& test, std::size_t number) {
        EXPECT_TRUE(test.passes());
        const std::vector<Config> all = test.configs();
        for (; number < all.size() && !failed_enough(); number += kEveryActivation.size()) {
          EXPECT_TRUE(test.passes({.config = all[number]}));
        }
      });
    }
  }
}

TEST_P(Activations, FollowTheSumOfASplitK) {
  for (const DType x : float_types()) {
    const FeedForwardSpec spec{.m = x == bf16 ? sized(3, 59) : 7,
                               .d = sized(128, 4128),
                               .h = 264,
                               .x = {x},
                               .w = {x == bf16 ? x : mxfp4}};
    for_each_activation(device(), spec, [](FeedForwardCase& test, std::size_t) {
      for (const Config& config : {Config{.split_k = 1}, {.split_k = 4}}) {
        EXPECT_TRUE(test.launches({.config = config}, {.config = config}));
        EXPECT_TRUE(test.passes({.config = config}));
      }
    });
  }
}

/// No Config names the tile of 32 features, which Hopper takes for a few dozen tokens.
TEST_P(Activations, LayersTooSmallForWholeSlabs) {
  const FeedForwardSpec spec{.m = 50, .d = sized(64, 512), .h = sized(61, 3501), .bias = bf16};
  for_each_activation(device(), spec, [](FeedForwardCase& test, std::size_t) {
    EXPECT_TRUE(test.passes());
    if (!on_gpu() || !test.args().ffn.gate) return;
    EXPECT_TRUE(test.launches({.config = {.tile_n = 32}}));
  });
}

TEST_P(Activations, EightBitTier) {
  const FeedForwardSpec spec{.m = sized(12, 4300),
                             .d = sized(128, 2208),
                             .h = sized(224, 2272),
                             .w = {mxfp4, packed},
                             .bias = bf16,
                             .row_step = sized(1, 211)};
  for_each_activation(device(), spec, [](FeedForwardCase& test, std::size_t) {
    EXPECT_TRUE(test.launches(fast_tier(), kFast));
    EXPECT_TRUE(test.passes(kFast));
  });
}

/// Its 160 accumulators leave no registers for the usual loop over a tile's parts.
TEST_P(Activations, HoppersTallestTile) {
  if (!on_gpu()) GTEST_SKIP() << "the tile is Hopper's";
  const Config tall{.tile_m = 160, .tile_n = 128};
  const FeedForwardSpec spec{.m = 1500,
                             .d = 1056,
                             .h = 1184,
                             .w = {mxfp4, packed},
                             .experts = 9,
                             .top_k = 2,
                             .bias = bf16,
                             .row_step = 13};
  for_each_activation(device(), spec, [&](FeedForwardCase& test, std::size_t) {
    EXPECT_TRUE(test.passes());
    if (!test.args().ffn.gate) return;
    for (const Precision precision : {Precision::full, Precision::fast}) {
      const Options options{.precision = precision, .config = tall, .down_config = Config{}};
      const char* tier = precision == Precision::fast ? "fp8" : "bf16";
      EXPECT_TRUE(test.launches({.tier = tier, .config = tall}, options));
      EXPECT_TRUE(test.passes(options));
    }
  });
}

TEST_P(Activations, RandomShapesAndStrides) {
  Random random(1);
  for (int trial = 0; trial < sized(18, 96) && !failed_enough(); ++trial) {
    const DType x = pick(random, float_types());
    FeedForwardSpec spec = random_feed_forward(random, x, pick<DType>(random, {x, mxfp4}));
    spec.m = std::min(spec.m, sized(40, 200));
    spec.activation = kEveryActivation[trial % kEveryActivation.size()];
    spec.activation.limit = pick<float>(random, {1, 2.5, Activation{}.limit});
    spec.activation.up_offset = pick<float>(random, {0, 0.5});
    if (spec.activation.kind == ActivationKind::swiglustep) spec.activation.alpha = 1.5;
    spec.gated = random.integer(0, 1) == 1;
    if (!spec.gated) spec.fusion = Fusion::none;
    if (random.integer(0, 1) == 1) spec.experts = random.integer(1, 4);
    FeedForwardCase test(device(), spec);
    EXPECT_TRUE(test.passes());
    if (HasFailure()) continue;
    EXPECT_TRUE(test.passes({.config = pick(random, test.configs())}));
  }
}

TEST_P(Activations, ZeroSizesWithoutAGate) {
  for (const std::optional<std::int64_t> experts : {std::optional<std::int64_t>(), {3}}) {
    for (const auto& [m, d, h] : {Dims{0, 64, 64}, {5, 0, 64}, {5, 64, 0}}) {
      FeedForwardCase test(
          device(), {.m = m, .d = d, .h = h, .experts = experts, .bias = f32, .gated = false});
      EXPECT_TRUE(test.passes());
    }
  }
}

/// (gate, up). Both signs of every scale from tiny to infinite, and a fine sweep of the bend.
std::vector<std::pair<double, double>> extreme_inputs() {
  std::vector<double> values{0, kNan};
  for (const double size : {1e-30, 1e-4, 12.0, 20.0, 50.0, 100.0, 1e3, 1e13, 1e30, kInfinity}) {
    values.insert(values.end(), {size, -size});
  }
  std::vector<std::pair<double, double>> pairs;
  for (const double value : values) pairs.insert(pairs.end(), {{value, -0.75}, {1.25, value}});
  for (int step = -40; step <= 40; ++step) pairs.emplace_back(step * 0.21, step * 0.17 + 0.5);
  return pairs;
}

/// Each token has its own expert, whose biases are the inputs and whose `down` passes h on. So an
/// element's own error shows, which a row's norm would hide.
TEST_P(Activations, ElementByElementUpToInfinity) {
  const auto inputs = extreme_inputs();
  const std::int64_t count = std::ssize(inputs);
  for (const DType x : float_types()) {
    const FeedForwardSpec spec{
        .m = count, .d = 8, .h = 8, .x = {x}, .w = {x}, .experts = count, .top_k = 1, .bias = f32};
    for_each_activation(device(), spec, [&](FeedForwardCase& test, std::size_t) {
      test.x.values().fill(0);
      test.gate_bias.fill([&](const Dims& index) { return inputs[index[0]].first; });
      test.up_bias.fill([&](const Dims& index) { return inputs[index[0]].second; });
      test.down.values().fill(1.0 / 8);
      test.down_bias.fill(0);
      test.ids.fill([](const Dims& index) { return static_cast<double>(index[0]); });
      test.weights.fill(1);

      Expected expected{test.reference(), Table(count, 8)};
      for (std::size_t at = 0; at < expected.want.values.size(); ++at) {
        // Where 1 + erf or 1 + tanh cancels, FP32 leaves an absolute error.
        expected.slack.values[at] = 4e-6 * (std::abs(expected.want.values[at]) + 1);
      }
      EXPECT_TRUE(test.gives(std::vector{expected}));
    });
  }
}

}  // namespace
}  // namespace nybl::test

// `swiglu` and `moe` with FP8, NVFP4 and INT4 weights.
#include "tests/support/device_test.h"
#include "tests/support/feed_forward_case.h"

namespace nybl::test {
namespace {

using enum DType;
using enum Storage;
using Experts = std::optional<std::int64_t>;

constexpr Experts kDenseAndRouted[] = {std::nullopt, 3};

/// With biases, and the least D and H from those given that the weights allow.
FeedForwardSpec layer(const Pairing& types, Storage storage, std::int64_t m, std::int64_t d,
                      std::int64_t h, Experts experts) {
  return {.m = m,
          .d = types.w.fit(d),
          .h = types.w.fit(h),
          .x = stored(types.x),
          .w = stored(types.w, storage),
          .experts = experts,
          .bias = bf16};
}

NYBL_WITH_EVERY_SCALED_FORMAT(ScaledLayers);

TEST_P(ScaledLayers, EveryConfig) {
  for (const Experts& experts : kDenseAndRouted) {
    const std::vector<Pairing> pairings =
        is_large() ? main_pairings(format()) : usual_pairings(format());
    for (const Pairing& types : pairings) {
      FeedForwardCase test(
          device(), layer(types, packed, sized(19, 275), sized(65, 289), sized(129, 545), experts));
      EXPECT_TRUE(&types == pairings.data() ? test.passes_with_every_config()
                                            : test.passes_with_every_tile());
    }
  }
}

TEST_P(ScaledLayers, EveryScalingAndSplit) {
  for (std::size_t turn = 0; const Pairing& types : every_pairing(false)) {
    const Storage storage = ++turn % 5 < 2 ? plain : packed;
    FeedForwardCase test(device(), layer(types, storage, sized(4, 21), sized(129, 545),
                                         sized(65, 577), kDenseAndRouted[turn % 7 % 2]));
    EXPECT_TRUE(is_large() ? test.passes_with_every_split() : test.passes());
    if (failed_enough()) return;
  }
}

TEST_P(ScaledLayers, FewTokens) {
  for (const Pairing& types : is_large() ? main_pairings(format()) : usual_pairings(format())) {
    FeedForwardSpec spec = layer(types, packed, 8, sized(65, 545), sized(129, 289), 5);
    spec.top_k = 4;
    FeedForwardCase test(device(), spec);
    EXPECT_TRUE(is_large() ? test.passes_with_every_tile() : test.passes());
    EXPECT_TRUE(test.passes_with_every_split());
    for (int tokens = 1; tokens < 8 && !failed_enough(); ++tokens)
      EXPECT_TRUE(test.passes_on_first(tokens));
    if (failed_enough()) return;
  }
}

TEST_P(ScaledLayers, EveryActivationWithAndWithoutAGate) {
  for (std::size_t turn = 0; turn < 4 * kEveryActivation.size() && !failed_enough(); ++turn) {
    const bool is_routed = turn % 4 >= 2;
    FeedForwardSpec spec = layer(usual_pairings(format())[turn % 3 / 2], packed,
                                 turn % 8 < 4 ? 3 : 19, 65, 129, kDenseAndRouted[is_routed]);
    spec.activation = kEveryActivation[turn / 4];
    spec.gated = turn % 2 == 0;
    if (is_routed) spec.all_experts = 4;
    spec.weigh_input = is_routed && turn % 5 < 2;
    EXPECT_TRUE(FeedForwardCase(device(), spec).passes());
  }
}

TEST_P(ScaledLayers, SmallAndLargeBatchesInBothPrecisions) {
  for (const Experts& experts : kDenseAndRouted) {
    for (const std::int64_t m : {std::int64_t{1}, sized(40, 2100)}) {
      for (const Pairing& types : usual_pairings(format())) {
        FeedForwardSpec spec = layer(types, packed, m, sized(96, 1056), sized(160, 1120), experts);
        spec.activation = kGptOss;
        spec.row_step = m > 100 ? 29 : 1;
        FeedForwardCase test(device(), spec);
        EXPECT_TRUE(test.passes());
        EXPECT_TRUE(test.passes(kFast));
        if (failed_enough()) return;
      }
    }
  }
}

TEST_P(ScaledLayers, GateAndUpMayShareATensor) {
  for (const Experts& experts : kDenseAndRouted) {
    for (const Fusion fusion : {Fusion::halves, Fusion::alternate_rows}) {
      for (const Pairing& types : usual_pairings(format())) {
        FeedForwardSpec spec = layer(types, plain, 5, 64, 256, experts);
        spec.fusion = fusion;
        EXPECT_TRUE(FeedForwardCase(device(), spec).passes());
      }
    }
  }
}

TEST_P(ScaledLayers, EachMatrixHasScalesOfItsOwn) {
  for (const Experts& experts : kDenseAndRouted) {
    for (const std::int64_t m : {std::int64_t{2}, sized(19, 275)}) {
      for (const bool gate_is_large : {false, true}) {
        FeedForwardSpec spec = layer({bf16, format()}, packed, m, sized(64, 288), 160, experts);
        spec.bias.reset();
        FeedForwardCase test(device(), spec);
        (gate_is_large ? test.gate : test.up).shift(30);
        test.down.shift(-30);
        test.up.multiply_scales([](const Dims& at) { return (at[0] + at[1]) % 2 == 0 ? -1 : 1; });
        EXPECT_TRUE(test.passes()) << (gate_is_large ? "gate" : "up") << " times 2^30";
      }
    }
  }
}

TEST_P(ScaledLayers, NanSpoilsOnlyWhatDependsOnIt) {
  for (const int m : {4, 19}) {
    for (const Pairing& types : usual_pairings(format())) {
      FeedForwardCase test(device(), layer(types, packed, m, 160, 160, 4));
      // Expert 0 is sound, 1 is idle, 2 has NaN in up, and 3 in the last rows of down.
      test.ids.fill([](const Dims& at) {
        return static_cast<double>(at[1] == 0 || at[0] % 4 == 1 ? 0 : at[0] % 4);
      });
      for (const TestMatrix& w : {test.gate, test.up, test.down}) {
        w.multiply_scales([](const Dims& block) { return block[0] == 1 ? kNan : 1; });
      }
      test.up.multiply_scales([](const Dims& block) { return block == Dims{2, 1, 1} ? kNan : 1; });
      const Dims last{3, test.down.scales().host().shape[1] - 1, 0};
      test.down.multiply_scales([&](const Dims& block) { return block == last ? kNan : 1; });
      if (format() == fp8) test.down.values().set({3, 5, 77}, 0x7F);
      test.x.values().set({1, 50}, kNan);
      EXPECT_TRUE(test.passes());
    }
  }
}

TEST_P(ScaledLayers, TheOutputMayBeXItself) {
  for (const int m : {1, 19}) {
    EXPECT_TRUE(FeedForwardCase(device(), layer({bf16, format()}, packed, m, 96, 128, 4))
                    .passes_in_place());
  }
}

TEST_P(ScaledLayers, ManyExpertsAndChoices) {
  for (const int m : {1, 70}) {
    FeedForwardSpec spec = layer({bf16, format()}, packed, m, 32, 32, sized(64, 512));
    spec.top_k = 22;
    EXPECT_TRUE(FeedForwardCase(device(), spec).passes());
  }
}

TEST_P(ScaledLayers, RandomShapesAndStrides) {
  Random random(1);
  for (int trial = 0; trial < sized(12, 40) && !failed_enough(); ++trial) {
    const auto [x, w] = random_pairing(random, false);
    FeedForwardSpec spec = random_feed_forward(random, x.dtype, w);
    if (trial % 2 == 1) {
      spec.experts = random.integer(1, 6);
      if (random.integer(0, 2) == 0) spec.all_experts = random.integer(0, 12);
      spec.weigh_input = random.integer(0, 2) == 0;
    }
    FeedForwardCase test(device(), spec);
    EXPECT_TRUE(test.passes());
    EXPECT_TRUE(test.passes({.config = pick(random, test.configs())}));
  }
}

TEST_P(ScaledLayers, ZeroSizes) {
  for (const Experts& experts : {Experts{}, {3}, {0}}) {
    for (const Storage storage : {plain, packed}) {
      for (const auto& [m, d, h] : {Dims{0, 64, 64}, {5, 0, 64}, {5, 64, 0}, {0, 0, 0}}) {
        EXPECT_TRUE(
            FeedForwardCase(device(), layer({bf16, format()}, storage, m, d, h, experts)).passes());
      }
    }
  }
}

}  // namespace
}  // namespace nybl::test

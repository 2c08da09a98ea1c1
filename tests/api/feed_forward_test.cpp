#include <algorithm>
#include <cmath>

#include "tests/support/device_test.h"
#include "tests/support/feed_forward_case.h"

namespace nybl::test {
namespace {

using enum DType;
using enum Storage;

/// What `swiglu` and `moe` have in common is tested with no experts and with a few.
constexpr std::optional<std::int64_t> kDenseAndRouted[] = {std::nullopt, 3};

NYBL_ON_EVERY_DEVICE(FeedForwardOps);

TEST_P(FeedForwardOps, EveryConfig) {
  for (const auto& experts : kDenseAndRouted) {
    for (const auto& [x, w] : operand_types()) {
      if (x == mxfp4 || (x != bf16 && !on_gpu())) continue;
      FeedForwardCase test(device(), {.m = sized(70, 275),
                                      .d = sized(160, 544),
                                      .h = sized(224, 608),
                                      .x = {x},
                                      .w = {w, packed},
                                      .experts = experts,
                                      .bias = bf16,
                                      .activation = kGptOss});
      EXPECT_TRUE(test.passes_with_every_config());
    }
  }
}

TEST_P(FeedForwardOps, StableConfigsExistAndEachFieldOverridesAlone) {
  for (const auto& experts : kDenseAndRouted) {
    for (const auto& [x, w] : operand_types()) {
      if (x == mxfp4) continue;
      FeedForwardCase test(device(), {40, 128, 192, {x}, {w}, experts});
      for (const Config& config : {Config{16, 64, 64}, Config{64, 64, 64}, Config{.tile_m = 16},
                                   Config{.tile_n = 64}, Config{.tile_k = 64}}) {
        EXPECT_TRUE(test.passes({.config = config}));
        if (failed_enough()) return;
      }
    }
  }
}

TEST_P(FeedForwardOps, GateAndUpMayShareATensor) {
  for (const auto& experts : kDenseAndRouted) {
    for (const Fusion fusion : {Fusion::halves, Fusion::alternate_rows}) {
      for (const DType w : {bf16, mxfp4}) {
        EXPECT_TRUE(FeedForwardCase(device(), {.m = 21,
                                               .d = 96,
                                               .h = 160,
                                               .w = {w},
                                               .experts = experts,
                                               .bias = f32,
                                               .fusion = fusion})
                        .passes());
      }
    }
  }
}

TEST_P(FeedForwardOps, PreshuffledWeights) {
  for (const auto& experts : kDenseAndRouted) {
    EXPECT_TRUE(
        FeedForwardCase(device(), {21, 64, 192, {bf16}, {mxfp4, preshuffled}, experts}).passes());
  }
}

TEST_P(FeedForwardOps, SmallAndLargeBatchesInBothPrecisions) {
  for (const auto& experts : kDenseAndRouted) {
    for (const std::int64_t m : {std::int64_t{1}, std::int64_t{33}, sized(200, 2100)}) {
      for (const auto& [x, w] : {std::pair{bf16, bf16}, {bf16, mxfp4}, {f16, mxfp4}}) {
        FeedForwardCase test(device(), {.m = m,
                                        .d = sized(160, 1056),
                                        .h = sized(288, 1120),
                                        .x = {x},
                                        .w = {w, packed},
                                        .experts = experts,
                                        .bias = bf16,
                                        .activation = kGptOss,
                                        .row_step = m > 100 ? 7 : 1});
        EXPECT_TRUE(test.passes());
        EXPECT_TRUE(test.passes(kFast));
        if (failed_enough()) return;
      }
    }
  }
}

TEST_P(FeedForwardOps, LayersLargeEnoughForEightBitActivations) {
  for (const auto& experts : kDenseAndRouted) {
    for (const DType x : {bf16, f16}) {
      FeedForwardCase test(device(), {.m = sized(100, 4300),
                                      .d = sized(96, 2208),
                                      .h = sized(160, 2272),
                                      .x = {x},
                                      .w = {mxfp4, x == bf16 ? packed : plain},
                                      .experts = experts,
                                      .bias = bf16,
                                      .activation = kGptOss,
                                      .row_step = 29});
      EXPECT_TRUE(test.launches(fast_tier(), kFast));
      EXPECT_TRUE(test.passes(kFast));
    }
  }
}

TEST_P(FeedForwardOps, RandomShapesAndStrides) {
  Random random(1);
  for (int trial = 0; trial < 120 && !failed_enough(); ++trial) {
    const DType x = pick(random, float_types());
    FeedForwardSpec spec = random_feed_forward(random, x, pick<DType>(random, {x, mxfp4}));
    if (trial % 2 == 1) {
      spec.experts = random.integer(1, 6);
      if (random.integer(0, 2) == 0) spec.all_experts = random.integer(0, 12);
      spec.weigh_input = random.integer(0, 2) == 0;
    }
    FeedForwardCase test(device(), spec);
    EXPECT_TRUE(test.passes());
    if (HasFailure()) continue;
    EXPECT_TRUE(test.passes({.config = pick(random, test.configs())}));
  }
}

TEST_P(FeedForwardOps, ZeroSizes) {
  for (const auto& experts : kDenseAndRouted) {
    for (const MatrixSpec& w : {MatrixSpec{bf16}, {mxfp4, packed}}) {
      for (const auto& [m, d, h] : {Dims{0, 64, 64}, {5, 0, 64}, {5, 64, 0}, {0, 0, 0}}) {
        EXPECT_TRUE(FeedForwardCase(
                        device(), {.m = m, .d = d, .h = h, .w = w, .experts = experts, .bias = f32})
                        .passes());
      }
    }
  }
}

TEST_P(FeedForwardOps, NanStaysInItsRow) {
  for (const auto& experts : kDenseAndRouted) {
    for (const DType w : {bf16, mxfp4}) {
      FeedForwardCase test(
          device(),
          {.m = 8, .d = 96, .h = 160, .w = {w}, .experts = experts, .activation = kGptOss});
      test.x.values().set({7, 50}, kNan);
      if (experts) test.ids.set({7, 0}, 1);
      EXPECT_TRUE(test.passes());
      EXPECT_TRUE(test.passes(kFast));
    }
  }
}

NYBL_ON_EVERY_DEVICE(Swiglu);

TEST_P(Swiglu, IronShapes) {
  EXPECT_TRUE(FeedForwardCase(device(), {256, 2048, 2048}).passes());
  EXPECT_TRUE(FeedForwardCase(device(), {64, 1024, 3584}).passes({.config = {16, 64, 64}}));
  for (const int m : {1, 32, 128}) {
    EXPECT_TRUE(
        FeedForwardCase(device(), {m, 1024, sized(896, 3584), {bf16}, {bf16, packed}}).passes());
  }
}

/// No Config names the tile of 32 features, which Hopper takes for a few dozen tokens.
TEST_P(Swiglu, LayersTooSmallForWholeSlabs) {
  for (const std::int64_t m : {33, 50, 64}) {
    for (const std::int64_t h : {sized(96, 3584), sized(61, 3501)}) {
      for (const FeedForwardSpec& spec :
           {FeedForwardSpec{.m = m, .d = sized(64, 512), .h = h},
            {.m = m, .d = sized(64, 512), .h = h, .bias = f32, .activation = kGptOss}}) {
        FeedForwardCase test(device(), spec);
        EXPECT_TRUE(test.passes());
        if (!on_gpu()) continue;
        EXPECT_TRUE(test.launches({.config = {.tile_n = 32}}));
      }
    }
  }
}

TEST_P(Swiglu, EachPartOfTheActivationCountsAlone) {
  for (const Activation& activation : {Activation{.alpha = 2}, {.limit = 0.5}, {.up_offset = 1}}) {
    EXPECT_TRUE(
        FeedForwardCase(device(), {.m = 20, .d = 64, .h = 128, .activation = activation}).passes());
  }
  EXPECT_TRUE(FeedForwardCase(device(), {.m = 20, .d = 64, .h = 128, .bias = f32}).passes());
}

TEST_P(Swiglu, ClampsGateAndUp) {
  for (const auto& [activation, want] :
       {std::pair{Activation{.limit = 10}, -100}, {kGptOss, -42}}) {
    FeedForwardCase test(device(),
                         {.m = 3, .d = 32, .h = 32, .out = f32, .activation = activation});
    test.x.values().fill(1);
    test.gate.values().fill(20.0 / 32);
    test.up.values().fill(-20.0 / 32);
    test.down.values().fill([](const Dims& index) { return index[0] == index[1] ? 1 : 0; });
    EXPECT_TRUE(test.gives(want));
  }
}

TEST_P(Swiglu, HugeGatesDoNotOverflowTheSigmoid) {
  for (const double gate : {-1024.0, 1024.0}) {
    FeedForwardCase test(device(), {.m = 3, .d = 32, .h = 32, .out = f32});
    test.x.values().fill(1);
    test.gate.values().fill(gate / 32);
    test.up.values().fill(1.0 / 32);
    test.down.values().fill(1.0 / 32);
    EXPECT_TRUE(test.passes());
    EXPECT_NEAR(test.out.get({2, 31}), std::max(gate, 0.0), 1e-20);
  }
}

NYBL_ON_EVERY_DEVICE(Moe);

void set_rows(const TestTensor& tensor, const std::vector<std::vector<double>>& rows) {
  tensor.fill([&](const Dims& index) { return rows[index[0] % rows.size()][index[1]]; });
}

TEST_P(Moe, SentinelIdsAreSkippedWhateverTheirWeight) {
  for (const DType ids : {i32, i64}) {
    FeedForwardCase test(
        device(), {.m = 4, .d = 64, .h = 128, .experts = 4, .out = f32, .bias = f32, .ids = ids});
    const double wraps_to_one = ids == i64 ? 0x1p32 + 1 : -0x1p31;
    set_rows(test.ids, {{0, -1}, {-1, -1}, {4, 3}, {wraps_to_one, 2}});
    set_rows(test.weights, {{0.5, 0.5}, {0.5, kNan}, {0.5, 0.5}, {kNan, 0.5}});
    EXPECT_TRUE(test.passes());
    EXPECT_EQ(test.out.get({1, 0}), 0);
    EXPECT_NE(test.out.get({2, 0}), 0);
  }
}

TEST_P(Moe, ExpertBiasIsWeighted) {
  FeedForwardCase test(device(), {.m = 5, .d = 64, .h = 64, .experts = 4, .out = f32, .bias = f32});
  test.down.values().fill(0);
  test.down_bias.fill([](const Dims& index) { return static_cast<double>(index[0] + 1); });
  set_rows(test.ids, {{0, 2}});
  set_rows(test.weights, {{0.25, 0.75}});
  EXPECT_TRUE(test.gives(2.5));
}

TEST_P(Moe, Fp16OverflowsOnlyWhereTheWeightedValueDoes) {
  // The expert gives 131,072.
  for (const DType w : {f16, mxfp4}) {
    for (const std::int64_t m : {1, 70}) {
      FeedForwardCase test(device(), {m, 64, 64, {f16}, {w}, 2, 1});
      Random unused(0);
      for (const auto& [matrix, power] :
           {std::pair{test.gate, -1}, {test.up, -1}, {test.down, 1}}) {
        matrix.fill(Data::ones, unused);
        w == mxfp4 ? matrix.scales().fill(127 + power) : matrix.values().fill(std::exp2(power));
      }
      test.x.values().fill(1);
      test.ids.fill(1);
      test.weights.fill(0.25);
      EXPECT_TRUE(test.gives(32768));
      EXPECT_TRUE(test.gives(32768, {.config = {.split_k = 2}}));
      test.weights.fill(0.5);
      test.upload();
      EXPECT_TRUE(test.gives(kInfinity));
    }
  }
}

TEST_P(Moe, AnExpertMapGivesLocalIndices) {
  for (const DType ids : {i32, i64}) {
    for (const Layout& layout : {Layout{}, {.offset = 1, .step = 2}, {.cols_reversed = true}}) {
      FeedForwardCase test(device(), {.m = 6,
                                      .d = 64,
                                      .h = 64,
                                      .experts = 3,
                                      .out = f32,
                                      .bias = f32,
                                      .small_layout = layout,
                                      .ids = ids,
                                      .all_experts = 8});
      test.down.values().fill(0);
      test.down_bias.fill([](const Dims& index) { return std::pow(10, index[0]); });
      const std::vector<double> map{-1, 2, 3, 0, -7, 0x1p31 - 1, 2, 1};
      test.expert_map.fill([&](const Dims& index) { return map[index[0]]; });
      const double wraps_to_one = ids == i64 ? 0x1p32 + 1 : -0x1p31;
      set_rows(test.ids, {{1, 3}, {7, 0}, {2, 6}, {4, 5}, {-1, 8}, {wraps_to_one, 3}});
      set_rows(test.weights, {{2, 3}, {2, kNan}, {kNan, 3}, {kNan, kNan}, {kNan, kNan}, {kNan, 3}});
      EXPECT_TRUE(test.passes());
      EXPECT_EQ(support::values(slice(test.out.host(), 1, 63, 1)),
                (std::vector<double>{203, 20, 300, 0, 0, 3}));
    }
  }
}

TEST_P(Moe, ExpertMapsAndWeightedInputsAtEveryBatchSize) {
  for (const std::int64_t m : {std::int64_t{1}, std::int64_t{40}, sized(600, 9000)}) {
    for (const auto& [experts, all] : {std::pair{4, 16}, {40, 3}, {70, 4096}, {3, 0}}) {
      FeedForwardCase test(device(), {.m = m,
                                      .d = 32,
                                      .h = 32,
                                      .w = {mxfp4},
                                      .experts = experts,
                                      .top_k = 4,
                                      .bias = bf16,
                                      .all_experts = all,
                                      .weigh_input = experts % 4 == 0});
      EXPECT_TRUE(test.passes());
    }
  }
}

TEST_P(Moe, AWeightedInputLeavesTheBiasesAndTheResultAlone) {
  FeedForwardCase test(
      device(),
      {.m = 5, .d = 32, .h = 32, .experts = 2, .out = f32, .bias = f32, .weigh_input = true});
  test.x.values().fill(1);
  test.gate.values().fill(4);
  test.gate_bias.fill(32);
  test.up.values().fill(0.25);
  test.up_bias.fill(1);
  test.down.values().fill(1.0 / 32);
  test.down_bias.fill(2);
  set_rows(test.ids, {{1, -1}});
  set_rows(test.weights, {{0.25, kNan}});
  EXPECT_TRUE(test.gives((32 + 32) * (2 + 1) + 2));
}

TEST_P(Moe, WeightedInputsWithEveryTypeAndTier) {
  for (const auto& [x, w] : operand_types()) {
    if (x == mxfp4) continue;
    const bool rounds = w == mxfp4;
    FeedForwardCase test(device(), {.m = sized(30, rounds ? 2200 : 275),
                                    .d = sized(160, rounds ? 2208 : 544),
                                    .h = sized(224, rounds ? 2272 : 608),
                                    .x = {x},
                                    .w = {w, packed},
                                    .experts = 3,
                                    .bias = bf16,
                                    .weigh_input = true,
                                    .row_step = sized(1, 29)});
    EXPECT_TRUE(test.passes());
    EXPECT_TRUE(test.passes({.config = {.split_k = 2}}));
    if (!rounds) continue;
    EXPECT_TRUE(test.launches(fast_tier(), kFast));
    EXPECT_TRUE(test.passes(kFast));
  }
}

TEST_P(Moe, TheOutputMayBeXItself) {
  for (const std::int64_t m : {std::int64_t{1}, std::int64_t{19}, sized(300, 3000)}) {
    for (const Layout& layout : {Layout{}, {.transposed = true, .padding = 1, .offset = 1}}) {
      for (const std::int64_t top_k : {0, 1, 3}) {
        FeedForwardCase test(device(), {.m = m,
                                        .d = sized(96, 544),
                                        .h = 128,
                                        .w = {top_k == 1 ? bf16 : mxfp4, packed},
                                        .experts = 4,
                                        .top_k = top_k,
                                        .out_layout = layout,
                                        .weigh_input = top_k == 1});
        EXPECT_TRUE(test.passes_in_place());
      }
    }
  }
}

TEST_P(Moe, NoExpertsOrNoChoicesGiveZeros) {
  EXPECT_TRUE(
      FeedForwardCase(device(), {.m = 5, .d = 64, .h = 64, .experts = 0, .bias = f32}).gives(0));
  EXPECT_TRUE(
      FeedForwardCase(device(), {.m = 5, .d = 64, .h = 64, .experts = 3, .top_k = 0}).gives(0));
  FeedForwardCase skipped(device(), {.m = 5, .d = 64, .h = 64, .experts = 3, .bias = f32});
  skipped.ids.fill(-1);
  EXPECT_TRUE(skipped.gives(0));
}

TEST_P(Moe, ManyExpertsAndChoices) {
  for (const auto& [m, experts, top_k] :
       {Dims{1, 512, 10}, {300, 512, 10}, {70, 4096, 32}, {sized(500, 9000), 128, 8}}) {
    FeedForwardCase test(
        device(),
        {.m = m, .d = 32, .h = 32, .w = {mxfp4}, .experts = experts, .top_k = top_k, .bias = bf16});
    EXPECT_TRUE(test.passes());
  }
}

/// The counts borrow the room of the sorted rows, which take at least a cache line each.
TEST_P(Moe, ManyPairsAreCountedBeforeTheyAreSorted) {
  for (const auto& [m, experts] :
       {std::pair<std::int64_t, std::int64_t>{6000, 1}, {6001, 187}, {16'401, 512}, {70'003, 33}}) {
    for (const bool maps : {false, true}) {
      FeedForwardCase test(device(),
                           {.m = sized(50, m),
                            .d = 8,
                            .h = 8,
                            .experts = experts,
                            .top_k = 4,
                            .small_layout = {.transposed = maps},
                            .ids = maps ? i64 : i32,
                            .all_experts = maps ? std::optional(3 * experts) : std::nullopt});
      EXPECT_EQ(static_cast<bool>(test.launches({.kernel = "count"})), on_gpu()) << test.describe();
      EXPECT_TRUE(test.passes());
    }
  }
}

TEST_P(Moe, AllTokensToOneExpertFitTheWorkspace) {
  FeedForwardCase test(device(),
                       {.m = 8192, .d = 64, .h = 128, .w = {mxfp4, packed}, .experts = 8});
  test.ids.fill(5);
  ASSERT_TRUE(test.passes());
  const std::size_t bytes = test.workspace_size({});
  const Scratch short_by_one(device(), bytes - 1);
  EXPECT_TRUE(fails_with([&] { test.launch(short_by_one.context(), {}); },
                         {"moe: workspace", std::to_string(bytes), std::to_string(bytes - 1)}));
}

TEST_P(Moe, WorkspaceIsLinearInTheTokens) {
  const auto size = [&](std::int64_t tokens) {
    const Packed w{nullptr, mxfp4, device(), 3, {32, 2880, 2880}};
    return workspace_size(MoeArgs{{nullptr, bf16, device(), {tokens, 2880}},
                                  {w, w, w},
                                  {nullptr, i32, device(), {tokens, 4}},
                                  {nullptr, f32, device(), {tokens, 4}},
                                  {nullptr, bf16, device(), {tokens, 2880}}});
  };
  for (const std::int64_t tokens : {1024, 16384})
    EXPECT_LE(size(10 * tokens), 10 * size(tokens) + 65536);
}

}  // namespace
}  // namespace nybl::test

#include <algorithm>
#include <cmath>

#include "nybl/reference.h"
#include "tests/support/device_test.h"
#include "tests/support/feed_forward_case.h"

namespace nybl::test {
namespace {

using enum DType;
using Values = std::vector<double>;

struct RouteSpec {
  std::int64_t tokens = 0;
  std::int64_t experts = 0;
  std::int64_t top_k = 0;
  Routing routing{};
  DType dtype = f32;
  std::optional<DType> bias{};
  Layout layout{};
};

class RouteCase {
 public:
  RouteCase(Device device, const RouteSpec& spec)
      : logits(device, spec.dtype, {spec.tokens, spec.experts}, spec.layout),
        ids(device, i32, {spec.tokens, spec.top_k}, spec.layout),
        weights(device, f32, {spec.tokens, spec.top_k}, spec.layout),
        spec_(spec) {
    Random random(spec.tokens * 4099 + spec.experts);
    logits.fill(Data::normal, random, 1.5);
    if (!spec.bias) return;
    bias = TestTensor(device, *spec.bias, {spec.experts}, spec.layout);
    bias.fill(Data::normal, random, 0.1);
  }

  void run() const {
    logits.upload();
    bias.upload();
    weights.fill(-1);  // Poison would pass for a NaN that was never written.
    weights.upload();
    const support::DeviceStream stream(logits.view().device);
    route({logits.view(), ids.view(), weights.view(), if_present(bias.view()), spec_.routing},
          stream.get());
    ids.download();
    weights.download();
  }

  testing::AssertionResult passes() const {
    run();
    Expected want_ids{Table(spec_.tokens, spec_.top_k)};
    Expected want_weights{want_ids.want, want_ids.want};
    const TestTensor chosen({}, i32, {spec_.tokens, spec_.top_k});
    reference::route({logits.host(), chosen.host(), want_weights.want.view(),
                      if_present(bias.host()), spec_.routing});
    want_ids.want.values = support::values(chosen.host());
    std::ranges::transform(want_weights.want.values, want_weights.slack.values.begin(),
                           [](double weight) { return 1e-5 * std::abs(weight); });

    testing::AssertionResult result = matches(ids.host(), want_ids) << "\n  in the ids";
    if (result) result = matches(weights.host(), want_weights) << "\n  in the weights";
    if (result && !(ids.surroundings_intact() && weights.surroundings_intact())) {
      result = testing::AssertionFailure() << "wrote outside an output";
    }
    return result << " of route T=" << spec_.tokens << " E=" << spec_.experts
                  << " top_k=" << spec_.top_k << ' ' << name(spec_.dtype) << spec_.layout
                  << " scoring=" << static_cast<int>(spec_.routing.scoring)
                  << " normalize=" << spec_.routing.normalize
                  << " groups=" << spec_.routing.top_groups << '/' << spec_.routing.groups
                  << " group_score=" << static_cast<int>(spec_.routing.group_score)
                  << (spec_.bias ? " with bias" : "");
  }

  void set_logits(std::int64_t token, const Values& row) const {
    for (int expert = 0; expert < std::ssize(row); ++expert)
      logits.set({token, expert}, row[expert]);
  }

  TestTensor logits;
  TestTensor bias;
  TestTensor ids;
  TestTensor weights;

 private:
  RouteSpec spec_;
};

constexpr Scoring kScorings[] = {Scoring::softmax, Scoring::sigmoid, Scoring::sqrt_softplus};

NYBL_ON_EVERY_DEVICE(Route);

TEST_P(Route, ModelPresets) {
  const Routing deepseek_v3{Scoring::sigmoid, true, 2.5, 8, 4};
  const Routing deepseek_v4{Scoring::sqrt_softplus, true, 1.5};
  const Routing deepseek_v2{Scoring::softmax, false, 16, 8, 3, GroupScore::max};
  for (const RouteSpec& spec : {RouteSpec{300, 32, 4, {}, bf16},
                                {300, 128, 8},
                                {1, 8, 2},
                                {40, 512, 10},
                                {40, 160, 6, deepseek_v2},
                                {40, 256, 8, deepseek_v3, f32, f32},
                                {40, 384, 6, deepseek_v4, bf16, f32},
                                {3, 4096, 32},
                                {3, 4096, 32, {Scoring::sigmoid, true, 1, 2048, 40}},
                                {3, 32, 32}}) {
    EXPECT_TRUE(RouteCase(device(), spec).passes());
  }
}

TEST_P(Route, RandomShapesAndRules) {
  Random random(1);
  const std::vector<DType> floats{bf16, f16, f32};
  for (int trial = 0; trial < 120 && !failed_enough(); ++trial) {
    const auto groups = pick<int>(random, {1, 1, 2, 3, 8});
    const std::int64_t size = random.integer(groups > 1 ? 2 : 1, 45);
    const auto top_groups = static_cast<int>(random.integer(1, groups));
    RouteSpec spec{
        random.integer(1, 20),
        groups * size,
        random.integer(1, std::min<std::int64_t>(size * top_groups, 12)),
        {kScorings[trial % 3], trial % 2 == 0, pick<float>(random, {1, 2.5}), groups, top_groups},
        pick(random, floats),
        std::nullopt,
        random_layout(random, false)};
    spec.routing.group_score = pick<GroupScore>(random, {GroupScore::top2, GroupScore::max});
    if (trial % 4 < 2) spec.bias = pick(random, floats);
    EXPECT_TRUE(RouteCase(device(), spec).passes());
  }
}

TEST_P(Route, TiesGoToTheLowerId) {
  for (const Scoring scoring : kScorings) {
    const RouteCase test(device(), {1, 96, 4, {scoring, true, 1, 4, 2}});
    test.logits.fill(0.5);
    test.logits.set({0, 70}, 2);
    EXPECT_TRUE(test.passes());
    EXPECT_EQ(support::values(test.ids.host()), (Values{70, 0, 1, 2}));
  }
}

/// Hopper's lanes have every 32nd expert each, and shortlist those that match their best.
TEST_P(Route, ManyExpertsMayTieOrCrowdIntoAFewColumns) {
  for (const std::int64_t experts : {33, 512, 1000, 4096}) {
    for (const std::int64_t top_k : {1, 10, 32}) {
      const RouteCase test(device(), {5, experts, top_k});
      test.logits.fill([](const Dims& at) {
        const std::int64_t expert = at[1], scattered = expert * 7919 % 4099;
        const std::int64_t rows[] = {0, scattered % 3, expert / 300,
                                     expert % 32 < 5 ? scattered : 0, expert % 32 == 7 ? 1 : 0};
        return static_cast<double>(rows[at[0]]) / 4096;
      });
      EXPECT_TRUE(test.passes());
    }
  }
}

TEST_P(Route, GroupsRankByTheirTwoBestOrByTheirBest) {
  for (const auto& [rule, want] :
       {std::pair{GroupScore::top2, Values{2, 3}}, {GroupScore::max, Values{0, 1}}}) {
    const RouteCase test(device(), {1, 4, 2, {.groups = 2, .top_groups = 1, .group_score = rule}});
    test.set_logits(0, {std::log(0.4), std::log(0.02), std::log(0.3), std::log(0.28)});
    EXPECT_TRUE(test.passes());
    EXPECT_EQ(support::values(test.ids.host()), want);
  }
}

TEST_P(Route, GroupsOfOneRankByTheirBest) {
  EXPECT_TRUE(RouteCase(device(), {9, 40, 3, {Scoring::sigmoid, true, 1, 40, 5, GroupScore::max}})
                  .passes());
}

/// With and without each step of the choice, since a back end may skip those that it does not need.
std::vector<RouteSpec> every_rule(Scoring scoring) {
  std::vector<RouteSpec> specs;
  for (const bool normalize : {true, false}) {
    specs.push_back({8, 40, 3, {scoring, normalize}});
    specs.push_back({8, 40, 3, {scoring, normalize}, bf16, f32});
    specs.push_back({8, 40, 3, {scoring, normalize, 2, 4, 2}});
    specs.push_back({8, 40, 3, {scoring, normalize, 2, 4, 1, GroupScore::max}, f16, f32});
  }
  return specs;
}

TEST_P(Route, ANanLogitGivesNanWeightsAndHarmsNoOtherRow) {
  for (const Scoring scoring : kScorings) {
    for (const RouteSpec& spec : every_rule(scoring)) {
      const RouteCase test(device(), spec);
      test.logits.set({7, 33}, kNan);
      test.logits.set({5, 0}, -kNan);
      test.set_logits(2, Values(40, kNan));
      EXPECT_TRUE(test.passes());
      for (const int token : {2, 5, 7}) EXPECT_TRUE(std::isnan(test.weights.get({token, 2})));
      if (failed_enough()) return;
    }
  }
}

TEST_P(Route, ANanBiasGivesNanWeights) {
  const RouteCase test(device(), {3, 40, 2, {Scoring::sigmoid}, f32, f32});
  test.bias.set({33}, kNan);
  EXPECT_TRUE(test.passes());
  EXPECT_TRUE(std::isnan(test.weights.get({2, 1})));
}

TEST_P(Route, InfiniteLogitsAreAFaultWhereTheFormulaMakesThemOne) {
  for (const Scoring scoring : kScorings) {
    for (const RouteSpec& spec : every_rule(scoring)) {
      const RouteCase test(device(), spec);
      test.set_logits(2, Values(40, -kInfinity));
      if (scoring != Scoring::sqrt_softplus) test.logits.set({7, 33}, kInfinity);
      EXPECT_TRUE(test.passes());
      for (const int token : {2, 7}) {
        EXPECT_EQ(std::isnan(test.weights.get({token, 0})), scoring == Scoring::softmax);
      }
      if (failed_enough()) return;
    }
  }
}

TEST_P(Route, AFaultReachesTheLayersOutput) {
  for (const auto& [scoring, fault] : {std::pair{Scoring::softmax, kNan},
                                       {Scoring::softmax, kInfinity},
                                       {Scoring::sigmoid, kNan},
                                       {Scoring::sqrt_softplus, kInfinity}}) {
    const RouteCase router(device(), {3, 4, 2, {scoring}});
    router.set_logits(1, {0, fault, 1, 2});
    router.run();
    FeedForwardCase layer(device(), {.m = 3, .d = 64, .h = 128, .experts = 4});
    layer.ids.fill([&](const Dims& index) { return router.ids.get(index); });
    layer.weights.fill([&](const Dims& index) { return router.weights.get(index); });
    EXPECT_TRUE(layer.passes());
    for (const int token : {0, 1, 2}) EXPECT_EQ(std::isnan(layer.out.get({token, 9})), token == 1);
  }
}

TEST_P(Route, ScoresThatUnderflowWeighNothing) {
  // At −46 a score is about the 1e-20 that joins the sum.
  for (const auto& [logit, weight] : {std::pair{-30.0, 0.5},
                                      {-46.0, 0.339026},
                                      {-60.0, 8.76e-7},
                                      {-800.0, 0.0},
                                      {-kInfinity, 0.0}}) {
    for (const Scoring scoring : kScorings) {
      const RouteCase test(device(), {1, 4, 2, {scoring}, f32, f32});
      test.set_logits(0, {logit, logit, 0, 0});
      test.bias.fill([](const Dims& index) { return index[0] < 2 ? 5.0 - index[0] : 0; });
      EXPECT_TRUE(test.passes()) << "logit " << logit;
      EXPECT_EQ(support::values(test.ids.host()), (Values{0, 1}));
      if (scoring != Scoring::sigmoid) continue;
      EXPECT_NEAR(test.weights.get({0, 1}), weight, 1e-3 * weight + 1e-30);
    }
  }
}

TEST_P(Route, LargeAndMaskedLogits) {
  for (const Scoring scoring : {Scoring::softmax, Scoring::sqrt_softplus}) {
    const RouteCase test(device(), {6, 40, 3, {scoring}});
    test.logits.fill([&](const Dims& index) {
      return index[1] % 3 == 0 ? -kInfinity : 200 + test.logits.get(index);
    });
    EXPECT_TRUE(test.passes());
  }
}

TEST_P(Route, ZeroSizes) {
  for (const RouteSpec& spec : {RouteSpec{0, 8, 2}, {4, 8, 0}, {4, 0, 0}})
    EXPECT_TRUE(RouteCase(device(), spec).passes());
}

}  // namespace
}  // namespace nybl::test

#include <algorithm>
#include <cmath>
#include <limits>

#include "nybl/reference.h"
#include "tests/support/case.h"
#include "tests/support/device_test.h"
#include "tests/support/test_matrix.h"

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

  testing::AssertionResult passes() const {
    logits.upload();
    bias.upload();
    const support::DeviceStream stream(logits.view().device);
    route({logits.view(), ids.view(), weights.view(), if_present(bias.view()), spec_.routing},
          stream.get());
    ids.download();
    weights.download();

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
                  << (spec_.bias ? " with bias" : "");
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
  for (const RouteSpec& spec : {RouteSpec{300, 32, 4, {}, bf16},
                                {300, 128, 8},
                                {1, 8, 2},
                                {40, 512, 10},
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

TEST_P(Route, ANanRowIsSkippedAndHarmsNoOther) {
  for (const Scoring scoring : kScorings) {
    const RouteCase test(device(), {8, 40, 2, {scoring}});
    test.logits.set({7, 33}, std::numeric_limits<double>::quiet_NaN());
    EXPECT_TRUE(test.passes());
    EXPECT_EQ(test.ids.get({7, 1}), -1);
    EXPECT_EQ(test.weights.get({7, 0}), 0);
  }
}

TEST_P(Route, LargeAndMaskedLogits) {
  for (const Scoring scoring : {Scoring::softmax, Scoring::sqrt_softplus}) {
    const RouteCase test(device(), {6, 40, 3, {scoring}});
    test.logits.fill([&](const Dims& index) {
      return index[1] % 3 == 0 ? -std::numeric_limits<double>::infinity()
                               : 200 + test.logits.get(index);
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

// The expert layers of the command's models, as their makers ship them, but with two experts.
#include "support/models.h"

#include "tests/support/device_test.h"
#include "tests/support/feed_forward_case.h"

namespace nybl::test {
namespace {

using enum DType;

class Models : public DeviceTest {
 protected:
  static void check(const std::string& name, const Format& weights) {
    SCOPED_TRACE(name);
    const support::Model& model = support::models().at(name);
    const auto size = [&](std::int64_t real) {
      return weights.fit(sized(core::round_up(real / 32, 32), real));
    };
    FeedForwardCase test(device(), {.m = 10,
                                    .d = size(model.hidden),
                                    .h = size(model.width),
                                    .w = stored(weights, Storage::packed),
                                    .experts = 2,
                                    .bias = model.biases ? std::optional(bf16) : std::nullopt,
                                    .activation = model.activation,
                                    .gated = model.gated});
    test.ids.fill([](const Dims& at) { return static_cast<double>((at[0] + at[1]) % 2); });
    ASSERT_TRUE(test.passes());
    EXPECT_TRUE(test.passes_on_first(1));
  }
};

NYBL_INSTANTIATE_ON_EVERY_DEVICE(Models);
NYBL_INSTANTIATE_WITH_EVERY_SCALED_FORMAT(Models);

TEST_P(Models, ExpertLayersInTheirOwnFormat) {
  using Names = std::vector<std::string>;
  const std::map<DType, Names> shipped{
      {bf16, {"gemma-4-26b", "minimax-m3"}},
      {mxfp4, {"deepseek-v4-flash", "deepseek-v4-pro", "gpt-oss-120b", "gpt-oss-20b", "kimi-k3"}},
      {fp8,
       {"deepseek-v3.2", "glm-5.2", "hy3", "mimo-v2.5", "minimax-m2.7", "mistral-small-4",
        "qwen3-235b-a22b", "qwen3-next-80b", "qwen3.5-35b", "step-3.7-flash"}},
      {nvfp4, {"inkling", "nemotron-3-super"}},
      {int4, {"kimi-k2.6"}}};
  for (const auto& [type, names] : shipped) {
    if ((type == bf16 ? mxfp4 : type) != format()) continue;
    for (const std::string& name : names) {
      const Format& weights = support::models().at(name).weights;
      EXPECT_EQ(weights.dtype, type) << name;
      check(name, weights);
    }
  }
  // Some come in a second quantised format.
  if (format() == fp8) check("nemotron-3-super", fp8);
  if (format() == nvfp4) {
    for (const char* name : {"mistral-small-4", "step-3.7-flash"}) check(name, nvfp4);
  }
  if (format() == int4) check("qwen3.5-35b", {int4, {{1, 128}, f16, true}});
}

}  // namespace
}  // namespace nybl::test

// Expert layers of few tokens, which Hopper runs in one pass over their weights.
#include "tests/support/device_test.h"
#include "tests/support/feed_forward_case.h"

namespace nybl::test {
namespace {

using enum DType;

class FusedLayer : public DeviceTest {
 protected:
  /// One for each kernel, and one for each layout of its tiles.
  static std::vector<Pairing> pairings() {
    std::vector<Pairing> all{{bf16, bf16}, {f16, f16}, {bf16, mxfp4}};
    for (const DType format : {fp8, nvfp4, int4}) {
      for (const Format& w : scalings_of(format)) {
        all.push_back({format == int4 ? w.scaling.dtype : bf16, w});
      }
    }
    return all;
  }

  static FeedForwardSpec layer(const Pairing& types, std::int64_t tokens, std::int64_t d,
                               std::int64_t h, std::int64_t experts, std::int64_t top_k) {
    // Rows of x must be whole vectors.
    return {.m = tokens,
            .d = types.w.fit(core::round_up(d, 8)),
            .h = types.w.fit(h),
            .x = stored(types.x),
            .w = stored(types.w, Storage::packed),
            .experts = experts,
            .top_k = top_k};
  }

  static void check(FeedForwardCase& test) {
    EXPECT_TRUE(test.launches({.kernel = on_gpu() ? "fused_layer" : "gemm"})) << test.describe();
    EXPECT_TRUE(test.passes());
  }
};

NYBL_INSTANTIATE_ON_EVERY_DEVICE(FusedLayer);

TEST_P(FusedLayer, RandomLayers) {
  Random random(31);
  const auto up_to = [&](std::int64_t most) { return random.integer(1, most); };
  const std::vector<Pairing> all = pairings();
  for (std::size_t trial = 0; trial < sized(1, 6) * all.size() && !failed_enough(); ++trial) {
    FeedForwardSpec spec =
        layer(all[trial % all.size()], up_to(trial % 2 == 0 ? 3 : 32), up_to(sized(200, 900)),
              up_to(sized(200, 700)), up_to(9), up_to(5));
    spec.activation = kEveryActivation[up_to(6) - 1];
    spec.weigh_input = up_to(3) == 1;
    if (up_to(2) == 1) spec.bias = up_to(2) == 1 ? f32 : bf16;
    if (up_to(3) == 1) spec.all_experts = 11;
    if (up_to(3) == 1) spec.ids = i64, spec.weights = bf16, spec.out = f32;
    if (up_to(3) == 1) spec.small_layout = spec.out_layout = {.transposed = true, .padding = 1};
    FeedForwardCase test(device(), spec);
    check(test);
  }
}

TEST_P(FusedLayer, AWorkerMayHaveManyGroupsOrManySlices) {
  for (const Pairing& types : {Pairing{bf16, bf16}, {bf16, mxfp4}, {bf16, fp8}}) {
    FeedForwardCase groups(device(), layer(types, 32, 128, 130, sized(30, 700), 8));
    check(groups);
    FeedForwardCase slices(device(), layer(types, 3, 136, sized(300, 9000), 4, 2));
    check(slices);
  }
}

TEST_P(FusedLayer, LongRowsTakeManyLapsOfARing) {
  for (const Pairing& types : pairings()) {
    FeedForwardCase test(device(), layer(types, 9, sized(330, 7100), sized(70, 330), 6, 4));
    check(test);
  }
}

/// Such a scale takes a loop of its own, and each place in a stage has lanes of its own to find it.
TEST_P(FusedLayer, ALargeMxfp4ScaleMayBeInAnyKBlock) {
  for (std::int64_t block = 0; block < 14; ++block) {
    FeedForwardCase test(device(), layer({bf16, mxfp4}, block % 2 == 0 ? 2 : 14, 1792, 64, 1, 1));
    test.up.multiply_scales([&](const Dims& at) { return at[2] == 2 * block + 1 ? 0x1p16 : 1; });
    check(test);
  }
}

TEST_P(FusedLayer, EveryPairMayNameOneExpertOrNone) {
  for (const int id : {2, -1}) {
    for (const std::int64_t tokens : {1, 5, 17, 32}) {
      FeedForwardSpec spec = layer({bf16, mxfp4}, tokens, 200, 200, 3, 6);
      spec.bias = bf16;
      FeedForwardCase test(device(), spec);
      test.ids.fill(id);
      check(test);
    }
  }
}

TEST_P(FusedLayer, NanStaysInItsToken) {
  for (const Pairing& types : {Pairing{bf16, bf16}, {bf16, mxfp4}, {bf16, int4}}) {
    FeedForwardCase test(device(), layer(types, 20, 200, 200, 3, 2));
    test.ids.set({4, 0}, 1);
    test.x.values().set({4, 77}, kNan);
    check(test);
  }
}

TEST_P(FusedLayer, MayOverwriteItsInput) {
  FeedForwardCase test(device(), layer({bf16, mxfp4}, 7, 520, 200, 3, 2));
  check(test);
  EXPECT_TRUE(test.passes_in_place());
}

}  // namespace
}  // namespace nybl::test

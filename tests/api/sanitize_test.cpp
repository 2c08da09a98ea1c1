// Few and small launches that reach every family of kernels, to run under compute-sanitizer.
#include <algorithm>
#include <cmath>

#include "tests/support/device_test.h"
#include "tests/support/feed_forward_case.h"
#include "tests/support/gemm_case.h"
#include "tests/support/list_case.h"

namespace nybl::test {
namespace {

using enum DType;
using enum Storage;

class Sanitize : public DeviceTest {
 protected:
  Sanitize() { GuardedMemory::without_gpu_bands = true; }
  ~Sanitize() override { GuardedMemory::without_gpu_bands = false; }

  /// The default, split-K, and the last config with a cluster.
  static void check_some_configs(Case& test) {
    EXPECT_TRUE(test.passes());
    std::optional<Config> split;
    std::optional<Config> clustered;
    for (const Config& config : test.configs()) {
      if (config.split_k == 2 && !split) split = config;
      if (config.cluster.value_or(Cluster{}) != Cluster{} && config.split_k.value_or(1) == 1)
        clustered = config;
    }
    for (const std::optional<Config>& config : {split, clustered}) {
      if (config) {
        EXPECT_TRUE(test.passes({.config = *config}));
      }
    }
  }
};

NYBL_INSTANTIATE_ON_EVERY_DEVICE(Sanitize);

TEST_P(Sanitize, Gemm) {
  for (const auto& [x, w] : {std::pair{bf16, bf16}, {bf16, mxfp4}, {f16, mxfp4}, {mxfp4, mxfp4}}) {
    GemmCase test(
        device(),
        {.m = 19, .n = 136, .k = 800, .x = {x}, .w = {w, packed}, .out = bf16, .bias = f32});
    check_some_configs(test);
  }
}

TEST_P(Sanitize, KCutAmongAClustersBlocks) {
  GemmCase test(device(), {.m = 59, .n = 168, .k = sized(160, 4128), .out = bf16});
  EXPECT_TRUE(test.passes());
  if (on_gpu()) {
    const Options eight_ways{.config = {.tile_m = 128, .tile_n = 128, .split_k = 8}};
    EXPECT_TRUE(test.launches({.reduction = "cluster"}, eight_ways));
    EXPECT_TRUE(test.passes(eight_ways));
  }
}

TEST_P(Sanitize, UnalignedGemm) {
  const Layout odd{.transposed = true, .padding = 1, .offset = 1};
  for (const DType w : {f16, mxfp4}) {
    EXPECT_TRUE(GemmCase(device(), {.m = 5,
                                    .n = 67,
                                    .k = 70,
                                    .x = {f16, plain, odd},
                                    .w = {w, plain, odd, odd},
                                    .out_layout = odd})
                    .passes());
  }
}

TEST_P(Sanitize, EightBitTiers) {
  const std::int64_t size = sized(40, 1032);
  GemmCase narrow(device(), {size, size, 160, {mxfp4}, {mxfp4}});
  EXPECT_TRUE(narrow.launches(integer_tier()));
  EXPECT_TRUE(narrow.passes());
  GemmCase wide(device(), {size, size, 160, {.dtype = mxfp4, .low_scale = 117}, {mxfp4}});
  EXPECT_TRUE(wide.passes());
  EXPECT_TRUE(wide.launches(fast_tier(), kFast));
  EXPECT_TRUE(wide.passes(kFast));
}

TEST_P(Sanitize, EightBitActivations) {
  GemmCase test(device(), {.m = sized(20, 2056),
                           .n = sized(40, 2312),
                           .k = sized(160, 4258),
                           .w = {mxfp4, packed},
                           .row_step = 257});
  EXPECT_TRUE(test.launches(fast_tier(), kFast));
  EXPECT_TRUE(test.passes(kFast));
}

TEST_P(Sanitize, Conversions) {
  const TestTensor x(device(), bf16, {2, 19, 70});
  TestMatrix q(device(), {mxfp4}, {2, 19, 70});
  const MutableMXFP4 plain_q{q.values().view(), q.scales().view()};
  x.fill(3);
  x.upload();
  quantize(x.view(), plain_q);
  const GuardedMemory storage(device(), packed_size(plain_q), 0, kBufferAlignment);
  unpack(pack(plain_q, storage.buffer()), plain_q);
  x.poison();
  dequantize(plain_q, x.view());
  x.download();
  EXPECT_EQ(support::values(x.host()), std::vector<double>(2 * 19 * 70, 3));
}

TEST_P(Sanitize, Route) {
  const TestTensor logits(device(), f32, {5, 40});
  const TestTensor ids(device(), i32, {5, 3});
  const TestTensor weights(device(), f32, {5, 3});
  logits.fill([](const Dims& index) { return static_cast<double>(index[1]) / 8; });
  logits.set({2, 11}, kNan);
  logits.upload();
  for (const GroupScore rule : {GroupScore::top2, GroupScore::max}) {
    weights.fill(0);
    weights.upload();
    route({.logits = logits.view(),
           .ids = ids.view(),
           .weights = weights.view(),
           .routing = {.groups = 4, .top_groups = 2, .group_score = rule}});
    ids.download();
    weights.download();
    EXPECT_EQ(ids.get({4, 2}), 37);
    EXPECT_TRUE(std::isnan(weights.get({2, 2})));
  }
}

TEST_P(Sanitize, GroupedGemm) {
  for (const DType w : {bf16, mxfp4}) {
    GemmCase test(device(), {.m = 90,
                             .n = 72,
                             .k = 288,
                             .w = {w, packed},
                             .ends = std::vector{3, 3, 80},
                             .bias = bf16});
    check_some_configs(test);
    if (!on_gpu()) continue;
    for (const std::vector<int>& bad : {std::vector{40, 3, 80}, {-9, 3, 1 << 30}}) {
      test.set_ends(bad);
      test.upload();
      for (const int split : {1, 2}) EXPECT_TRUE(test.gives(kNan, {.config = {.split_k = split}}));
    }
  }
}

TEST_P(Sanitize, GemmList) {
  const Layout major{.transposed = true};
  for (const bool list_on_device : {false, true}) {
    ListCase test(device(), {.problems = {{136, 72, 200, 2, 1},
                                          {8, 264, 72},
                                          {0, 8, 8},
                                          {72, 40, 72, 1, 0, major, major, major}},
                             .list_on_device = list_on_device});
    EXPECT_TRUE(test.passes());
    if (!on_gpu()) continue;
    for (const TensormapUpdate update : {TensormapUpdate::smem, TensormapUpdate::gmem}) {
      EXPECT_TRUE(test.passes({.config = {.cluster = Cluster{2, 2}, .tensormap_update = update}}));
    }
  }
}

TEST_P(Sanitize, SwigluAndMoe) {
  for (const std::optional<std::int64_t> experts : {std::optional<std::int64_t>(), {3}}) {
    for (const DType w : {bf16, mxfp4}) {
      FeedForwardCase test(device(), {.m = 19,
                                      .d = 160,
                                      .h = 160,
                                      .w = {w, packed},
                                      .experts = experts,
                                      .bias = bf16,
                                      .activation = kGptOss});
      check_some_configs(test);
    }
  }
}

TEST_P(Sanitize, AFusedLayerReusesItsStagesAndItsX) {
  for (const std::int64_t tokens : {1, 20}) {
    FeedForwardCase test(device(), {.m = tokens,
                                    .d = sized(160, 3648),
                                    .h = 192,
                                    .w = {mxfp4, packed},
                                    .experts = 30,
                                    .top_k = 4});
    EXPECT_TRUE(test.launches({.kernel = on_gpu() ? "fused_layer" : "gemm"})) << test.describe();
    EXPECT_TRUE(test.passes());
  }
}

TEST_P(Sanitize, EveryActivationWithAnExpertMap) {
  for (std::size_t turn = 0; turn < 2 * kEveryActivation.size(); ++turn) {
    FeedForwardCase test(device(), {.m = 9,
                                    .d = 160,
                                    .h = 160,
                                    .w = {turn % 3 == 0 ? bf16 : mxfp4, packed},
                                    .experts = 3,
                                    .bias = bf16,
                                    .activation = kEveryActivation[turn / 2],
                                    .gated = turn % 2 == 0,
                                    .all_experts = 7,
                                    .weigh_input = turn % 4 < 2});
    if (turn < 2) {
      check_some_configs(test);
    } else {
      EXPECT_TRUE(test.passes());
    }
  }
}

TEST_P(Sanitize, ScaledProducts) {
  const Layout odd{.transposed = true, .padding = 1, .offset = 1};
  for (const DType type : {fp8, nvfp4, int4}) {
    for (const auto& [x, w] : gemm_pairings(type)) {
      GemmCase test(device(), {.m = 19,
                               .n = 136,
                               .k = w.fit(sized(161, 545)),
                               .x = stored(x),
                               .w = stored(w, packed),
                               .out = bf16,
                               .bias = f32});
      check_some_configs(test);
    }
    const auto [x, w] = gemm_pairings(type).back();
    GemmSpec spec{90, 67, w.fit(69), stored(x), stored(w), std::vector{3, 3, 80}};
    spec.x.layout = spec.w.layout = spec.w.scale_layout = spec.out_layout = odd;
    EXPECT_TRUE(GemmCase(device(), spec).passes());
  }
}

TEST_P(Sanitize, ScaledLayers) {
  for (const DType type : {fp8, nvfp4, int4}) {
    for (const auto& [x, w] : usual_pairings(type)) {
      for (const auto& [m, experts] :
           {std::pair<int, std::optional<std::int64_t>>{19, {}}, {19, 3}, {2, 3}}) {
        FeedForwardCase test(device(), {.m = m,
                                        .d = w.fit(130),
                                        .h = w.fit(130),
                                        .x = stored(x),
                                        .w = stored(w, packed),
                                        .experts = experts,
                                        .bias = bf16});
        if (x.dtype == bf16 && experts) {
          check_some_configs(test);
        } else {
          EXPECT_TRUE(test.passes());
        }
      }
    }
  }
}

TEST_P(Sanitize, ScaledConversions) {
  for (const DType type : {fp8, nvfp4, int4}) {
    for (const Pairing& pairing : main_pairings(type)) {
      const Shape shape{2, 35, pairing.w.fit(69)};
      const TestTensor x(device(), bf16, shape);
      const TestMatrix q(device(), stored(pairing.w), shape);
      const support::Parts parts = q.plain_parts();
      x.fill(3);
      x.upload();
      quantize(x.view(), parts.scaled());
      const GuardedMemory storage(device(), packed_size(q.view()), 0, kBufferAlignment);
      unpack(pack(q.view(), storage.buffer()), parts.scaled());
      x.poison();
      dequantize(support::as_scaled(q.view()), x.view());
      x.download();
      // Symmetric INT4 is the coarsest, and gives 7/7.5 of it.
      const auto is_near = [](double value) { return std::abs(value - 3) < 0.25; };
      EXPECT_TRUE(std::ranges::all_of(support::values(x.host()), is_near)) << stored(pairing.w);
    }
  }
}

TEST_P(Sanitize, ClaimedTiles) {
  for (const int tile_m : {16, 64}) {
    FeedForwardCase test(device(), {.m = sized(9, 500),
                                    .d = 128,
                                    .h = 128,
                                    .w = {mxfp4, packed},
                                    .experts = sized(3, 400),
                                    .top_k = 4,
                                    .row_step = 5});
    Options options;
    if (on_gpu()) {
      options.config = {.tile_m = tile_m, .tile_n = 128, .split_k = 1, .cluster = Cluster{}};
      EXPECT_TRUE(test.launches({.claims_tiles = true, .has_head_start = true}, options));
    }
    EXPECT_TRUE(test.passes(options));
  }
}

TEST_P(Sanitize, ASortOfTwoLaunches) {
  FeedForwardCase test(device(), {.m = sized(9, 6001), .d = 8, .h = 8, .experts = 5, .top_k = 4});
  EXPECT_EQ(static_cast<bool>(test.launches({.kernel = "count"})), on_gpu());
  EXPECT_TRUE(test.passes());
}

TEST_P(Sanitize, MoeInPlace) {
  FeedForwardCase test(device(), {.m = 9, .d = 160, .h = 160, .experts = 3});
  EXPECT_TRUE(test.passes_in_place());
}

}  // namespace
}  // namespace nybl::test

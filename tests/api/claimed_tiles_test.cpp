// Expert layers of more tiles than SMs. On Hopper blocks claim them, and down has a head start.
#include <algorithm>

#include "tests/support/device_test.h"
#include "tests/support/feed_forward_case.h"

namespace nybl::test {
namespace {

using enum DType;

/// In 16 bits this tile is kept lean for small dense layers: it neither claims nor gathers.
const Config kLeanTile{.tile_m = 64, .tile_n = 64, .tile_k = 64};

class ClaimedTiles : public DeviceTest {
 protected:
  static FeedForwardSpec layer(const Pairing& types, std::int64_t tokens, std::int64_t experts) {
    return {.m = sized(9, tokens),
            .d = types.w.fit(sized(64, 520)),
            .h = types.w.fit(sized(64, 392)),
            .x = stored(types.x),
            .w = stored(types.w, Storage::packed),
            .experts = sized(5, experts),
            .top_k = 4,
            .row_step = sized(1, 3)};
  }

  /// With no split and no cluster, the planner has no other schedule to choose.
  static Options claiming() {
    return on_gpu() ? Options{.config = {.split_k = 1, .cluster = Cluster{}}} : Options{};
  }

  static void check(FeedForwardCase& test, const Options& options = claiming()) {
    EXPECT_TRUE(test.launches({.claims_tiles = on_gpu(), .has_head_start = on_gpu()}, options));
    EXPECT_TRUE(test.passes(options));
  }
};

NYBL_INSTANTIATE_ON_EVERY_DEVICE(ClaimedTiles);

TEST_P(ClaimedTiles, EveryFormatAndTile) {
  for (const Pairing& types :
       {Pairing{bf16, bf16}, {f16, f16}, {bf16, mxfp4}, {bf16, fp8}, {bf16, nvfp4}, {bf16, int4}}) {
    FeedForwardSpec spec = layer(types, 700, 200);
    spec.bias = bf16;
    FeedForwardCase test(device(), spec);
    check(test);
    if (!on_gpu()) continue;
    for (const Config& config : test.configs()) {
      const bool is_lean = !types.w.is_quantized() && config.tile_m == kLeanTile.tile_m &&
                           config.tile_n == kLeanTile.tile_n && config.tile_k == kLeanTile.tile_k;
      if (config.split_k == 1 && config.cluster == Cluster{} && !is_lean)
        check(test, {.config = config});
    }
  }
}

/// The host plans for a usual router. The device may find no second wave, or one long expert.
TEST_P(ClaimedTiles, AnyRouting) {
  const std::int64_t experts = sized(5, 200);
  for (const std::int64_t spread : {std::int64_t{0}, std::int64_t{1}, experts / 5, experts}) {
    for (const std::int64_t busiest :
         {std::int64_t{-1}, std::int64_t{0}, experts / 3, experts - 1}) {
      FeedForwardCase test(device(), layer({bf16, mxfp4}, 700, experts));
      for (std::int64_t token = 0; token < test.ids.host().shape[0]; ++token) {
        for (std::int64_t choice = 0; choice < 4; ++choice) {
          const std::int64_t id =
              choice < 2 || spread == 0 ? busiest : (token * 7 + choice) % spread;
          test.ids.set({token, choice}, static_cast<double>(id));
        }
      }
      check(test);
    }
  }
}

/// A start that came too early would read the last replay's h, or poison.
TEST_P(ClaimedTiles, GraphsReplayWithNewData) {
  Random random(1);
  for (const Pairing& types : {Pairing{bf16, bf16}, {bf16, mxfp4}}) {
    FeedForwardSpec spec = layer(types, 300, 100);
    spec.d = sized(64, 2048);
    spec.row_step = sized(1, 11);
    FeedForwardCase test(device(), spec);
    check(test);
    const Scratch scratch(device(), test.workspace_size(claiming()));
    const support::Work replay = scratch.stream.capture([&] {
      for (int call = 0; call < 2; ++call) test.launch(scratch.context(), claiming());
    });
    for (int round = 0; round < 6; ++round) {
      test.redraw(random);
      test.upload();
      test.reset_outputs();
      if (round % 2 == 0) scratch.memory.poison();
      test.launch(scratch.context(), claiming());
      const Bytes first = test.result();
      test.reset_outputs();
      replay();
      ASSERT_TRUE(test.result() == first) << "replay " << round << ": " << test.describe();
      if (round > 3) {
        EXPECT_TRUE(test.is_right()) << test.describe();
      }
    }
  }
}

TEST_P(ClaimedTiles, APassGathersForKernelsThatCannot) {
  if (!on_gpu()) GTEST_SKIP() << "only Hopper gathers within a GEMM";
  FeedForwardCase test(device(), layer({bf16, bf16}, 700, 20));
  EXPECT_FALSE(test.launches({.kernel = "gather"}));
  for (const Config& config : {kLeanTile, Config{.tile_n = 32}, {.cluster = Cluster{2, 1}}}) {
    const Options options{.config = config, .down_config = Config{}};
    EXPECT_TRUE(test.launches({.kernel = "gather"}, options));
    EXPECT_TRUE(test.launches({.config = config}, options));
    EXPECT_TRUE(test.passes(options));
  }
}

/// There down would overwrite what gate and up still read, or needs a pass over all of h.
TEST_P(ClaimedTiles, NoHeadStartPastAnotherPass) {
  FeedForwardSpec ungated = layer({bf16, bf16}, 700, 200);
  ungated.gated = false;
  FeedForwardSpec narrow = layer({bf16, fp8}, 7000, 200);  // Only its down is worth rounding for.
  narrow.d = sized(64, 1536);
  narrow.h = 128;
  narrow.row_step = sized(1, 31);
  Options options = claiming();
  options.precision = Precision::fast;
  for (const auto& [spec, pass] : {std::pair{ungated, "gather"},
                                   {layer({f16, nvfp4}, 700, 200), "split_f16"},
                                   {narrow, "round"}}) {
    FeedForwardCase test(device(), spec);
    if (on_gpu()) {
      EXPECT_TRUE(test.launches({.kernel = pass}, options));
      EXPECT_TRUE(test.launches({.tier = "bf16", .claims_tiles = true}, options));
      EXPECT_TRUE(std::ranges::none_of(test.explain(options), &Step::has_head_start));
    }
    EXPECT_TRUE(test.passes(options));
  }
}

}  // namespace
}  // namespace nybl::test

#include "hopper/gemm/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

namespace nybl::hopper {
namespace {

constexpr Format kFormats[] = {Format::bf16, Format::f16, Format::mxfp4,
                               Format::int8, Format::fp8, Format::w4a8};

Workload random_workload(std::mt19937& random, Format format, Family family) {
  const auto spread = [&](int bits) { return 1 + random() % (1U << random() % bits); };
  return {.format = format,
          .family = family,
          .tokens = static_cast<std::int64_t>(spread(18)),
          .features = static_cast<std::int64_t>(spread(17)),
          .chunks = static_cast<int>(spread(11)) - 1,
          .groups = random() % 2 == 0 ? 1 : static_cast<int>(spread(12)),
          .sm_count = random() % 2 == 0 ? 132 : 16};
}

TEST(Plan, FollowsEveryConfig) {
  std::mt19937 random(4);
  for (const Format format : kFormats) {
    for (const Family family : {Family::linear, Family::gated, Family::list}) {
      for (const Config& config : configs(format, family)) {
        Workload work = random_workload(random, format, family);
        work.wanted = config;
        const Plan chosen = plan(work);
        ASSERT_TRUE(std::isfinite(chosen.cycles));
        EXPECT_EQ(chosen.tile.tokens, config.tile_m);
        EXPECT_EQ(chosen.tile.features, config.tile_n);
        EXPECT_EQ(chosen.tile.chunks * chunk_elements(format), config.tile_k);
        EXPECT_EQ(chosen.cluster, config.cluster);
        EXPECT_EQ(chosen.split.pieces, config.split_k.value_or(1));
        EXPECT_TRUE(!config.split_k || chosen.split.tail_pieces == 1);
      }
    }
  }
}

TEST(Plan, NeverCutsKOnItsOwnWhenBatchInvariant) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 500; ++trial) {
    Workload work = random_workload(random, kFormats[trial % 3], Family::linear);
    work.batch_invariant = true;
    const Plan chosen = plan(work);
    ASSERT_TRUE(chosen.tile.exists);
    EXPECT_EQ(chosen.split.pieces, 1);
    EXPECT_EQ(chosen.split.tail_pieces, 1);
  }
}

TEST(Plan, HasTheStableConfigs) {
  for (const Format format : {Format::bf16, Format::f16, Format::mxfp4}) {
    for (const Family family : {Family::linear, Family::gated}) {
      EXPECT_TRUE(offers(format, family, {.tile_m = 16, .tile_n = 64, .tile_k = 64}));
      EXPECT_TRUE(offers(format, family, {.tile_m = 64, .tile_n = 64, .tile_k = 64}));
    }
  }
}

TEST(Plan, AnEightBitConfigHasAFallback) {
  for (const Format format : {Format::int8, Format::fp8, Format::w4a8}) {
    for (const Family family : {Family::linear, Family::gated}) {
      for (Config config : configs(format, family)) {
        config.tile_k.reset();
        EXPECT_TRUE(offers(Format::mxfp4, family, config));
      }
    }
  }
}

TEST(Plan, ItsBlocksFitAnSmWhateverRanBefore) {
  std::mt19937 random(6);
  for (int trial = 0; trial < 500; ++trial) {
    Workload work = random_workload(random, kFormats[trial % std::size(kFormats)], Family::linear);
    work.follows_large_blocks = trial % 4 != 0;
    const Plan chosen = plan(work);
    EXPECT_GE(chosen.shared_bytes, chosen.tile.shared_bytes);
    EXPECT_LE(chosen.blocks_per_sm * (chosen.shared_bytes + 1024), kSmBytes);
  }
}

TEST(Tiles, FitTheirSm) {
  for (const Format format : kFormats) {
    for (const Family family : {Family::linear, Family::gated, Family::list}) {
      for (int index = 0; index < kTileCount; ++index) {
        const TileLayout tile = tile_layout(format, family, index);
        if (!tile.exists) continue;
        EXPECT_LE(tile.blocks_per_sm * (tile.shared_bytes + 1024), 228 << 10);
        EXPECT_GE(tile.stages, 3);
        EXPECT_EQ(kSplitChunks % tile.chunks, 0);
      }
    }
  }
}

}  // namespace
}  // namespace nybl::hopper

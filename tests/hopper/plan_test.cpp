#include "hopper/plan/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "hopper/plan/candidates.h"
#include "hopper/plan/pipeline_size.h"

namespace nybl::hopper {
namespace {

constexpr OperandKind kKinds[] = {
    OperandKind::bf16,       OperandKind::f16,   OperandKind::mxfp4, OperandKind::int8,
    OperandKind::fp8,        OperandKind::w4a8,  OperandKind::nvfp4, OperandKind::int4,
    OperandKind::int4_f16,   OperandKind::w8a16, OperandKind::w8a8,  OperandKind::mxfp4_f16,
    OperandKind::mxfp4_plain};
static_assert(std::size(kKinds) == kOperandKindCount);

Workload random_workload(std::mt19937& random, OperandKind kind, Family family) {
  const auto spread = [&](int bits) { return 1 + random() % (1U << random() % bits); };
  return {.kind = kind,
          .family = family,
          .tokens = static_cast<std::int64_t>(spread(18)),
          .features = static_cast<std::int64_t>(spread(17)),
          .k_blocks = static_cast<int>(spread(11)) - 1,
          .groups = random() % 2 == 0 ? 1 : static_cast<int>(spread(12)),
          .sm_count = std::array{132, 132, 114, 16, 2}[random() % 5]};
}

TEST(Plan, FollowsEveryConfig) {
  std::mt19937 random(4);
  for (const OperandKind kind : kKinds) {
    for (const Family family : {Family::linear, Family::gated, Family::list}) {
      for (const Config& config : configs(kind, family)) {
        Workload work = random_workload(random, kind, family);
        work.wanted = config;
        work.has_transposed_operand = random() % 2 == 0;
        const Plan chosen = plan(work);
        ASSERT_TRUE(std::isfinite(chosen.cycles));
        EXPECT_EQ(chosen.tile.tokens, config.tile_m);
        EXPECT_EQ(chosen.tile.features, config.tile_n);
        EXPECT_EQ(chosen.tile.k_blocks * k_block_elements(kind), config.tile_k);
        EXPECT_EQ(chosen.cluster, config.cluster);
        if (!config.split_k) continue;
        EXPECT_EQ(chosen.split.splits, config.split_k);
        EXPECT_EQ(chosen.split.step, kSplitKBlocks);
        EXPECT_EQ(chosen.split.stream_k_splits, 1);
      }
    }
  }
}

TEST(Plan, NeverCutsKOnItsOwnWhenBatchInvariant) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 500; ++trial) {
    Workload work = random_workload(random, kKinds[trial % 3], Family::linear);
    work.batch_invariant = true;
    const Plan chosen = plan(work);
    ASSERT_TRUE(chosen.tile.exists);
    EXPECT_EQ(chosen.split.splits, 1);
    EXPECT_EQ(chosen.split.stream_k_splits, 1);
  }
}

TEST(Plan, OnlyGateAndUpExchange) {
  for (const OperandKind kind : kKinds) {
    for (int index = 0; index < kTileCount; ++index) {
      const TileLayout tile = tile_layout(kind, Family::linear, index);
      EXPECT_TRUE(!tile.exists || tile.exchange == Exchange::none) << index;
    }
  }
}

TEST(Plan, HasTheStableConfigs) {
  for (const OperandKind kind : kKinds) {
    if (!serves(kind, kFused)) continue;  // The others are tiers.
    for (const Family family : {Family::linear, Family::gated}) {
      EXPECT_TRUE(offers(kind, family, {.tile_m = 16, .tile_n = 64, .tile_k = 64}));
      EXPECT_TRUE(offers(kind, family, {.tile_m = 64, .tile_n = 64, .tile_k = 64}));
    }
  }
}

TEST(Plan, ATiersConfigHasAFallback) {
  for (const OperandKind kind : {OperandKind::int8, OperandKind::fp8, OperandKind::w4a8,
                                 OperandKind::w8a8, OperandKind::mxfp4_f16}) {
    for (const Family family : {Family::linear, Family::gated}) {
      for (Config config : configs(kind, family)) {
        config.tile_k.reset();
        EXPECT_TRUE(offers(kind == OperandKind::w8a8 ? OperandKind::w8a16 : OperandKind::mxfp4,
                           family, config));
      }
    }
  }
}

TEST(Plan, ItsPipelineFitsAnSmAndItsTokensWhateverRanBefore) {
  std::mt19937 random(6);
  for (int trial = 0; trial < 2000; ++trial) {
    const OperandKind kind = kKinds[trial % std::size(kKinds)];
    const Family family = random() % 2 == 0 ? Family::linear : Family::gated;
    Workload work = random_workload(random, kind, family);
    if (family == Family::linear && random() % 4 != 0) work.previous_bytes = random() % kSmBytes;
    work.is_ragged = work.groups > 1 || random() % 2 == 0;
    const std::vector<Config>& all = configs(kind, family);
    if (all.empty()) continue;
    if (random() % 2 == 0) work.wanted = all[random() % all.size()];
    const Plan chosen = plan(work);
    const TileLayout& tile = chosen.tile;
    SCOPED_TRACE(trial);
    EXPECT_GE(chosen.stages, 3);
    EXPECT_LE(chosen.stages, kMaxStages);
    EXPECT_GE(chosen.shared_bytes,
              tile.fixed_bytes + chosen.stages * tile.stage_bytes_for(chosen.stage_tokens));
    EXPECT_LE(chosen.blocks_per_sm * (chosen.shared_bytes + kReservedPerBlock), kSmBytes);
    EXPECT_EQ(chosen.stage_tokens % tile.token_step, 0);
    EXPECT_GE(chosen.stage_tokens, work.is_ragged ? tile.tokens : chosen.share(work.tokens));
  }
}

TEST(Plan, ASmallLayersKernelsShareEachSm) {
  for (const std::int64_t tokens : {1, 20, 64, 100, 128}) {
    Workload work{OperandKind::bf16, Family::gated, tokens, 3584, 16};
    work.sm_count = 132;
    const Plan gated = plan(work);
    work = {OperandKind::bf16, Family::linear, tokens, 1024, 56};
    work.sm_count = 132;
    work.previous_bytes = gated.shared_bytes;
    EXPECT_LE(gated.shared_bytes + plan(work).shared_bytes + 2 * kReservedPerBlock, kSmBytes);
  }
}

TEST(Plan, HalvesASlabOnlyWhereTmaCanLoadTheHalves) {
  const auto halves = [](const Plan& plan) {
    return plan.tile.exchange == Exchange::between_warps;
  };
  Workload work{OperandKind::bf16, Family::gated, 64, 3584, 8};
  work.sm_count = 132;
  work.wanted = {.tile_n = 32};
  EXPECT_TRUE(halves(plan(work)));
  work.wanted = {};
  work.has_transposed_operand = true;
  EXPECT_TRUE(std::ranges::none_of(candidates(work), halves));
}

TEST(Plan, AsksOfAKernelOnlyWhatItCanDo) {
  std::mt19937 random(8);
  int tall = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    const OperandKind kind = kKinds[trial % std::size(kKinds)];
    if (!serves(kind, kLayers)) continue;
    Workload work = random_workload(random, kind, Family::gated);
    work.is_ragged = work.may_claim = true;
    work.is_gathered = random() % 2 == 0;
    if (random() % 3 == 0) work.wanted.split_k = 2;
    const std::vector<Plan> plans = candidates(work);
    ASSERT_FALSE(plans.empty());
    for (const Plan& plan : plans) {
      tall += plan.tile.splits_k ? 0 : 1;
      ASSERT_TRUE(plan.tile.splits_k || plan.split.splits * plan.split.stream_k_splits == 1);
      ASSERT_TRUE(plan.tile.claims || !plan.split.claims);
      ASSERT_TRUE(!work.is_gathered || (plan.tile.gathers && plan.cluster == Cluster{}));
    }
  }
  EXPECT_GT(tall, 0);
}

TEST(Plan, EveryCandidateHasATimeAndBlocks) {
  std::mt19937 random(7);
  int in_clusters = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const Family family = random() % 2 == 0 ? Family::linear : Family::gated;
    Workload work = random_workload(random, kKinds[trial % std::size(kKinds)], family);
    work.is_ragged = work.groups > 1 || random() % 4 == 0;
    SCOPED_TRACE(trial);
    for (const Plan& plan : candidates(work)) {
      ASSERT_TRUE(std::isfinite(plan.cycles) && plan.cycles > 0);
      ASSERT_GE(plan.blocks, plan.split.in_cluster ? plan.split.splits : 1);
      if (!plan.split.in_cluster) continue;
      ++in_clusters;
      const TileGrid grid(work.tokens, work.features, plan.tile.tokens, plan.tile.features, {});
      ASSERT_EQ(plan.blocks, grid.count() * plan.split.splits);
      ASSERT_EQ(plan.cluster, Cluster{});
      ASSERT_TRUE(plan.tile.splits_in_clusters && pipeline_holds_accumulators(plan) &&
                  !work.is_ragged);
    }
  }
  EXPECT_GT(in_clusters, 1000);
}

TEST(Plan, HasNoClustersWhereNoneFit) {
  std::mt19937 random(9);
  const auto has_cluster = [](const Plan& plan) {
    return plan.split.in_cluster || plan.cluster != Cluster{};
  };
  int with_clusters = 0;
  for (int trial = 0; trial < 300; ++trial) {
    Workload work = random_workload(random, kKinds[trial % std::size(kKinds)], Family::linear);
    with_clusters += std::ranges::any_of(candidates(work), has_cluster) ? 1 : 0;
    work.allows_clusters = false;
    EXPECT_TRUE(std::ranges::none_of(candidates(work), has_cluster));
  }
  EXPECT_GT(with_clusters, 50);
}

TEST(Tiles, FitTheirSm) {
  for (const OperandKind kind : kKinds) {
    for (const Family family : {Family::linear, Family::gated, Family::list}) {
      for (int index = 0; index < kTileCount; ++index) {
        const TileLayout tile = tile_layout(kind, family, index);
        if (!tile.exists) continue;
        EXPECT_LE(tile.blocks_per_sm * (tile.fixed_bytes + tile.stages * tile.stage_bytes + 1024),
                  228 << 10);
        EXPECT_LE(tile.blocks_per_sm * kWarpgroupThreads *
                      (tile.consumers * tile.consumer_registers + tile.producer_registers),
                  64 << 10);
        EXPECT_GE(tile.stages, 3);
        EXPECT_EQ(kSplitKBlocks % tile.k_blocks, 0);
      }
    }
  }
}

}  // namespace
}  // namespace nybl::hopper

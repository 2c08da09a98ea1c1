// The scheduler's arithmetic, run on the host for every worker.
#include "hopper/scheduler/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <optional>
#include <random>
#include <utility>
#include <vector>

namespace nybl::hopper {
namespace {

struct Assigned {
  KSplit split;
  std::uint32_t worker;
};

/// Each tile's splits, in the order of their workers.
std::map<std::uint32_t, std::vector<Assigned>> deal(std::uint32_t tiles, int k_blocks,
                                                    int stage_k_blocks, const SplitPolicy& policy,
                                                    std::uint32_t workers, bool is_sorted = false) {
  std::map<std::uint32_t, std::vector<Assigned>> splits;
  for (std::uint32_t worker = 0; worker < workers; ++worker) {
    SplitSchedule schedule(tiles, k_blocks, stage_k_blocks, policy, worker, workers);
    bool has_handed_on = false;
    bool has_waited = false;
    bool more_may_come = true;
    for (KSplit split{}; schedule.next(split, is_sorted);) {
      EXPECT_TRUE(more_may_come);
      more_may_come = schedule.k_blocks_to_come() > 0;
      splits[split.tile].push_back({split, worker});
      // A slot is not handed back, and a worker that waited before it filled one would make a
      // chain.
      const Fixup fixup = split.fixup;
      EXPECT_FALSE(has_waited);
      EXPECT_FALSE(has_handed_on && fixup.leaves_partial());
      has_handed_on |= fixup.leaves_partial() && !fixup.is_serial();
      has_waited = fixup.partials() > 0 && !fixup.is_serial();
    }
    EXPECT_EQ(schedule.k_blocks_to_come(), 0);
  }
  return splits;
}

TEST(SplitSchedule, SumsEveryKBlockOfEveryTileOnceAndInOrder) {
  std::mt19937 random(1);
  const auto up_to = [&](int limit) { return static_cast<int>(random() % (limit + 1)); };
  int split_tiles = 0;
  int serial_tiles = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    const std::uint32_t workers = 1 + up_to(143);
    const std::uint32_t tiles = up_to(trial % 2 == 0 ? 400 : 20);
    const int k_blocks = up_to(trial % 3 == 0 ? 6 : 300);
    const int stage_k_blocks = 1 << up_to(2);
    const SplitPolicy policy = trial % 4 == 0 ? SplitPolicy{.splits = 1 << up_to(3)}
                                              : SplitPolicy{.stream_k_splits = 1 + up_to(15),
                                                            .stream_k_tiles = up_to(200),
                                                            .stream_k_cost = up_to(4)};
    SCOPED_TRACE(trial);
    const auto dealt = deal(tiles, k_blocks, stage_k_blocks, policy, workers, trial % 5 < 2);
    ASSERT_EQ(dealt.size(), tiles);
    for (const auto& [tile, splits] : dealt) {
      ASSERT_LT(tile, tiles);
      ASSERT_LE(splits.size(), 32U) << "a warp watches one partial sum a lane";
      split_tiles += splits.size() > 1 ? 1 : 0;
      const bool is_serial = splits[0].split.fixup.is_serial();
      serial_tiles += is_serial ? 1 : 0;
      if (policy.splits > 1) {
        ASSERT_EQ(splits.size(), policy.splits);
      }
      int next_k_block = 0;
      for (std::size_t i = 0; i < splits.size(); ++i) {
        const KSplit& split = splits[i].split;
        const std::size_t others = splits.size() - 1;
        ASSERT_EQ(splits[i].worker, splits[0].worker + (is_serial ? 0 : i));
        ASSERT_EQ(split.fixup.is_serial(), is_serial);
        ASSERT_EQ(split.fixup.partials(), is_serial ? std::size_t{i > 0} : i == 0 ? others : 0);
        ASSERT_EQ(split.fixup.leaves_partial(), is_serial ? i < others : i > 0);
        ASSERT_EQ(split.first_k_block, next_k_block);
        ASSERT_GE(split.k_blocks, 0);
        ASSERT_TRUE(split.k_blocks == 0 || split.first_k_block % stage_k_blocks == 0);
        next_k_block += split.k_blocks;
      }
      ASSERT_EQ(next_k_block, k_blocks);
    }
  }
  EXPECT_GT(split_tiles - serial_tiles, 10000);
  EXPECT_GT(serial_tiles, 10000);
}

TEST(SplitSchedule, EvensOutTilesThatAreSortedByCost) {
  constexpr std::uint32_t kWorkers = 7, kTiles = 4 * kWorkers;
  std::vector<std::uint32_t> costs(kWorkers);
  for (const auto& [tile, splits] : deal(kTiles, 8, 1, {}, kWorkers, true)) {
    costs[splits[0].worker] += kTiles - tile;
  }
  EXPECT_EQ(std::ranges::min(costs), std::ranges::max(costs));
}

TEST(SplitSchedule, ClaimsGiveEveryTileOnceInWhateverOrderTheyCome) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const std::uint32_t workers = 1 + random() % 20, tiles = random() % 100;
    std::vector<SplitSchedule> running;
    for (std::uint32_t worker = 0; worker < workers; ++worker) {
      running.emplace_back(tiles, 7, 1, SplitPolicy{.claims = true}, worker, workers);
    }
    std::vector<int> k_blocks(tiles);
    for (std::uint32_t claims = 0; !running.empty();) {
      const auto schedule = running.begin() + static_cast<int>(random() % running.size());
      if (schedule->is_past_first_wave()) schedule->take_claim(claims++);
      if (KSplit split{}; schedule->next(split)) {
        k_blocks.at(split.tile) += split.k_blocks;
      } else {
        running.erase(schedule);
      }
    }
    EXPECT_EQ(k_blocks, std::vector<int>(tiles, 7)) << "trial " << trial;
  }
}

/// Workers start from the last, each when an SM is free. With room for only one at a time, it must
/// find every partial sum that it adds left by one that has ended.
TEST(SplitSchedule, EndsWithRoomForOneWorker) {
  std::mt19937 random(4);
  int waits = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const std::uint32_t workers = 1 + random() % 40;
    const std::uint32_t tiles = random() % (trial % 3 == 0 ? 200 : 12);
    const SplitPolicy policy = trial % 2 == 0
                                   ? SplitPolicy{.splits = 2 << random() % 3}
                                   : SplitPolicy{.stream_k_splits = 16, .stream_k_tiles = 99};
    std::vector<std::optional<std::uint32_t>> slots(workers);  // The tile that each holds.
    for (std::uint32_t worker = workers; worker-- > 0;) {
      SplitSchedule schedule(tiles, 128, 2, policy, worker, workers);
      for (KSplit split{}; schedule.next(split);) {
        for (int i = 0; i < split.fixup.partials(); ++i) {
          const std::uint32_t source = split.fixup.is_serial() ? worker : worker + 1 + i;
          ASSERT_EQ(std::exchange(slots.at(source), std::nullopt), split.tile) << "trial " << trial;
          waits += source != worker ? 1 : 0;
        }
        if (!split.fixup.leaves_partial()) continue;
        ASSERT_FALSE(slots[worker].has_value()) << "trial " << trial;
        slots[worker] = split.tile;
      }
    }
    ASSERT_EQ(std::ranges::count(slots, std::optional<std::uint32_t>()), workers);
  }
  EXPECT_GT(waits, 10000);
}

TEST(SplitSchedule, AClusterHasOneTileAndNoFixup) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 1000; ++trial) {
    const int size = 2 + static_cast<int>(random() % 7);
    const std::uint32_t tiles = 1 + random() % 66;
    const int k_blocks = 1 + static_cast<int>(random() % 100);
    const auto step = static_cast<std::int8_t>(1 << random() % 3);
    const auto dealt = deal(tiles, k_blocks, step, {size, step, true}, tiles * size);
    ASSERT_EQ(dealt.size(), tiles);
    for (const auto& [tile, splits] : dealt) {
      ASSERT_EQ(splits.size(), size);
      int next_k_block = 0;
      for (int i = 0; i < size; ++i) {
        const KSplit& split = splits[i].split;
        ASSERT_EQ(splits[i].worker, tile * size + i);
        ASSERT_EQ(split.fixup, Fixup{});
        ASSERT_EQ(split.first_k_block, next_k_block);
        ASSERT_TRUE(split.k_blocks == 0 || split.first_k_block % step == 0);
        next_k_block += split.k_blocks;
      }
      ASSERT_EQ(next_k_block, k_blocks);
    }
  }
}

TEST(SplitSchedule, EvenSplitsDependNeitherOnTheStageNorOnTheWorkers) {
  for (const auto& [stage_k_blocks, workers] : {std::pair{1, 132}, {2, 132}, {4, 132}, {2, 3}}) {
    const auto splits = deal(1, 45, stage_k_blocks, {.splits = 4}, workers).at(0);
    ASSERT_EQ(splits.size(), 4U);
    for (int i = 0; i < 4; ++i) EXPECT_EQ(splits[i].split.first_k_block, 12 * i);
  }
}

TEST(TileGrid, CoversEveryOutputOnce) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 300; ++trial) {
    const int tokens = static_cast<int>(random() % (trial % 2 == 0 ? 5000 : 300));
    const int features = 1 + static_cast<int>(random() % 700);
    const int tile_tokens = random() % 6 == 0 ? 160 : 16 << random() % 5;
    const int tile_features = 64 << random() % 3;
    const int log_m = static_cast<int>(random() % 2);
    const int log_n = static_cast<int>(random() % 2);
    const int slabs = core::ceil_div(features, 64);
    std::vector<int> covered(static_cast<std::size_t>(tokens) * slabs);
    for (int rank = 0; rank < 1 << (log_m + log_n); ++rank) {
      const TileGrid grid(tokens, features, tile_tokens, tile_features, {log_m, log_n, rank});
      for (std::uint32_t tile = 0; tile < grid.count(); ++tile) {
        const TileBounds bounds = grid.bounds(tile, std::min(tile_tokens, 32));
        ASSERT_LE(bounds.tokens, tile_tokens);
        ASSERT_LE(bounds.features, tile_features);
        ASSERT_LE(bounds.token + bounds.tokens, tokens);
        ASSERT_LE(bounds.feature + bounds.features, features);
        ASSERT_EQ(bounds.token % 16, 0);
        for (int token = bounds.token; token < bounds.token + bounds.tokens; ++token) {
          for (int i = 0; i < bounds.features; i += 64) {
            ++covered[token * slabs + (bounds.feature + i) / 64];
          }
        }
      }
    }
    ASSERT_EQ(covered, std::vector<int>(covered.size(), 1)) << "trial " << trial;
  }
}

TEST(TileGrid, ReachesTheLargestSide) {
  constexpr int kLargest = 0x7FFFFFFF;
  const TileGrid tall(kLargest, 1, 256, 128, {1, 0, 1});
  const TileBounds bottom = tall.bounds(tall.count() - 1, 32);
  EXPECT_EQ(bottom.token + bottom.tokens, kLargest);
  const TileGrid wide(1, kLargest, 16, 256, {0, 1, 1});
  const TileBounds right = wide.bounds(wide.count() - 1, 16);
  EXPECT_EQ(right.feature + right.features, kLargest);
}

}  // namespace
}  // namespace nybl::hopper

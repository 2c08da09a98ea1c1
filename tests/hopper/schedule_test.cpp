// The scheduler's arithmetic, run on the host for every worker.
#include "hopper/gemm/schedule.h"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <vector>

namespace nybl::hopper {
namespace {

struct Assigned {
  Piece piece;
  std::uint32_t worker;
};

/// Each tile's pieces, in the order of their workers.
std::map<std::uint32_t, std::vector<Assigned>> deal(std::uint32_t tiles, int chunks,
                                                    int stage_chunks, const SplitPolicy& policy,
                                                    std::uint32_t workers) {
  std::map<std::uint32_t, std::vector<Assigned>> pieces;
  for (std::uint32_t worker = 0; worker < workers; ++worker) {
    PieceSchedule schedule(tiles, chunks, stage_chunks, policy, worker, workers);
    int helped = 0;
    bool has_waited = false;
    bool more_may_come = true;
    for (Piece piece{}; schedule.next(piece);) {
      EXPECT_TRUE(more_may_come);
      more_may_come = schedule.chunks_to_come() > 0;
      pieces[piece.tile].push_back({piece, worker});
      if (policy.pieces > 1) continue;
      // A tail's slot is not handed back, and a helper that waited first would chain the workers.
      helped += piece.helpers == kHelper ? 1 : 0;
      EXPECT_LE(helped, 1);
      EXPECT_FALSE(has_waited);
      has_waited = piece.helpers > 0;
    }
    EXPECT_EQ(schedule.chunks_to_come(), 0);
  }
  return pieces;
}

TEST(PieceSchedule, SumsEveryChunkOfEveryTileOnceAndInOrder) {
  std::mt19937 random(1);
  const auto up_to = [&](int limit) { return static_cast<int>(random() % (limit + 1)); };
  int split_tiles = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    const std::uint32_t workers = 8 + up_to(136);
    const std::uint32_t tiles = up_to(trial % 2 == 0 ? 400 : 20);
    const int chunks = up_to(trial % 3 == 0 ? 6 : 300);
    const int stage_chunks = 1 << up_to(2);
    const SplitPolicy policy = trial % 4 == 0 ? SplitPolicy{.pieces = 1 << up_to(3)}
                                              : SplitPolicy{.tail_pieces = 1 + up_to(15),
                                                            .tail_tiles = up_to(200),
                                                            .tail_cost = up_to(4)};
    SCOPED_TRACE(trial);
    const auto dealt = deal(tiles, chunks, stage_chunks, policy, workers);
    ASSERT_EQ(dealt.size(), tiles);
    for (const auto& [tile, pieces] : dealt) {
      ASSERT_LT(tile, tiles);
      ASSERT_LE(pieces.size(), 32U) << "a warp watches one helper a lane";
      split_tiles += pieces.size() > 1 ? 1 : 0;
      int next_chunk = 0;
      for (std::size_t i = 0; i < pieces.size(); ++i) {
        const Piece& piece = pieces[i].piece;
        ASSERT_EQ(pieces[i].worker, pieces[0].worker + i);
        ASSERT_EQ(piece.helpers, i == 0 ? static_cast<int>(pieces.size()) - 1 : kHelper);
        ASSERT_EQ(piece.first_chunk, next_chunk);
        ASSERT_GE(piece.chunks, 0);
        ASSERT_TRUE(piece.chunks == 0 || piece.first_chunk % stage_chunks == 0);
        next_chunk += piece.chunks;
      }
      ASSERT_EQ(next_chunk, chunks);
    }
  }
  EXPECT_GT(split_tiles, 10000);
}

TEST(PieceSchedule, AClusterHasOneTileAndNoOwner) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 1000; ++trial) {
    const int size = 2 + static_cast<int>(random() % 7);
    const std::uint32_t tiles = 1 + random() % 66;
    const int chunks = 1 + static_cast<int>(random() % 100);
    const auto step = static_cast<std::int8_t>(1 << random() % 3);
    const auto dealt = deal(tiles, chunks, step, {size, step, true}, tiles * size);
    ASSERT_EQ(dealt.size(), tiles);
    for (const auto& [tile, pieces] : dealt) {
      ASSERT_EQ(pieces.size(), size);
      int next_chunk = 0;
      for (int i = 0; i < size; ++i) {
        const Piece& piece = pieces[i].piece;
        ASSERT_EQ(pieces[i].worker, tile * size + i);
        ASSERT_EQ(piece.helpers, 0);
        ASSERT_EQ(piece.first_chunk, next_chunk);
        ASSERT_TRUE(piece.chunks == 0 || piece.first_chunk % step == 0);
        next_chunk += piece.chunks;
      }
      ASSERT_EQ(next_chunk, chunks);
    }
  }
}

TEST(PieceSchedule, EvenSplitsDoNotDependOnTheStage) {
  for (const int stage_chunks : {1, 2, 4}) {
    const auto pieces = deal(1, 45, stage_chunks, {.pieces = 4}, 132).at(0);
    ASSERT_EQ(pieces.size(), 4U);
    for (int i = 0; i < 4; ++i) EXPECT_EQ(pieces[i].piece.first_chunk, 12 * i);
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
        const Region region = grid.region(tile, std::min(tile_tokens, 32));
        ASSERT_LE(region.tokens, tile_tokens);
        ASSERT_LE(region.features, tile_features);
        ASSERT_LE(region.token + region.tokens, tokens);
        ASSERT_LE(region.feature + region.features, features);
        ASSERT_EQ(region.token % 16, 0);
        for (int token = region.token; token < region.token + region.tokens; ++token) {
          for (int i = 0; i < region.features; i += 64) {
            ++covered[token * slabs + (region.feature + i) / 64];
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
  const Region bottom = tall.region(tall.count() - 1, 32);
  EXPECT_EQ(bottom.token + bottom.tokens, kLargest);
  const TileGrid wide(1, kLargest, 16, 256, {0, 1, 1});
  const Region right = wide.region(wide.count() - 1, 16);
  EXPECT_EQ(right.feature + right.features, kLargest);
}

}  // namespace
}  // namespace nybl::hopper

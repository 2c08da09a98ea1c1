#include "hopper/plan/fusion.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <random>
#include <vector>

#include "hopper/fused/ring.h"
#include "hopper/moe/pair_sort_size.h"
#include "hopper/plan/card.h"

namespace nybl::hopper {
namespace {

TEST(SliceSchedule, GivesEachSliceToOneWorkerAndNamesAGroupsWorkers) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const unsigned groups = random() % 200, slices = 1 + random() % 60,
                   workers = 1 + random() % 140;
    const SliceSchedule schedule(groups, slices, workers);
    std::vector<int> done(groups);
    std::vector<int> runs(groups);
    for (unsigned worker = 0; worker < workers; ++worker) {
      for (int group = schedule.first_group(worker);; ++group) {
        const hopper::Run run = schedule.run(worker, group);
        if (run.slices == 0) break;
        ASSERT_EQ(run.first_slice, done.at(group));
        ASSERT_TRUE(run.first_slice == 0 || group == schedule.first_group(worker));
        ASSERT_EQ(worker, schedule.first_worker(group) + runs[group]++);
        ASSERT_LE(run.slices, schedule.span());
        ASSERT_LT(group - schedule.first_group(worker), schedule.span() / slices + 2);
        done[group] += run.slices;
      }
    }
    for (unsigned group = 0; group < groups; ++group) {
      ASSERT_EQ(done[group], slices);
      ASSERT_EQ(runs[group], schedule.workers_of(group));
    }
  }
}

TEST(StageRing, FreesAllStagesInTheWayAndKeepsMostOfItsRoomInUse) {
  struct Held {
    int begin;
    int end;
    unsigned mark;
  };
  std::mt19937 random(3);
  for (int trial = 0; trial < 200; ++trial) {
    const int most = 1 + static_cast<int>(random() % 9000);
    const int room = most + static_cast<int>(random() % 40'000);
    StageRing ring(room);
    std::deque<Held> held;
    int in_use = 0;
    for (int stage = 0; stage < 500; ++stage) {
      const int bytes = 1 + static_cast<int>(random() % most);
      const int begin = ring.take(bytes);
      ASSERT_LE(begin + bytes, room);
      for (in_use += bytes; !held.empty() && ring.has_reached(held.front().mark);
           held.pop_front()) {
        ASSERT_GT(in_use, room - 2 * most);
        in_use -= held.front().end - held.front().begin;
      }
      ASSERT_TRUE(std::ranges::none_of(
          held, [&](const Held& old) { return old.begin < begin + bytes && begin < old.end; }));
      held.push_back({begin, begin + bytes, ring.mark(begin)});
    }
  }
}

TEST(Fusion, HasRoomForAnyRouting) {
  std::mt19937 random(2);
  const auto up_to = [&](int bits) {
    return 1 + static_cast<int>(random() % (1U << random() % bits));
  };
  int planned = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    const LayerSizes layer{static_cast<OperandKind>(trial % kOperandKindCount),
                           up_to(7),
                           up_to(6),
                           up_to(12),
                           up_to(14),
                           up_to(15)};
    const int sm_count = std::array{132, 114, 16, 1}[random() % 4];
    const auto fusion = may_fuse(layer) ? plan_fusion(layer, sm_count, 3352) : std::nullopt;
    if (!fusion) continue;
    ++planned;
    // Every expert gets a pair, and the first gets all that are left.
    const int in_use = 1 + static_cast<int>(random() % std::min(layer.experts, layer.pairs()));
    const int groups =
        in_use - 1 + core::ceil_div(layer.pairs() - in_use + 1, layer.group_tokens());
    const SliceSchedule schedule(groups, core::ceil_div(layer.h, kSlabRows), fusion->workers);
    for (int worker = 0; worker < fusion->workers; ++worker) {
      const int first = schedule.first_group(worker);
      ASSERT_EQ(schedule.run(worker, first + kMostRuns).slices, 0);
      for (int i = 0; i < kMostRuns; ++i) {
        ASSERT_LE(schedule.run(worker, first + i).slices, fusion->memory.hidden_slices);
      }
    }
    ASSERT_LE(fusion->workers * fusion->cluster, sm_count);
    const FusedMemory& memory = fusion->memory;
    ASSERT_GE(memory.x_k_blocks * fusion->cluster * kSlabRows, layer.d);
    ASSERT_GE(memory.bytes() - memory.ring(0), pair_sort_bytes(layer.experts, kFusedThreads / 32));
    ASSERT_EQ(memory.ring(1) % 1024, 0);
    ASSERT_LE(fusion->workers, kMostFusedWorkers);
    ASSERT_LE(fusion->memory.bytes() + kReservedPerBlock, kSmBytes);
  }
  EXPECT_GT(planned, 500);
}

TEST(Fusion, LeavesLongLayersOf16BitWeightsToTheGemms) {
  const auto fuses = [](OperandKind kind, int tokens) {
    return plan_fusion({kind, tokens, 8, 128, 2048, 768}, 132, kH100MemoryGbps).has_value();
  };
  EXPECT_TRUE(fuses(OperandKind::bf16, 2));
  EXPECT_FALSE(fuses(OperandKind::bf16, 32));
  EXPECT_TRUE(fuses(OperandKind::mxfp4, 16));
}

}  // namespace
}  // namespace nybl::hopper

#include <algorithm>

#include "nybl/reference.h"
#include "tests/support/device_test.h"
#include "tests/support/list_case.h"

namespace nybl::test {
namespace {

using enum DType;
using Problems = std::vector<ProblemSpec>;

NYBL_ON_EVERY_DEVICE(GemmList);

/// Bits 0, 1 and 2 of `majors` transpose x, w and out.
Problems with_majors(Problems problems, int majors) {
  for (ProblemSpec& p : problems) {
    p.x.transposed = (majors & 1) != 0;
    p.w.transposed = (majors & 2) != 0;
    p.out.transposed = (majors & 4) != 0;
  }
  return problems;
}

/// As CUTLASS's example draws them, zero sizes included.
Problems random_aligned(Random& random, int count, int largest) {
  Problems problems;
  const auto size = [&] { return 16 * random.integer(0, largest / 16); };
  for (int index = 0; index < count; ++index) {
    problems.push_back({size(), size(), size(), static_cast<float>(random.integer(1, 5)),
                        static_cast<float>(random.integer(0, 4))});
  }
  return problems;
}

const Problems kTails{{264, 296, 200, 2, 0}, {8, 8, 8, 1, 1},       {0, 64, 64},
                      {72, 520, 0, 1, 3},    {392, 40, 712, -1, 2}, {24, 24, 0}};

TEST_P(GemmList, CutlassShapesAreExactInBothUpdateModes) {
  const Problems mixed{{128, 256, 64}, {64, 128, 64}, {256, 128, 64}, {192, 256, 64}};
  Problems eight = mixed;
  eight.insert(eight.end(), {{128, 128, 128}, {64, 64, 64}, {128, 256, 128}, {256, 256, 64}});
  const std::int64_t tall = sized(512, 8192);
  const std::vector<Problems> lists{
      {{128, 256, 64}},
      {{128, 128, 64}},
      {{128, 64, 64}},
      {{64, 64, 64}},
      Problems(2, {128, 256, 64}),
      Problems(4, {128, 256, 64}),
      {{256, 512, 64}},
      mixed,
      eight,
      {{128, 128, 128}, {512, 128, 128}, {128, 256, 128}},
      {{tall, 1280, 32}, {16, 384, 1536}, {640, 1280, 16}, {640, 160, 16}}};
  for (const Problems& problems : lists) {
    for (const DType dtype : {bf16, f16}) {
      ListCase test(device(), {problems, dtype, dtype});
      EXPECT_TRUE(test.passes());
      if (!on_gpu()) continue;
      for (const TensormapUpdate update : {TensormapUpdate::smem, TensormapUpdate::gmem}) {
        EXPECT_TRUE(test.passes({.config = {.tensormap_update = update}}));
      }
      if (failed_enough()) return;
    }
  }
}

TEST_P(GemmList, OffersCutlassTilesAndClusters) {
  if (!on_gpu()) GTEST_SKIP() << "clusters and tensor maps are Hopper's";
  ListCase test(device(), {{{256, 512, 64}}});
  for (const auto& [tile_m, tile_n] : {std::pair{64, 64}, {128, 64}, {128, 128}, {128, 256}}) {
    for (const Cluster cluster : {Cluster{1, 1}, {2, 1}, {1, 2}, {2, 2}}) {
      for (const TensormapUpdate update : {TensormapUpdate::smem, TensormapUpdate::gmem}) {
        EXPECT_TRUE(test.passes({.config = {.tile_m = tile_m,
                                            .tile_n = tile_n,
                                            .cluster = cluster,
                                            .tensormap_update = update}}));
        if (failed_enough()) return;
      }
    }
  }
}

TEST_P(GemmList, EveryConfigWithEveryMajor) {
  for (int majors = 0; majors < 8 && !failed_enough(); ++majors) {
    const std::vector<DType> outputs{f32, bf16, f16};
    ListCase test(device(),
                  {with_majors(kTails, majors), majors % 3 == 1 ? f16 : bf16, outputs[majors % 3]});
    EXPECT_TRUE(majors == 0 || on_gpu() ? test.passes_with_every_config() : test.passes());
  }
}

TEST_P(GemmList, EveryConfigWithMoreTilesThanProcessors) {
  Random random(1);
  ListCase test(device(), {random_aligned(random, static_cast<int>(sized(12, 90)), 320)});
  EXPECT_TRUE(test.passes_with_every_config());
}

TEST_P(GemmList, FiveHundredRandomProblems) {
  Random random(2);
  const Problems problems = random_aligned(random, 500, static_cast<int>(sized(96, 256)));
  for (const bool list_on_device : {false, true}) {
    ListCase test(device(), {.problems = problems, .in = f16, .list_on_device = list_on_device});
    EXPECT_TRUE(test.passes());
    if (on_gpu()) {
      EXPECT_TRUE(test.passes({.config = {.tensormap_update = TensormapUpdate::gmem}}));
    }
  }
}

TEST_P(GemmList, ListOnTheDeviceWithEveryMajor) {
  for (int majors = 0; majors < 8 && !failed_enough(); ++majors) {
    EXPECT_TRUE(
        ListCase(device(), {.problems = with_majors(kTails, majors), .list_on_device = true})
            .passes());
  }
}

TEST_P(GemmList, MajorsMayDifferWithinAList) {
  Problems problems;
  for (int majors = 0; majors < 8; ++majors)
    problems.push_back(with_majors({{136, 72, 200, 2, 1}}, majors)[0]);
  EXPECT_TRUE(ListCase(device(), {problems}).passes());
  EXPECT_TRUE(ListCase(device(), {.problems = problems, .list_on_device = true}).passes());
}

TEST_P(GemmList, RandomShapesStridesAndTypes) {
  Random random(3);
  for (int trial = 0; trial < 40 && !failed_enough(); ++trial) {
    ListSpec spec{
        {}, pick(random, float_types()), pick<DType>(random, {bf16, f16, f32}), Data::normal};
    for (std::int64_t count = random.integer(1, 6); count > 0; --count) {
      const auto size = [&] {
        return core::round_up(random.integer(0, 150), pick<int>(random, {1, 8}));
      };
      spec.problems.push_back({size(), size(), size(), static_cast<float>(random.normal()),
                               pick<float>(random, {0, 1, -0.3F}), random_layout(random),
                               random_layout(random, false), random_layout(random, false)});
    }
    ListCase test(device(), spec);
    EXPECT_TRUE(test.passes());
    if (HasFailure()) continue;
    EXPECT_TRUE(test.passes({.config = pick(random, test.configs())}));
  }
}

TEST_P(GemmList, FastPrecision) {
  EXPECT_TRUE(
      ListCase(device(), {.problems = {{600, 136, 256}, {3, 72, 512}}, .data = Data::normal})
          .passes(kFast));
}

TEST_P(GemmList, NothingToDo) {
  for (const bool list_on_device : {false, true}) {
    for (const Problems& problems :
         {Problems{}, Problems{{0, 8, 8}, {8, 0, 8}}, Problems{{8, 8, 0}}}) {
      EXPECT_TRUE(
          ListCase(device(), {.problems = problems, .list_on_device = list_on_device}).gives(0));
    }
  }
}

TEST_P(GemmList, TheMostProblemsWriteColumnsOfOneTensor) {
  constexpr std::int64_t kCount = 4096;
  constexpr std::int64_t kWidth = 8;
  Random random(4);
  const TestTensor x(device(), bf16, {5, 16});
  const TestTensor w(device(), bf16, {kCount * kWidth, 16});
  const TestTensor out(device(), f32, {5, kCount * kWidth});
  for (const TestTensor& input : {x, w}) {
    input.fill(Data::integers, random);
    input.upload();
  }
  std::vector<ListProblem> problems;
  for (std::int64_t first = 0; first < kCount * kWidth; first += kWidth) {
    problems.push_back(
        {x.view(), slice(w.view(), 0, first, kWidth), slice(out.view(), 1, first, kWidth)});
  }
  const GemmListArgs args{problems};
  const Scratch scratch(device(), workspace_size(args));
  gemm_list(args, scratch.context());
  out.download();
  Expected expected{Table(5, kCount * kWidth)};
  reference::gemm({Tensor(x.host()), Tensor(w.host()), expected.want.view()});
  EXPECT_TRUE(matches(out.host(), expected));

  problems[4000].out = slice(out.view(), 1, 17 * kWidth, kWidth);
  EXPECT_TRUE(fails_with([&] { gemm_list(args, scratch.context()); },
                         {"problems[17].out", "problems[4000].out", "overlap"}));
  problems.push_back(problems[0]);
  EXPECT_TRUE(
      fails_with([&] { gemm_list({problems}, scratch.context()); }, {"4096 problems", "4097"}));
}

}  // namespace
}  // namespace nybl::test

#include <cstdlib>
#include <limits>

#include "tests/support/device_test.h"
#include "tests/support/gemm_case.h"

namespace nybl::test {
namespace {

using enum DType;
using enum Storage;
using Ends = std::vector<int>;

NYBL_ON_EVERY_DEVICE(GroupedGemm);

TEST_P(GroupedGemm, EveryConfigWithUnevenGroups) {
  const Ends ends{3, 3, 20, 21, 150, 150, 214, static_cast<int>(sized(230, 520))};
  for (const auto& [x, w] : operand_types()) {
    GemmCase test(device(), {.m = ends.back() + 11,
                             .n = sized(72, 296),
                             .k = 1120,
                             .x = {x},
                             .w = {w, packed},
                             .ends = ends,
                             .bias = bf16});
    EXPECT_TRUE(test.passes_with_every_config());
  }
}

TEST_P(GroupedGemm, EveryConfigWithMoreTilesThanProcessors) {
  Random random(1);
  const std::int64_t rows = sized(300, 1500);
  for (const DType w : {bf16, mxfp4}) {
    GemmCase test(device(), {.m = rows,
                             .n = sized(72, 776),
                             .k = 96,
                             .w = {w},
                             .ends = random_ends(random, 70, rows),
                             .data = Data::integers});
    EXPECT_TRUE(test.passes_with_every_config());
  }
}

/// Its one tile is wider than either of the two that all 300 rows would make.
TEST_P(GroupedGemm, ALoneGroupThatEndsEarly) {
  for (const DType w : {bf16, mxfp4}) {
    GemmCase test(device(),
                  {.m = 300, .n = 72, .k = sized(64, 800), .w = {w, packed}, .ends = Ends{250}});
    EXPECT_TRUE(test.passes_with_every_config());
  }
}

TEST_P(GroupedGemm, EveryGroupSize) {
  Ends ends;
  for (int size = 0, end = 0; size <= sized(70, 140); ++size) ends.push_back(end += size);
  for (const DType w : {bf16, mxfp4}) {
    GemmCase test(device(), {.m = ends.back(),
                             .n = 136,
                             .k = 128,
                             .w = {w, packed},
                             .ends = ends,
                             .out = bf16,
                             .data = Data::integers});
    EXPECT_TRUE(test.passes());
  }
}

TEST_P(GroupedGemm, LargeGroupsInBothPrecisions) {
  const int rows = static_cast<int>(sized(80, 800));
  for (const auto& [x, w] : operand_types()) {
    for (const int low_scale : {124, 117}) {
      if (x != mxfp4 && low_scale != 124) continue;
      GemmCase test(device(), {.m = 4 * rows,
                               .n = sized(72, 1032),
                               .k = 416,
                               .x = {.dtype = x, .low_scale = low_scale},
                               .w = {w, packed},
                               .ends = Ends{rows + 3, 2 * rows + 70, 4 * rows - 5},
                               .row_step = 7});
      EXPECT_TRUE(test.passes());
      EXPECT_TRUE(test.passes(kFast));
    }
  }
}

TEST_P(GroupedGemm, GroupsLargeEnoughForEightBitActivations) {
  const int rows = static_cast<int>(sized(40, 1500));
  GemmCase test(device(), {.m = 4 * rows,
                           .n = sized(72, 1544),
                           .k = sized(160, 2400),
                           .w = {mxfp4, packed},
                           .ends = Ends{rows + 3, rows + 3, 2 * rows + 30, 4 * rows - 35},
                           .bias = bf16,
                           .row_step = 29});
  EXPECT_TRUE(test.passes(kFast));
}

TEST_P(GroupedGemm, EmptyGroups) {
  for (const auto& [x, w] : operand_types()) {
    const auto ones = [&, x = x, w = w](std::int64_t m, std::int64_t k, const Ends& ends) {
      return GemmSpec{
          .m = m, .n = 72, .k = k, .x = {x}, .w = {w}, .ends = ends, .data = Data::ones};
    };
    EXPECT_TRUE(GemmCase(device(), ones(32, 96, {16, 16, 32, 32})).gives(96));
    EXPECT_TRUE(GemmCase(device(), ones(0, 96, {0, 0})).gives(0));
    EXPECT_TRUE(GemmCase(device(), ones(32, 0, {16, 32})).gives(0));
    EXPECT_TRUE(GemmCase(device(), ones(32, 96, {0, 0})).gives(0));
    EXPECT_TRUE(GemmCase(device(), ones(32, 96, {})).gives(0));
    if (failed_enough()) return;
  }
}

TEST_P(GroupedGemm, RowsPastTheLastGroupAreZeroWhateverTheyHold) {
  for (const std::int64_t rows : {64, 700}) {
    for (const DType w : {bf16, mxfp4}) {
      GemmCase test(device(), {.m = rows,
                               .n = 72,
                               .k = 96,
                               .w = {w},
                               .ends = Ends{16, 40},
                               .bias = f32,
                               .data = Data::ones});
      test.x.values().fill([](const Dims& index) {
        return index[0] < 40 ? 1 : std::numeric_limits<double>::quiet_NaN();
      });
      EXPECT_TRUE(test.passes());
      EXPECT_EQ(test.out.get({39, 71}), 97);
      EXPECT_EQ(test.out.get({40, 0}), 0);
    }
  }
}

TEST_P(GroupedGemm, AnIdleExpertsNanHarmsNobody) {
  GemmCase test(device(), {.m = 40, .n = 70, .k = 96, .w = {mxfp4}, .ends = Ends{20, 20, 40}});
  test.w.scales().fill([](const Dims& index) { return index[0] == 1 ? 255 : 127; });
  EXPECT_TRUE(test.passes());
}

TEST_P(GroupedGemm, BadEndsAreAnErrorOnTheCpuAndClampedOnAGpu) {
  constexpr int kHuge = std::numeric_limits<int>::max();
  for (const Ends& ends : {Ends{30, 10, 50}, {-5, 20, 40}, {20, 65, 64}, {10, kHuge, -kHuge}}) {
    for (const Layout& layout : {Layout{}, {.step = 2}}) {
      GemmCase test(device(), {.m = 64, .n = 72, .k = 96, .ends = ends, .small_layout = layout});
      if (on_gpu()) {
        EXPECT_TRUE(test.passes());
        setenv("NYBL_CHECK", "1", 1);
      }
      test.upload();
      test.out.poison();
      const Scratch scratch(device(), test.workspace_size({}));
      EXPECT_TRUE(
          fails_with([&] { test.launch(scratch.context(), {}); }, {"grouped_gemm: ends[", "T=64"}));
      EXPECT_EQ(test.result(), Bytes(64 * 72 * sizeof(float), kPoison));
      EXPECT_TRUE(
          GemmCase(device(), {.m = 8, .n = 8, .k = 8, .ends = Ends{3, 8}, .small_layout = layout})
              .passes());
      unsetenv("NYBL_CHECK");
    }
  }
}

TEST_P(GroupedGemm, TheMostExperts) {
  Random random(2);
  for (const DType w : {bf16, mxfp4}) {
    GemmCase test(device(), {.m = 3000,
                             .n = 8,
                             .k = 32,
                             .w = {w},
                             .ends = random_ends(random, 4096, 3000),
                             .bias = f32});
    EXPECT_TRUE(test.passes());
  }
}

TEST_P(GroupedGemm, PreshuffledWeights) {
  for (const DType x : {bf16, mxfp4}) {
    for (const Storage storage : {preshuffled, preshuffled_then_packed}) {
      EXPECT_TRUE(
          GemmCase(device(), {50, 48, 320, {x}, {mxfp4, storage}, Ends{7, 30, 50}}).passes());
    }
  }
}

TEST_P(GroupedGemm, RandomShapesAndStrides) {
  Random random(3);
  for (int trial = 0; trial < 150 && !failed_enough(); ++trial) {
    const auto [x, w] = pick(random, operand_types());
    GemmSpec spec = random_gemm(random, x, w, sized(140, 300));
    spec.ends = random_ends(random, random.integer(1, 7), spec.m);
    GemmCase test(device(), spec);
    EXPECT_TRUE(test.passes());
    if (HasFailure()) continue;
    EXPECT_TRUE(test.passes({.precision = trial % 4 == 0 ? Precision::fast : Precision::full,
                             .config = pick(random, test.configs())}));
  }
}

}  // namespace
}  // namespace nybl::test

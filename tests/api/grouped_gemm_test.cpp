#include <cstdlib>
#include <limits>
#include <numeric>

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
      if (x == mxfp4) {
        EXPECT_TRUE(test.launches(integer_tier()));
        EXPECT_TRUE(test.launches(fast_tier(), kFast));
      }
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
  EXPECT_TRUE(test.launches(fast_tier(), kFast));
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
      test.x.values().fill([](const Dims& index) { return index[0] < 40 ? 1 : kNan; });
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

/// Three for `rows` rows: ends that fall, are negative, pass the last row, or are group sizes.
std::vector<Ends> bad_ends(int rows) {
  constexpr int kHuge = std::numeric_limits<int>::max();
  return {{30, 10, 50},       {-5, 20, 40},        {-1, -1, -1},       {20, rows + 1, rows},
          {20, 40, rows + 1}, {10, kHuge, -kHuge}, {rows - 30, 20, 10}};
}

testing::AssertionResult is_refused(GemmCase& test, const Options& options) {
  test.out.poison();
  test.out.download();
  const Scratch scratch(test.out.view().device, test.workspace_size(options));
  const testing::AssertionResult result =
      fails_with([&] { test.launch(scratch.context(), options); },
                 {"grouped_gemm: ends[", "T=" + std::to_string(test.out.view().shape[0])});
  return result && !test.out.unchanged() ? testing::AssertionFailure() << "wrote" : result;
}

/// The CPU throws. A GPU cannot without waiting, and makes the whole output NaN.
void expect_fault(GemmCase& test, const Ends& ends, const Options& options = {}) {
  test.set_ends(ends);
  test.ends.upload();
  const bool on_cpu = test.out.view().device.type == DeviceType::cpu;
  EXPECT_TRUE(on_cpu ? is_refused(test, options) : test.gives(kNan, options));
}

TEST_P(GroupedGemm, BadEndsShowWithEveryTypeAndSplit) {
  for (const auto& [x, w] : operand_types()) {
    for (const std::int64_t k : {std::int64_t{0}, sized(32, 1120)}) {
      GemmCase test(device(), {.m = 64,
                               .n = 72,
                               .k = k,
                               .x = {x},
                               .w = {w, x == f16 ? plain : packed},
                               .ends = Ends{3, 3, 60},
                               .out = x == mxfp4 ? f32 : x,
                               .out_layout = {.transposed = x == f16, .padding = 8},
                               .bias = f32,
                               .small_layout = {.step = x == bf16 ? 1 : 2}});
      test.upload();
      for (const Config& config : {Config{}, {.split_k = 1}, {.split_k = 4}}) {
        if (k > 0) {
          EXPECT_TRUE(test.launches({.config = config}, {.config = config}));
        }
        for (const Ends& ends : bad_ends(64)) expect_fault(test, ends, {.config = config});
        if (failed_enough() || !on_gpu()) break;  // The CPU throws before a Config matters.
      }
    }
  }
}

TEST_P(GroupedGemm, BadEndsShowWithEveryConfig) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU throws before a Config matters";
  const std::vector<Ends> all = bad_ends(300);
  for (const DType w : {bf16, mxfp4}) {
    GemmCase test(device(), {300, 296, 1120, {bf16}, {w, packed}, Ends{3, 3, 60}});
    test.upload();
    for (std::size_t turn = 0; const Config& config : test.configs()) {
      expect_fault(test, all[turn++ % all.size()], {.config = config});
      if (failed_enough()) return;
    }
  }
}

TEST_P(GroupedGemm, BadEndsShowInEveryTier) {
  // The scales choose among the tiers that are launched.
  for (const auto& [x, low_scale] :
       {std::pair{mxfp4, 124}, {mxfp4, 117}, {mxfp4, 100}, {bf16, 124}, {bf16, 100}}) {
    const int rows = static_cast<int>(sized(64, x == mxfp4 ? 800 : 3200));
    GemmCase test(device(), {.m = rows,
                             .n = sized(72, 1544),
                             .k = sized(64, x == mxfp4 ? 416 : 4128),
                             .x = {x},
                             .w = {.dtype = mxfp4, .low_scale = low_scale},
                             .ends = Ends{3, 3, 60},
                             .out = bf16});
    for (int turn = 0; turn < 4; ++turn) {
      const Options options{.precision = Precision::fast, .config = {.split_k = turn % 2 + 1}};
      EXPECT_TRUE(test.launches(fast_tier(), options));
      expect_fault(test, bad_ends(rows)[2 * turn], options);
      if (failed_enough()) return;
    }
  }
}

TEST_P(GroupedGemm, OneBadEndShowsAmongAnyNumber) {
  for (const int groups : {1, 33, 600}) {
    Ends good(groups);
    std::iota(good.begin(), good.end(), 1);
    GemmCase test(device(), {.m = groups + 5, .n = 8, .k = 32, .ends = good});
    test.upload();
    for (const int at : {0, groups * 32 / 33, groups - 1}) {
      for (const int end : {at - 1, groups + 6}) {
        Ends ends = good;
        ends[at] = end;
        expect_fault(test, ends);
      }
    }
  }
}

TEST_P(GroupedGemm, AGraphShowsBadEndsOnlyWhileTheyAreBad) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU throws";
  GemmCase test(device(), {.m = 64, .n = 72, .k = 1120, .ends = Ends{3, 3, 60}});
  test.upload();
  const Options split{.config = {.split_k = 2}};
  const Scratch scratch(device(), test.workspace_size(split));
  const support::Work replay =
      scratch.stream.capture([&] { test.launch(scratch.context(), split); });
  for (const bool good : {true, false, true}) {
    test.set_ends({3, good ? 3 : 2, 60});
    test.upload();
    replay();
    test.out.download();
    EXPECT_TRUE(good ? test.is_right() : matches(test.out.host(), {Table(64, 72, kNan)}));
  }
}

TEST_P(GroupedGemm, BadEndsAreAnErrorEverywhereWithNyblCheck) {
  setenv("NYBL_CHECK", "1", 1);
  for (const Layout& layout : {Layout{}, {.step = 2}}) {
    GemmCase test(device(),
                  {.m = 64, .n = 72, .k = 96, .ends = Ends{3, 3, 60}, .small_layout = layout});
    EXPECT_TRUE(test.passes());
    for (const Ends& ends : bad_ends(64)) {
      test.set_ends(ends);
      test.upload();
      EXPECT_TRUE(is_refused(test, {})) << test.describe();
    }
  }
  unsetenv("NYBL_CHECK");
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

TEST_P(GroupedGemm, PackedExpertsMoveAsEqualRunsOfBytes) {
  for (const auto& [x, w] : operand_types()) {
    for (const auto& [n, k] : {std::pair{128, 256}, {37, 70}}) {
      GemmCase test(device(), {30, n, k, {x}, {w, packed}, Ends{7, 19, 30}});
      test.upload();
      const Packed weights = std::get<Packed>(test.w.view());
      const std::size_t run = packed_size(weights) / 3;
      ASSERT_EQ(3 * run, packed_size(weights));
      const support::DeviceMemory in_transit(device(), run);
      auto* const bytes = static_cast<std::byte*>(const_cast<void*>(weights.data));
      // Experts (0, 1, 2) become (1, 2, 2), in the packed bytes and in the plain ones alike.
      for (const int to : {0, 1}) {
        in_transit.write(bytes + (to + 1) * run, run);
        in_transit.read(bytes + to * run, run);
        for (const TestTensor& part : {test.w.values(), test.w.scales()}) {
          part.fill([&](const Dims& at) {
            return part.get({at[0] + (at[0] == to), at[1], at[2]});
          });
          part.upload();
        }
      }
      EXPECT_TRUE(test.passes());
    }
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

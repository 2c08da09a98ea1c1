// MXFP4 times MXFP4 over long K, where AMX folds the scales of each run of 512 into integers.
#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <string>

#include "fixture.h"

namespace nybl::cpu_test {
namespace {

constexpr int kRunBlocks = 16;

using ScaleOf = std::function<std::int64_t(std::int64_t row, std::int64_t block)>;

class CpuFolded : public testing::Test {
 protected:
  MutableMXFP4 matrix(std::int64_t rows, std::int64_t k, const ScaleOf& scale) {
    const MutableMXFP4 q{memory.matrix(DType::u8, rows, k / 2),
                         memory.matrix(DType::u8, rows, (k + 31) / 32)};
    fill(q.codes, [&](auto, auto) { return random.integer(0, 255); });
    fill(q.scales, scale);
    return q;
  }

  /// Each run of each row has a span of `span(row, run)`, at a height of its own.
  ScaleOf spans(const ScaleOf& span) {
    return [this, span](std::int64_t row, std::int64_t block) {
      const std::int64_t run = block / kRunBlocks;
      const std::int64_t place = (block + row) % kRunBlocks;
      const std::int64_t above = place == 0   ? 0
                                 : place == 1 ? span(row, run)
                                              : random.integer(0, 3);
      return 115 + (3 * row + 5 * run) % 13 + above;
    };
  }

  ScaleOf narrow() {
    return spans([](auto, auto) { return 3; });
  }

  static MXFP4 rows_of(MXFP4 q, std::int64_t first, std::int64_t count) {
    for (Tensor* part : {&q.codes, &q.scales}) {
      part->data = static_cast<const std::byte*>(part->data) + first * part->strides[0];
      part->shape[0] = count;
    }
    return q;
  }

  std::string tier(const MXFP4& x, const MXFP4& w) {
    const MutableTensor out(nullptr, DType::f32, {}, {x.codes.shape[0], w.codes.shape[0]});
    return explain(GemmArgs{x, w, out}).at(0).tier;
  }

  Buffers memory;
  support::Random random{19};
};

TEST_F(CpuFolded, NarrowScalesGiveTheFloat64ResultAtEveryHeightAndTail) {
  const auto scale = [&](auto row, auto) { return 100 + row % 50 + random.integer(0, 3); };
  int round = 0;
  for (const std::int64_t m : {1, 15, 16, 17, 32, 33, 49, 70}) {
    memory = Buffers(++round % 2 == 0 ? Guard::before : Guard::behind);
    const std::int64_t k = 512 + 82 * (round - 1);
    const MXFP4 x = matrix(m, k, scale);
    const MXFP4 w = matrix(round % 2 == 0 ? 64 : 101, k, scale);
    ASSERT_EQ(tier(x, w), "int8");
    const std::vector<double> expected = expected_product(x, w);
    const Options options{.config = {.split_k = 1 << round % 4}};
    ASSERT_EQ(multiply(memory, x, w, options), expected) << m;
    ASSERT_EQ(multiply(memory, x, pack(w, memory.buffer(packed_size(w)))), expected) << m;
  }
}

TEST_F(CpuFolded, TheLargestSumsAreExactAtEveryHeightOfScales) {
  // On both sides of the scales that fold, and where sums are subnormal or overflow with the gain.
  constexpr int kLeast[] = {55, 94, 95, 127, 156, 157, 175};
  for (const int x_least : kLeast) {
    for (const int w_least : kLeast) {
      const MutableMXFP4 x = matrix(2, 512, [=](auto, auto b) { return x_least + (b ? 3 : 0); });
      const MutableMXFP4 w = matrix(64, 512, [=](auto, auto b) { return w_least + (b ? 3 : 0); });
      for (const MutableMXFP4& q : {x, w}) {
        fill(q.codes, [](auto row, auto) { return row % 2 == 0 ? 0x77 : 0xFF; });
      }
      ASSERT_EQ(multiply(memory, MXFP4(x), MXFP4(w)), expected_product(MXFP4(x), MXFP4(w)))
          << x_least << " and " << w_least;
    }
  }
}

TEST_F(CpuFolded, WideRunsAreRightAndLeaveOtherRowsTheirBits) {
  constexpr std::int64_t kM = 140;
  constexpr std::int64_t kN = 64;
  constexpr std::int64_t kK = 4 * 512 + 96;
  // One wide row in the first run, a quarter of them in the second, and one more in the third.
  const MXFP4 x = matrix(kM, kK, spans([](auto row, auto run) {
                           const bool wide = run == 0   ? row == kM - 1
                                             : run == 1 ? row % 4 == 1
                                                        : run == 2 && (row % 4 == 2 || row == 3);
                           return wide ? 4 + row % 3 * 9 : 3;
                         }));
  const MXFP4 w =
      matrix(kN, kK, spans([](auto row, auto run) { return row == 40 && run % 2 == 1 ? 4 : 3; }));
  const std::vector<double> all = multiply(memory, x, w);
  EXPECT_TRUE(is_within_bound(memory, x, w, kK));

  for (const auto& [first, count] : {std::pair{0, 1}, {1, 1}, {0, 17}, {100, 40}}) {
    EXPECT_TRUE(std::ranges::equal(multiply(memory, rows_of(x, first, count), w),
                                   std::span(all).subspan(first * kN, count * kN)))
        << count << " rows from " << first;
  }
  const int threads = omp_get_max_threads();
  omp_set_num_threads(3);
  EXPECT_EQ(multiply(memory, x, w, {.config = {.tile_m = 64, .tile_k = 64}}), all);
  omp_set_num_threads(threads);
}

TEST_F(CpuFolded, ANanScaleSpoilsOnlyItsOwnOutputs) {
  const MutableMXFP4 x = matrix(40, 1024, narrow());
  const MutableMXFP4 w = matrix(64, 1024, narrow());
  const std::vector<double> before = multiply(memory, MXFP4(x), MXFP4(w));
  fill(x.scales, [&](auto row, auto b) {
    return row == 7 && b >= 16 ? 255 : support::get(x.scales, {row, b});
  });
  support::set(w.scales, {50, 3}, 255);
  const std::vector<double> after = multiply(memory, MXFP4(x), MXFP4(w));
  for (std::size_t i = 0; i < after.size(); ++i) {
    ASSERT_TRUE(i / 64 == 7 || i % 64 == 50 ? std::isnan(after[i]) : after[i] == before[i]) << i;
  }
}

TEST_F(CpuFolded, RowsTooManyToFoldKeepTheirBits) {
  if (!backends().front().description.starts_with("amx")) GTEST_SKIP() << "Only AMX folds";
  const MXFP4 x = matrix(400, 1088, narrow());
  const MXFP4 w = matrix(64, 1088, narrow());
  ASSERT_EQ(tier(x, w), "bf16");
  ASSERT_EQ(tier(rows_of(x, 0, 40), w), "int8");
  EXPECT_TRUE(std::ranges::equal(multiply(memory, rows_of(x, 0, 40), w),
                                 std::span<const double>(multiply(memory, x, w)).first(40 * 64)));
}

/// Both products give the same bits, so only the workspace shows which one ran: weights decoded to
/// BF16 fill twice as much of it.
TEST_F(CpuFolded, NarrowRunsReachTheIntegerInstructions) {
  if (!backends().front().description.starts_with("amx")) GTEST_SKIP() << "Only AMX folds";
  const MXFP4 x = matrix(40, 512, narrow());
  const auto untouched_bytes = [&](const MXFP4& w) {
    const GemmArgs args{x, w, memory.matrix(DType::f32, 40, 64)};
    const Buffer workspace = memory.buffer(workspace_size(args));
    const std::span words(static_cast<std::uint64_t*>(workspace.data), workspace.bytes / 8);
    constexpr std::uint64_t kMark = 0x7F7F7F7F7F7F7F7F;
    std::ranges::fill(words, kMark);
    gemm(args, {nullptr, workspace});
    return 8 * std::ranges::count(words, kMark);
  };
  const MXFP4 wide = matrix(64, 512, spans([](auto, auto) { return 4; }));
  EXPECT_EQ(untouched_bytes(matrix(64, 512, narrow())) - untouched_bytes(wide), 32 * 512);
}

TEST_F(CpuFolded, GroupsStartAtAnyRow) {
  constexpr std::int64_t kK = 576;
  const auto scale = [&](auto, auto) { return random.integer(124, 127); };
  const MXFP4 x = matrix(60, kK, scale);
  const MXFP4 w = matrix(3 * 64, kK, scale);
  const std::int32_t ends[] = {3, 41, 60};
  const GroupedGemmArgs args{x,
                             MXFP4{{w.codes.data, DType::u8, {}, {3, 64, kK / 2}},
                                   {w.scales.data, DType::u8, {}, {3, 64, kK / 32}}},
                             {ends, DType::i32, {}, {3}},
                             memory.matrix(DType::f32, 60, 64)};
  ASSERT_EQ(explain(args).at(0).tier, "int8");
  grouped_gemm(args, {nullptr, memory.buffer(workspace_size(args))});
  std::vector<double> expected;
  for (std::int64_t group = 0, row = 0; group < 3; row = ends[group++]) {
    std::ranges::copy(
        expected_product(rows_of(x, row, ends[group] - row), rows_of(w, 64 * group, 64)),
        std::back_inserter(expected));
  }
  EXPECT_EQ(support::values(args.out), expected);
}

}  // namespace
}  // namespace nybl::cpu_test

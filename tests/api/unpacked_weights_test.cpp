// Against few tokens, Hopper multiplies unpacked MXFP4 weights as they lie.
#include <algorithm>

#include "tests/support/device_test.h"
#include "tests/support/feed_forward_case.h"
#include "tests/support/gemm_case.h"

namespace nybl::test {
namespace {

using enum DType;

class UnpackedWeights : public DeviceTest {
 protected:
  bool is_on_its_path(Case& test, bool is_in_place = true, const Options& options = {}) const {
    return !on_gpu() || bool{test.launches({.kernel = "interleave"}, options)} == is_in_place;
  }

  void check(GemmCase& test) const {
    EXPECT_TRUE(is_on_its_path(test)) << test.describe();
    EXPECT_TRUE(test.passes());
  }
};

NYBL_INSTANTIATE_ON_EVERY_DEVICE(UnpackedWeights);

TEST_P(UnpackedWeights, RandomShapes) {
  Random random(1);
  for (int trial = 0; trial < 24; ++trial) {
    const std::int64_t m = random.integer(1, 64);
    GemmCase test(
        device(),
        {.m = m,
         .n = 4 * m + random.integer(0, sized(40, 700)),
         .k = 128 * random.integer(1, sized(3, 40)),
         .x = {trial % 2 == 0 ? bf16 : mxfp4, Storage::plain, random_layout(random)},
         .w = {mxfp4, Storage::plain, {.padding = 16 * (trial % 3)}, {.padding = 4 * (trial % 5)}},
         .out = trial % 4 < 2 ? bf16 : f32,
         .bias = trial % 3 == 0 ? std::optional(bf16) : std::nullopt});
    check(test);
  }
}

TEST_P(UnpackedWeights, MoreTilesThanProcessors) {
  GemmCase test(device(), {.m = 35, .n = sized(200, 40'000), .k = 384, .w = {mxfp4}, .out = bf16});
  check(test);
}

TEST_P(UnpackedWeights, GroupsAndTheRowsPastThem) {
  GemmCase test(device(),
                {.m = 99, .n = 168, .k = 640, .w = {mxfp4}, .ends = std::vector{3, 3, 40, 80}});
  check(test);
}

TEST_P(UnpackedWeights, ALayersSecondProduct) {
  FeedForwardCase test(device(), {19, 160, 256, {bf16}, {mxfp4}, 4});
  EXPECT_TRUE(is_on_its_path(test));
  EXPECT_TRUE(test.passes());
}

TEST_P(UnpackedWeights, EveryScale) {
  GemmCase test(device(),
                {.m = 3, .n = 256, .k = 128, .w = {mxfp4}, .data = Data::ones, .random = false});
  test.x.values().fill([](const Dims& at) { return at[1] == 37 * at[0] ? 1 : 0; });
  test.w.scales().fill([](const Dims& at) { return static_cast<double>(at[0]); });
  check(test);
}

TEST_P(UnpackedWeights, OthersArePacked) {
  for (const MatrixSpec& w : {MatrixSpec{mxfp4, Storage::plain, {.padding = 8}},
                              {mxfp4, Storage::plain, {}, {.offset = 2}},
                              {mxfp4, Storage::plain, {}, {.transposed = true}},
                              {mxfp4, Storage::plain, {.rows_reversed = true}}}) {
    GemmCase test(device(), {.m = 5, .n = 72, .k = 256, .w = w});
    EXPECT_TRUE(is_on_its_path(test, false));
    EXPECT_TRUE(test.passes());
  }
  GemmCase test(device(), {.m = 5, .n = 72, .k = 256, .w = {mxfp4}});
  EXPECT_TRUE(is_on_its_path(test, false, {.batch_invariant = true}));
}

}  // namespace
}  // namespace nybl::test

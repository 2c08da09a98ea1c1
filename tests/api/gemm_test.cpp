#include <algorithm>

#include "tests/support/device_test.h"
#include "tests/support/gemm_case.h"

namespace nybl::test {
namespace {

using enum DType;
using enum Storage;

NYBL_ON_EVERY_DEVICE(Gemm);

bool some_config_reduces(Case& test, const std::string& reduction) {
  return std::ranges::any_of(test.configs(), [&](const Config& config) -> bool {
    return test.launches({.reduction = reduction}, {.config = config});
  });
}

TEST_P(Gemm, OneTile) {
  for (const auto& [x, w] : operand_types()) {
    for (const Storage storage : {plain, packed}) {
      EXPECT_TRUE(GemmCase(device(), {16, 64, 128, {x}, {w, storage}}).passes());
    }
  }
}

TEST_P(Gemm, EveryConfigWithTailsOnAllSides) {
  for (const auto& [x, w] : operand_types()) {
    GemmCase test(device(), {sized(150, 531), sized(136, 552), 2208, {x}, {w, packed}});
    EXPECT_TRUE(test.passes_with_every_config());
    EXPECT_TRUE(some_config_reduces(test, on_gpu() ? "flagged" : "workspace"));
    EXPECT_EQ(some_config_reduces(test, "tagged"), on_gpu());
  }
}

TEST_P(Gemm, EveryConfigWithUnpackedWeightsBiasAndAShortK) {
  for (const auto& [x, w] : operand_types()) {
    GemmCase test(device(),
                  {.m = 37, .n = 270, .k = 160, .x = {x}, .w = {w}, .out = bf16, .bias = f32});
    EXPECT_TRUE(test.passes_with_every_config());
  }
}

TEST_P(Gemm, EveryConfigWithMoreTilesThanProcessors) {
  for (const auto& [x, w] : {std::pair{bf16, bf16}, {bf16, mxfp4}, {mxfp4, mxfp4}}) {
    GemmCase test(device(), {.m = sized(300, 1290),
                             .n = sized(520, 3336),
                             .k = sized(64, 320),
                             .x = {x},
                             .w = {w, packed},
                             .out = f32,
                             .data = Data::integers});
    EXPECT_TRUE(test.passes_with_every_config());
  }
}

TEST_P(Gemm, EveryConfigWithFewTilesAndALongK) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU cuts K among a cluster's blocks";
  for (const std::int64_t m : {7, 59, 150}) {
    for (const auto& [w, out] : {std::pair{bf16, bf16}, {bf16, f32}, {mxfp4, bf16}}) {
      GemmCase test(device(), {.m = m, .n = 168, .k = 4128, .w = {w}, .out = out, .bias = f32});
      EXPECT_TRUE(test.passes_with_every_config());
      EXPECT_TRUE(some_config_reduces(test, "cluster"));
    }
  }
}

TEST_P(Gemm, EveryConfigAtFastPrecision) {
  for (const DType x : {bf16, mxfp4}) {
    GemmCase test(
        device(),
        {sized(70, 1030), sized(200, 1048), 1120, {.dtype = x, .low_scale = 117}, {mxfp4, packed}});
    EXPECT_TRUE(test.passes_with_every_config(kFast));
    if (x == mxfp4) {
      // This K is long enough for AMX's integers too.
      EXPECT_TRUE(test.launches(on_gpu() ? fast_tier() : Step{.tier = "int8"}, kFast));
    }
  }
}

TEST_P(Gemm, ProductsLargeEnoughForEightBitActivations) {
  for (const auto& [x, low_scale] : {std::pair{bf16, 124}, {f16, 116}, {bf16, 116}, {bf16, 115}}) {
    GemmCase test(
        device(),
        {.m = sized(100, 4100),
         .n = sized(72, 1544),
         .k = sized(160, 4128),
         .x = {x},
         .w = {.dtype = mxfp4, .storage = x == bf16 ? packed : plain, .low_scale = low_scale},
         .bias = bf16,
         .row_step = 29});
    EXPECT_TRUE(test.launches(fast_tier(), kFast));
    EXPECT_TRUE(test.passes(kFast));
    EXPECT_TRUE(test.passes());
  }
}

TEST_P(Gemm, EightBitActivationsWithEveryTailAndTile) {
  for (const std::int64_t tail : {2, 64, 82, 128}) {
    GemmCase test(device(), {.m = sized(30, 2900),
                             .n = sized(72, 1672),
                             .k = sized(128, 4224) + tail,
                             .x = {bf16, plain, {.transposed = tail == 82}},
                             .w = {mxfp4, packed},
                             .row_step = 97});
    EXPECT_TRUE(test.launches(fast_tier(), kFast));
    EXPECT_TRUE(test.passes(kFast));
    for (const Config& config : test.configs()) {
      const bool large = config.tile_m >= 128 && config.tile_n >= 128;
      if (tail != 64 || !large || config.split_k.value_or(2) != 2) continue;
      EXPECT_TRUE(test.passes({.precision = Precision::fast,
                               .config = {.tile_m = config.tile_m,
                                          .tile_n = config.tile_n,
                                          .split_k = config.split_k,
                                          .cluster = config.cluster}}));
    }
  }
}

TEST_P(Gemm, RowErrorLimitsHoldAtTheLongestDocumentedK) {
  for (const auto& [x, w] : {std::pair{bf16, bf16}, {f16, mxfp4}, {mxfp4, mxfp4}}) {
    GemmCase test(device(), {.m = sized(30, 1024),
                             .n = sized(64, 1024),
                             .k = 8192,
                             .x = {.dtype = x, .low_scale = 117},
                             .w = {.dtype = w, .low_scale = 117},
                             .row_step = 29});
    EXPECT_TRUE(test.passes());
    EXPECT_TRUE(test.passes(kFast));
  }
}

TEST_P(Gemm, OneFieldOfAConfigIsEnough) {
  GemmCase test(device(), {70, 200, 1024, {bf16}, {mxfp4, packed}});
  for (const Config& config :
       {Config{.tile_m = 16}, Config{.tile_n = 64}, Config{.tile_k = 64}, Config{.split_k = 4}}) {
    EXPECT_TRUE(test.launches({.config = config}, {.config = config}));
    EXPECT_TRUE(test.passes({.config = config}));
  }
}

TEST_P(Gemm, DefaultChoiceAtEveryBatchSize) {
  for (const std::int64_t m : {1, 2, 3, 4, 5, 8, 9, 17, 33, 65, 129, 257, 513, 1025, 2049}) {
    if (m > sized(129, 2049)) break;
    for (const auto& [x, w] :
         {std::pair{bf16, bf16}, {bf16, mxfp4}, {f16, mxfp4}, {mxfp4, mxfp4}}) {
      const std::int64_t n = sized(150, 1160);
      GemmCase test(
          device(),
          {.m = m, .n = n, .k = 736, .x = {x}, .w = {w, packed}, .out = x == f16 ? f16 : bf16});
      EXPECT_TRUE(test.passes());
      EXPECT_TRUE(test.passes(kFast));
      if (failed_enough()) return;
    }
  }
}

TEST_P(Gemm, EveryWidthOfTheWideTiles) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU's tiles have widths";
  for (std::int64_t m = 7; m < 330 && !failed_enough(); m += 15) {
    for (const DType w : {bf16, mxfp4}) {
      GemmCase test(device(), {.m = m, .n = 136, .k = 800, .w = {w, packed}, .out = bf16});
      EXPECT_TRUE(test.passes());
      for (const Config& config : test.configs()) {
        if (config.tile_m < 128 || config.split_k) continue;
        EXPECT_TRUE(test.passes({.config = config}));
      }
    }
  }
}

TEST_P(Gemm, EveryOutputAndBiasType) {
  for (const auto& [x, w] : operand_types()) {
    for (const DType out : {bf16, f16, f32}) {
      for (const DType bias : {bf16, f16, f32}) {
        GemmCase test(device(),
                      {.m = 19, .n = 136, .k = 256, .x = {x}, .w = {w}, .out = out, .bias = bias});
        EXPECT_TRUE(test.passes({.config = {.split_k = 1}}));
        EXPECT_TRUE(test.passes({.config = {.split_k = 2}}));
        if (failed_enough()) return;
      }
    }
  }
}

TEST_P(Gemm, EveryLayoutWithColumnMajorScalesIsExact) {
  for (const std::int64_t m : {std::int64_t{7}, sized(80, 1040)}) {
    for (int layout = 0; layout < 8; ++layout) {
      const auto bit = [&](int index) { return Layout{.transposed = (layout >> index & 1) != 0}; };
      GemmCase test(device(), {.m = m,
                               .n = sized(144, 1040),
                               .k = 416,
                               .x = {mxfp4, plain, bit(0), {.transposed = true, .padding = 249}},
                               .w = {mxfp4, plain, bit(1), {.transposed = true}},
                               .out = layout % 3 == 0 ? f16 : bf16,
                               .out_layout = bit(2)});
      EXPECT_TRUE(test.passes());
      if (failed_enough()) return;
    }
  }
}

TEST_P(Gemm, PreshuffledOperands) {
  for (const std::int64_t m : {std::int64_t{48}, sized(16, 1040)}) {
    for (const MatrixSpec& x : {MatrixSpec{bf16}, {f16}, {mxfp4}, {mxfp4, preshuffled}}) {
      for (const Storage storage : {preshuffled, preshuffled_then_packed}) {
        const MatrixSpec w{.dtype = mxfp4, .storage = storage, .scale_layout = {.padding = 1}};
        EXPECT_TRUE(GemmCase(device(), {m, sized(80, 1040), 320, x, w}).passes());
      }
    }
  }
}

TEST_P(Gemm, RandomShapesAndStrides) {
  Random random(1);
  for (int trial = 0; trial < 400 && !failed_enough(); ++trial) {
    const auto [x, w] = pick(random, operand_types());
    GemmCase test(device(), random_gemm(random, x, w, sized(200, 400)));
    EXPECT_TRUE(test.passes());
    if (HasFailure()) continue;
    EXPECT_TRUE(test.passes({.precision = trial % 4 == 0 ? Precision::fast : Precision::full,
                             .batch_invariant = trial % 5 == 0,
                             .config = pick(random, test.configs())}));
  }
}

TEST_P(Gemm, RandomStridesOfLargeOperands) {
  Random random(2);
  for (int trial = 0; trial < sized(4, 16) && !failed_enough(); ++trial) {
    GemmSpec spec = random_gemm(random, trial % 2 == 0 ? mxfp4 : bf16, mxfp4, 200);
    spec.m += sized(200, 1024);
    spec.n += sized(200, 1024);
    spec.k += 128;
    GemmCase test(device(), spec);
    EXPECT_TRUE(test.passes());
    EXPECT_TRUE(test.passes(kFast));
  }
}

TEST_P(Gemm, ZeroSizes) {
  for (const auto& [x, w] : operand_types()) {
    for (const Storage storage : {plain, packed}) {
      for (const auto& [m, n, k] : {Dims{0, 8, 64}, {8, 0, 64}, {0, 0, 0}, {9, 70, 0}}) {
        EXPECT_TRUE(GemmCase(device(), {m, n, k, {x}, {w, storage}}).gives(0));
        GemmCase biased(device(),
                        {.m = m, .n = n, .k = k, .x = {x}, .w = {w, storage}, .bias = bf16});
        EXPECT_TRUE(biased.passes({.config = {.split_k = 2}}));
        if (failed_enough()) return;
      }
    }
  }
}

TEST_P(Gemm, WorkspaceStaysWithinItsPromise) {
  constexpr std::size_t kAllowance = std::size_t{64} << 20;
  for (const std::int64_t m : {1, 16, 300, 8192, 65536}) {
    for (const auto& [n, k] : {std::pair<std::int64_t, std::int64_t>{8192, 8192},
                               {106496, 16384},
                               {65536, 64},
                               {64, 65536}}) {
      const auto shaped = [&](DType dtype, std::int64_t rows, std::int64_t cols) -> Operand {
        if (dtype != mxfp4) return Tensor(nullptr, dtype, device(), {rows, cols});
        return MXFP4{{nullptr, u8, device(), {rows, cols / 2}},
                     {nullptr, u8, device(), {rows, cols / 32}}};
      };
      for (const auto& [x, w] :
           {std::pair{bf16, bf16}, {bf16, mxfp4}, {f16, mxfp4}, {mxfp4, mxfp4}}) {
        SCOPED_TRACE(testing::Message()
                     << m << " " << n << " " << k << " " << name(x) << " " << name(w));
        GemmArgs args{shaped(x, m, k), shaped(w, n, k), {nullptr, bf16, device(), {m, n}}};
        for (const Options& options : {Options{}, kFast}) {
          EXPECT_LE(workspace_size(args, options), 2 * (m * k + n * k + m * n) + kAllowance);
        }
        args.w = Packed{nullptr, w, device(), 2, {n, k}};
        if (m <= 16) {
          EXPECT_LE(workspace_size(args), 2 * (m * k + m * n) + kAllowance);
        }
        if (failed_enough()) return;
      }
    }
  }
}

}  // namespace
}  // namespace nybl::test

// `gemm` and `grouped_gemm` with FP8, NVFP4 and INT4 weights.
#include <algorithm>
#include <cmath>
#include <set>

#include "tests/support/device_test.h"
#include "tests/support/gemm_case.h"

namespace nybl::test {
namespace {

using enum DType;
using enum Storage;
using Ends = std::vector<int>;

/// With the least K from `k` up that the weights allow.
GemmSpec product(const Pairing& types, Storage storage, std::int64_t m, std::int64_t n,
                 std::int64_t k, const std::optional<Ends>& ends = {}) {
  return {m, n, types.w.fit(k), stored(types.x), stored(types.w, storage), ends};
}

GemmSpec biased(GemmSpec spec, DType out = f32) {
  spec.bias = out;
  spec.out = out;
  return spec;
}

GemmSpec ones(GemmSpec spec) {
  spec.data = Data::ones;
  return spec;
}

/// For data that a test goes on to change.
GemmSpec edited(GemmSpec spec) {
  spec.random = false;
  return spec;
}

GemmSpec sampled(GemmSpec spec, std::int64_t row_step) {
  spec.row_step = row_step;
  return spec;
}

/// `by` for the first block and for one in three of the others, and 1 for the rest.
std::function<double(const Dims&)> here_and_there(double by) {
  return [=](const Dims& at) { return (at[0] + 2 * at[1] + at[2]) % 3 == 0 ? by : 1; };
}

double finite_e4m3(std::int64_t any) {
  return static_cast<double>(any % 128 == 127 ? 0 : any % 256);
}

void make_identity(const TestMatrix& matrix) {
  const double one = matrix.format().dtype == fp8 ? 0x38 : 1;
  matrix.values().fill([&](const Dims& at) { return at[0] == at[1] ? one : 0; });
}

NYBL_WITH_EVERY_SCALED_FORMAT(ScaledGemm);

TEST_P(ScaledGemm, OneTileOfOnes) {
  for (const Pairing& types : gemm_pairings(format())) {
    EXPECT_TRUE(GemmCase(device(), ones(product(types, packed, 16, 64, 128))).gives(128));
  }
}

/// Each output is one weight, so that even the least of them is held to its own size.
TEST_P(ScaledGemm, EveryCodeAtEveryPlace) {
  for (const Pairing& types : gemm_pairings(format())) {
    const std::int64_t k = types.w.fit(sized(64, 128));
    for (const Storage storage : {plain, packed}) {
      GemmCase test(device(), edited(product(types, storage, k, 256, k)));
      make_identity(test.x);
      test.w.values().fill([&](const Dims& at) {
        if (format() == fp8) return finite_e4m3(at[0] + 37 * at[1]);
        return static_cast<double>((at[0] + at[1]) % 16 + (at[0] + at[1] + 8) % 16 * 16);
      });
      if (format() == nvfp4) {
        test.w.scales().fill([](const Dims& at) { return finite_e4m3(at[0] + 37 * at[1]); });
      }
      EXPECT_TRUE(test.passes());
    }
  }
}

TEST_P(ScaledGemm, EveryScalingWithEveryTileAndSplit) {
  bool is_packed = false;
  for (const Pairing& types : every_pairing(true)) {
    if (types.x.dtype == bf16) is_packed = !is_packed;
    const Storage storage = is_packed == (types.x.dtype != f16) ? packed : plain;
    GemmCase test(device(),
                  biased(product(types, storage, sized(5, 37), sized(136, 296), sized(257, 1121))));
    EXPECT_TRUE(test.passes_with_every_split());
    if (is_large()) {
      EXPECT_TRUE(test.passes_with_every_tile());
    }
    if (failed_enough()) return;
  }
}

TEST_P(ScaledGemm, EveryConfigWithTailsOnAllSides) {
  for (const Pairing& types : is_large() ? gemm_pairings(format()) : usual_pairings(format())) {
    GemmCase test(device(),
                  sampled(product(types, packed, sized(67, 275), sized(72, 296), sized(289, 2209)),
                          sized(3, 1)));
    EXPECT_TRUE(test.passes_with_every_config());
  }
}

TEST_P(ScaledGemm, EveryTileWithMoreTilesThanProcessors) {
  for (const Pairing& types : usual_pairings(format())) {
    GemmCase test(
        device(),
        sampled(biased(product(types, packed, sized(270, 1290), sized(264, 3336), sized(64, 384)),
                       bf16),
                29));
    EXPECT_TRUE(test.passes_with_every_tile());
  }
}

TEST_P(ScaledGemm, FewTilesAndALongK) {
  for (const Pairing& types : gemm_pairings(format())) {
    for (const int m : {7, 59, 150}) {
      if (m > sized(7, 150)) break;
      GemmCase test(device(),
                    biased(product(types, packed, m, sized(24, 168), 4129), m == 59 ? bf16 : f32));
      EXPECT_TRUE(test.passes_with_every_split());
      if (failed_enough()) return;
    }
  }
}

TEST_P(ScaledGemm, DefaultChoiceAtEveryBatchSize) {
  for (const int m : {1, 2, 3, 4, 5, 9, 17, 33, 65, 129, 257, 1025}) {
    if (m > sized(33, 1025)) break;
    for (const Pairing& types : m % 4 == 1 ? gemm_pairings(format()) : usual_pairings(format())) {
      GemmSpec spec = product(types, packed, m, sized(72, 520), sized(160, 736));
      spec.out = types.x.dtype == f16 ? f16 : bf16;
      GemmCase test(device(), sampled(spec, m > 100 ? 7 : 1));
      EXPECT_TRUE(test.passes());
      EXPECT_TRUE(test.passes(kFast));
      if (failed_enough()) return;
    }
  }
}

TEST_P(ScaledGemm, EveryWidthOfTheWideTiles) {
  if (!is_large()) GTEST_SKIP() << "only a GPU's tiles have widths";
  for (int m = 7; m < 330 && !failed_enough(); m += 15) {
    GemmCase test(device(), product({bf16, format()}, packed, m, 136, 800));
    EXPECT_TRUE(test.passes_with_every_tile());
  }
}

// Poison, or a page that faults, lies right behind the codes and the scales.
TEST_P(ScaledGemm, KTail) {
  for (const Pairing& types : gemm_pairings(format())) {
    std::set<std::int64_t> lengths;
    for (const int k : {1, 15, 18, 31, 34, 65, 96, 127, 130, 257, 704})
      lengths.insert(types.w.fit(k));
    for (const std::int64_t k : lengths) {
      EXPECT_TRUE(GemmCase(device(), product(types, plain, 1, 33, k)).passes());
      EXPECT_TRUE(GemmCase(device(), product(types, packed, sized(18, 70), 33, k)).passes());
      if (failed_enough()) return;
    }
  }
}

TEST_P(ScaledGemm, RowErrorLimitsHoldAtTheLongestDocumentedK) {
  for (const Pairing& types : is_large() ? gemm_pairings(format()) : usual_pairings(format())) {
    GemmCase test(device(), sampled(product(types, packed, sized(8, 300), sized(64, 256), 8192),
                                    sized(7, 29)));
    EXPECT_TRUE(test.passes());
  }
}

TEST_P(ScaledGemm, RandomShapesAndStrides) {
  Random random(1);
  for (int trial = 0; trial < sized(45, 120) && !failed_enough(); ++trial) {
    const auto [x, w] = random_pairing(random, true);
    GemmSpec spec = random_gemm(random, x, w, sized(140, 300));
    if (trial % 3 == 0) spec.ends = random_ends(random, random.integer(1, 7), spec.m);
    GemmCase test(device(), spec);
    if (trial % 2 == 0) test.w.multiply_scales(here_and_there(-1));
    EXPECT_TRUE(test.passes());
    const std::vector<Config> configs = test.configs();
    EXPECT_TRUE(test.passes({.precision = trial % 4 == 0 ? Precision::fast : Precision::full,
                             .batch_invariant = trial % 5 == 0,
                             .config = pick(random, configs)}));
  }
}

TEST_P(ScaledGemm, ZeroSizes) {
  for (const Pairing& types : {gemm_pairings(format()).front(), gemm_pairings(format()).back()}) {
    for (const Storage storage : {plain, packed}) {
      for (const auto& [m, n, k] : {Dims{0, 8, 64}, {8, 0, 64}, {0, 0, 0}, {9, 70, 0}}) {
        EXPECT_TRUE(GemmCase(device(), product(types, storage, m, n, k)).gives(0));
        EXPECT_TRUE(
            GemmCase(device(), biased(product(types, storage, m, n, k))).passes_with_every_split());
        if (failed_enough()) return;
      }
    }
  }
}

class ScaledValues : public DeviceTest {
 protected:
  static constexpr int kFeatures = 136;

  /// Lets `edit` change the random data of one row, of a few and of many.
  static void check(const std::function<void(GemmCase&)>& edit, const Options& options = {},
                    const std::vector<Pairing>& pairings = gemm_pairings(format())) {
    for (const Pairing& types : pairings) {
      for (const auto& [m, storage] :
           {std::pair<std::int64_t, Storage>{1, packed}, {3, plain}, {sized(18, 150), packed}}) {
        GemmCase test(device(), edited(product(types, storage, m, kFeatures, sized(162, 546))));
        edit(test);
        EXPECT_TRUE(test.passes(options));
        if (failed_enough()) return;
      }
    }
  }

  /// Keeps FP16 scales from zero and their products from infinity.
  static int allowed(const TestMatrix& w, int power) {
    return w.format().scaling.dtype == f16 ? std::clamp(power, -18, 12) : power;
  }

  static Dims last_of(const TestTensor& matrix) {
    return {matrix.host().shape[0] - 1, matrix.host().shape[1] - 1};
  }
};

NYBL_INSTANTIATE_WITH_EVERY_SCALED_FORMAT(ScaledValues);

TEST_P(ScaledValues, ScalesMayBeZeroOrNegative) {
  for (const double factor : {0, -1}) {
    SCOPED_TRACE(testing::Message() << "some scales times " << factor);
    check([&](GemmCase& test) {
      test.w.multiply_scales(here_and_there(factor));
      if (test.x.format().is_scaled()) test.x.multiply_scales(here_and_there(factor));
    });
  }
}

TEST_P(ScaledValues, ScalesMayBeTinyOrLarge) {
  // FP8's scales are then about 2^-100, on both sides of 2^8, and about 2^93.
  for (const int power : {-93, 15, 100}) {
    SCOPED_TRACE(testing::Message() << "weights times 2^" << power);
    check([&](GemmCase& test) { test.w.shift(allowed(test.w, power)); });
  }
}

TEST_P(ScaledValues, SmallBlocksSurviveBesideALargeOne) {
  check([](GemmCase& test) {
    const int width = test.w.format().scaling.block.cols;
    // NVFP4's scales have no room to grow, so the others become subnormal.
    const double large = format() == nvfp4 ? 1 : std::exp2(allowed(test.w, 40));
    const double small = format() == nvfp4 ? 0x1p-15 : 1;
    test.w.multiply_scales([&](const Dims& block) { return block[1] == 1 ? large : small; });
    test.x.zero_columns(width, 2 * width);
  });
}

TEST_P(ScaledValues, ActivationsMayHaveAnySizeThatTheirTypeHolds) {
  for (const bool is_large : {false, true}) {
    SCOPED_TRACE(is_large ? "large x" : "small x");
    check([&](GemmCase& test) {
      const bool is_f16 = test.x.format().dtype == f16;
      test.x.shift(is_large ? (is_f16 ? 13 : 60) : (is_f16 ? -16 : -60));
    });
  }
}

TEST_P(ScaledValues, ANanScaleSpoilsOnlyTheColumnsOfItsBlock) {
  check([](GemmCase& test) {
    const Dims last = last_of(test.w.scales());
    test.w.multiply_scales([&](const Dims& block) { return block == last ? kNan : 1; });
  });
  check(
      [](GemmCase& test) {
        test.w.multiply_scales([&](const Dims& block) { return block == Dims{} ? kNan : 1; });
        test.x.zero_columns(0, 128);
        if (format() != int4) test.w.zero_columns(0, 128);
      },
      kFast);
}

TEST_P(ScaledValues, ANanInXStaysInItsRow) {
  check([](GemmCase& test) {
    test.x.values().set(last_of(test.x.values()), test.x.format().is_scaled() ? 0x7F : kNan);
  });
}

NYBL_WITH_EVERY_SCALED_FORMAT(ScaledGroups);

TEST_P(ScaledGroups, EveryConfigWithUnevenGroups) {
  const Ends ends{3, 3, 20, 21, static_cast<int>(sized(90, 150)), static_cast<int>(sized(99, 420))};
  const std::vector<Pairing> pairings = gemm_pairings(format());
  for (const Pairing& types : pairings) {
    GemmCase test(device(), biased(product(types, packed, ends.back() + 11, sized(40, 168),
                                           sized(161, 1121), ends)));
    EXPECT_TRUE(&types == pairings.data() ? test.passes_with_every_config()
                                          : test.passes_with_every_split());
  }
}

TEST_P(ScaledGroups, EveryTileWithGroupsOfEveryWidth) {
  Ends ends;
  for (int size = 1, end = 0; size < sized(20, 260); size += sized(3, 15))
    ends.push_back(end += size);
  for (const Pairing& types : gemm_pairings(format())) {
    GemmCase test(device(),
                  product(types, packed, ends.back(), sized(40, 136), sized(96, 384), ends));
    EXPECT_TRUE(test.passes_with_every_tile());
  }
}

TEST_P(ScaledGroups, MoreTilesThanProcessors) {
  Random random(1);
  for (const Pairing& types : usual_pairings(format())) {
    const std::int64_t rows = sized(100, 700);
    GemmCase test(device(), product(types, plain, rows, sized(40, 776), 256,
                                    random_ends(random, sized(20, 70), rows)));
    EXPECT_TRUE(test.passes_with_every_tile());
  }
}

TEST_P(ScaledGroups, TheMostExperts) {
  Random random(2);
  const Ends ends = random_ends(random, 4096, 3000);
  EXPECT_TRUE(
      GemmCase(device(), biased(product({bf16, format()}, plain, 3000, 8, 32, ends))).passes());
}

TEST_P(ScaledGroups, EmptyGroups) {
  for (const Pairing& types : {gemm_pairings(format()).front(), gemm_pairings(format()).back()}) {
    for (const Storage storage : {plain, packed}) {
      const auto gives = [&](double value, std::int64_t m, std::int64_t k, const Ends& ends) {
        return GemmCase(device(), ones(product(types, storage, m, 72, k, ends))).gives(value);
      };
      EXPECT_TRUE(gives(96, 32, 96, {16, 16, 32, 32}));
      EXPECT_TRUE(gives(0, 0, 96, {0, 0}));
      EXPECT_TRUE(gives(0, 32, 0, {16, 32}));
      EXPECT_TRUE(gives(0, 32, 96, {0, 0}));
      EXPECT_TRUE(gives(0, 32, 96, {}));
      if (failed_enough()) return;
    }
  }
}

TEST_P(ScaledGroups, NanHarmsNobodyInAnIdleExpertOrPastTheLastGroup) {
  for (const Pairing& types : gemm_pairings(format())) {
    for (const Storage storage : {plain, packed}) {
      GemmCase test(device(),
                    edited(biased(product(types, storage, 64, 70, 162, Ends{20, 20, 40}))));
      test.w.multiply_scales([](const Dims& block) { return block[0] == 1 ? kNan : 1; });
      if (format() == nvfp4) test.w.extra().set({1}, kNan);
      const TestTensor& x = test.x.values();
      x.fill([&](const Dims& at) {
        return at[0] < 40 ? x.get(at) : types.x.is_scaled() ? 0x7F : kNan;
      });
      EXPECT_TRUE(test.passes());
      EXPECT_EQ(test.out.get({40, 0}), 0);
      if (failed_enough()) return;
    }
  }
}

TEST_P(ScaledGroups, BadEndsShow) {
  for (const Pairing& types : {gemm_pairings(format()).front(), gemm_pairings(format()).back()}) {
    for (const Storage storage : {plain, packed}) {
      for (const Ends& ends : {Ends{30, 10, 50}, {-5, 20, 1 << 30}}) {
        GemmCase test(device(), product(types, storage, 64, 72, sized(32, 1120), ends));
        test.upload();
        const Scratch scratch(device(), test.workspace_size({}));
        EXPECT_TRUE(on_gpu() ? test.gives(kNan)
                             : fails_with([&] { test.launch(scratch.context(), {}); },
                                          {"grouped_gemm: ends["}));
      }
    }
  }
}

TEST_P(ScaledGroups, PackedExpertsMoveAsEqualRunsOfBytes) {
  for (const Pairing& types : main_pairings(format())) {
    GemmCase test(device(), product(types, packed, 30, 37, 69, Ends{7, 19, 30}));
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
      for (const TestTensor& part : test.w.tensors()) {
        part.fill([&](const Dims& at) { return part.get({at[0] + (at[0] == to), at[1], at[2]}); });
        part.upload();
      }
    }
    EXPECT_TRUE(test.passes());
  }
}

class Fp8Values : public ScaledValues {};
NYBL_INSTANTIATE_WITH(Fp8, Fp8Values, fp8);

TEST_P(Fp8Values, ANanValueSpoilsOnlyItsColumn) {
  for (const Options& options : {Options{}, kFast}) {
    check(
        [](GemmCase& test) {
          test.w.values().set(last_of(test.w.values()), 0xFF);
          // One for each place in a word of four, and under activations that are zero.
          for (int place = 0; place < 4; ++place)
            test.w.values().set({9 * place + 2, 68 + place}, 0x7F);
          test.x.zero_columns(68, 70);
        },
        options);
  }
}

TEST_P(Fp8Values, ANanScaleOfXStaysInItsRow) {
  check([](GemmCase& test) { test.x.scales().set(last_of(test.x.scales()), kNan); }, {},
        {{kFp8Activations, fp8}});
}

TEST_P(Fp8Values, EveryCodeOfX) {
  GemmCase test(device(), edited(product({kFp8Activations, fp8}, packed, 256, 136, 136)));
  test.x.values().fill([](const Dims& at) { return finite_e4m3(at[0] + 37 * at[1]); });
  make_identity(test.w);
  EXPECT_TRUE(test.passes());
}

TEST_P(Fp8Values, ALargeXWhichAGpuTakesInTwoHalves) {
  for (const Pairing& types : {Pairing{kFp8Activations, fp8}, {f16, fp8}}) {
    GemmCase test(device(),
                  sampled(product(types, packed, sized(9, 4101), 8, sized(136, 4232)), 4));
    EXPECT_TRUE(test.passes());
    EXPECT_EQ(std::ranges::count(test.explain({}), "gemm", &Step::kernel), on_gpu() ? 2 : 1);
  }
}

TEST_P(Fp8Values, TheLeastPowersOfTwoAreNotZero) {
  for (const int byte : {1, 0}) {
    for (const int m : {1, 40}) {
      GemmCase test(device(), ones(product({bf16, {fp8, {{}, u8}}}, packed, m, 72, 32)));
      test.w.scales().fill(byte);
      test.x.values().fill(0x1p40);
      EXPECT_TRUE(test.gives(std::ldexp(32, byte - 87))) << "scale byte " << byte;
    }
  }
}

TEST_P(Fp8Values, SubnormalScalesAreNotZero) {
  for (const Block block : {Block{}, {1, kWhole}}) {
    for (const int m : {1, 40}) {
      GemmCase test(device(), ones(product({bf16, {fp8, {block, f32}}}, packed, m, 72, 32)));
      test.w.values().fill(0x78);  // 256
      test.w.scales().fill(0x1.8p-130);
      test.x.values().fill(0x1p40);
      EXPECT_TRUE(test.gives(0x1.8p-77));
    }
  }
}

class Nvfp4Values : public ScaledValues {};
NYBL_INSTANTIATE_WITH(Nvfp4, Nvfp4Values, nvfp4);

TEST_P(Nvfp4Values, AGlobalScaleMayBeZeroNegativeOrNan) {
  for (const double scale : {0.0, -0.3, kNan}) {
    SCOPED_TRACE(testing::Message() << "global scale " << scale);
    check([&](GemmCase& test) { test.w.extra().fill(scale); });
  }
}

TEST_P(Nvfp4Values, AScaleByteOfAllOnesIsNanToo) {
  check([](GemmCase& test) { test.w.scales().set({77, 3}, 0xFF); });
}

class Int4Values : public ScaledValues {};
NYBL_INSTANTIATE_WITH(Int4, Int4Values, int4);

TEST_P(Int4Values, SevenBitsOfAZeroPointCount) {
  check([](GemmCase& test) {
    test.w.extra().fill(
        [](const Dims& at) { return static_cast<double>((at[0] + 120 * at[1]) % 256); });
  });
}

}  // namespace
}  // namespace nybl::test

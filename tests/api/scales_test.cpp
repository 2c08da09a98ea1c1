// A GPU multiplies MXFP4 as INT8 while a row's scales span at most 3, as FP8 while they span at
// most 14, as FP16 while they span at most 30, and as BF16 otherwise. These tests stand on both
// sides of each limit.
#include <cstdlib>

#include "tests/support/device_test.h"
#include "tests/support/gemm_case.h"

namespace nybl::test {
namespace {

using enum DType;

class Scales : public DeviceTest {
 protected:
  static constexpr int kLength = 288;
  static constexpr int kRowStep = 29;

  /// Lets `edit` change the random data, then checks small and large batches in both precisions.
  static void check(const std::vector<DType>& activations,
                    const std::function<void(GemmCase&)>& edit) {
    for (const DType x : activations) {
      for (const auto& [m, pack] : {std::pair<std::int64_t, bool>{16, false},
                                    {16, true},
                                    {sized(40, 1032), false},
                                    {sized(40, 1032), true}}) {
        GemmCase test(device(), {.m = m,
                                 .n = m == 16 ? 136 : sized(72, 1032),
                                 .k = kLength,
                                 .x = {x},
                                 .w = {mxfp4, pack ? Storage::packed : Storage::plain},
                                 .random = false});
        edit(test);
        if (x == mxfp4 && m > 16) {
          EXPECT_TRUE(test.launches(integer_tier()));
          EXPECT_TRUE(test.launches(fast_tier(), kFast));
        }
        EXPECT_TRUE(test.passes());
        EXPECT_TRUE(test.passes(kFast));
        if (failed_enough()) return;
      }
    }
  }

  enum class Rounds : std::uint8_t { always, on_the_cpu };

  /// The same for float activations and a product large enough for the FP8 tier. Only the device
  /// knows whether the scales let it run, but the result's error tells.
  static void check_rounding(Rounds rounds, const std::function<void(GemmCase&)>& edit) {
    for (const DType x : {bf16, f16}) {
      GemmCase test(device(), {.m = sized(30, 3200),
                               .n = sized(72, 1544),
                               .k = sized(kLength, 4128),
                               .x = {x},
                               .w = {mxfp4, x == bf16 ? Storage::packed : Storage::plain},
                               .row_step = sized(1, kRowStep)});
      edit(test);
      EXPECT_TRUE(test.launches(fast_tier(), kFast));
      EXPECT_TRUE(test.passes(kFast));
      if (!on_gpu() && cpu_has_amx()) continue;  // It has no 8-bit tier.
      const bool is_precise = test.is_right({.precision = Precision::full});
      EXPECT_EQ(is_precise, on_gpu() && rounds == Rounds::on_the_cpu) << test.describe();
    }
  }

  static void shift_scales(const TestMatrix& matrix, const std::function<int(const Dims&)>& shift) {
    matrix.scales().fill(
        [&](const Dims& index) { return matrix.scales().get(index) + shift(index); });
  }

  static std::int64_t last_row(const TestMatrix& matrix) {
    return matrix.values().host().shape[0] - 1;
  }
};

NYBL_INSTANTIATE_ON_EVERY_DEVICE(Scales);

/// The other side is zero under the one large block, so that the small blocks make the whole
/// result.
void spread(const TestMatrix& wide, const TestMatrix& other, int span) {
  wide.scales().fill([&](const Dims& index) { return index[1] == 1 ? 127 : 127 - span; });
  other.zero_columns(32, 64);
}

TEST_P(Scales, SmallBlocksOfWeightsSurvive) {
  for (const int span : {3, 4, 14, 15, 40}) {
    SCOPED_TRACE(testing::Message() << "span " << span);
    check({mxfp4, bf16, f16}, [&](GemmCase& test) { spread(test.w, test.x, span); });
  }
}

TEST_P(Scales, SmallBlocksOfActivationsSurvive) {
  for (const int span : {3, 4, 14, 15, 40}) {
    SCOPED_TRACE(testing::Message() << "span " << span);
    check({mxfp4}, [&](GemmCase& test) { spread(test.x, test.w, span); });
  }
}

TEST_P(Scales, OneWideRowIsEnough) {
  for (const int span : {4, 14, 15}) {
    SCOPED_TRACE(testing::Message() << "span " << span);
    const auto widen = [&](const TestMatrix& matrix) {
      matrix.scales().set({last_row(matrix), 0}, 124);
      matrix.scales().set({last_row(matrix), kLength / 32 - 1}, 124 + span);
    };
    check({mxfp4}, [&](GemmCase& test) { widen(test.x); });
    check({mxfp4}, [&](GemmCase& test) { widen(test.w); });
  }
}

TEST_P(Scales, RowsMayDifferWidely) {
  check({mxfp4, bf16, f16}, [](GemmCase& test) {
    shift_scales(test.w,
                 [](const Dims& index) { return static_cast<int>(index[0] * 7 % 81) - 40; });
    shift_scales(test.x,
                 [](const Dims& index) { return static_cast<int>(index[0] * 5 % 61) - 30; });
  });
}

TEST_P(Scales, BlocksOfZerosMayHaveAnyScale) {
  check({mxfp4, bf16, f16}, [](GemmCase& test) {
    const TestMatrix& w = test.w;
    w.values().fill([&](const Dims& index) {
      const bool zero = index[1] / 16 % 3 == 0 || index[0] == 5;
      return zero ? static_cast<double>(index[1] % 2 * 0x88) : w.values().get(index);
    });
    w.scales().fill([&](const Dims& index) {
      return index[1] % 3 == 0 ? static_cast<double>((index[0] + index[1]) % 2 * 254)
                               : w.scales().get(index);
    });
  });
}

TEST_P(Scales, NanStaysInItsRowAndColumn) {
  check({mxfp4, bf16, f16}, [](GemmCase& test) {
    test.w.scales().set({last_row(test.w), 8}, 255);
    // Zeros under a NaN scale are NaN too.
    test.w.zero_columns(64, 96);
    test.w.scales().set({3, 2}, 255);
  });
  check({mxfp4}, [](GemmCase& test) { test.x.scales().set({7, 4}, 255); });
  check({bf16, f16}, [](GemmCase& test) { test.x.values().set({7, 100}, kNan); });
}

TEST_P(Scales, VeryLargeMeetsVerySmall) {
  for (const int shift : {-124, -60, 60, 124}) {
    SCOPED_TRACE(testing::Message() << "weight scales shifted by " << shift);
    check({mxfp4}, [&](GemmCase& test) {
      shift_scales(test.w, [&](const Dims&) { return shift; });
      shift_scales(test.x, [&](const Dims&) { return -shift; });
    });
  }
}

TEST_P(Scales, FloatActivationsTakeScalesFarOutsideFp16) {
  for (const int shift : {-100, -20, 20, 100}) {
    SCOPED_TRACE(testing::Message() << "weight scales shifted by " << shift);
    check({f16, bf16},
          [&](GemmCase& test) { shift_scales(test.w, [&](const Dims&) { return shift; }); });
  }
}

TEST_P(Scales, RoundedActivationsMeetSpansUpTo11) {
  for (const int span : {3, 11, 12, 15, 40}) {
    SCOPED_TRACE(testing::Message() << "span " << span);
    check_rounding(span <= 11 ? Rounds::always : Rounds::on_the_cpu,
                   [&](GemmCase& test) { spread(test.w, test.x, span); });
  }
  check_rounding(Rounds::on_the_cpu, [](GemmCase& test) {
    test.w.scales().set({last_row(test.w), 0}, 127);
    test.w.scales().set({last_row(test.w), 8}, 127 - 12);
  });
}

TEST_P(Scales, RoundedActivationsMeetScalesWithin2To40) {
  for (const int shift : {-100, -30, 30, 100}) {
    SCOPED_TRACE(testing::Message() << "weight scales shifted by " << shift);
    check_rounding(std::abs(shift) < 40 ? Rounds::always : Rounds::on_the_cpu, [&](GemmCase& test) {
      shift_scales(test.w, [&](const Dims&) { return shift; });
    });
  }
}

TEST_P(Scales, RoundedActivationsMeetZerosOfAnyScale) {
  check_rounding(Rounds::always, [](GemmCase& test) {
    test.w.zero_columns(64, 96);
    shift_scales(test.w, [](const Dims& at) {
      return at[1] != 2 ? 0 : at[0] % 2 == 0 ? 120 : -120;
    });
  });
}

TEST_P(Scales, RoundedActivationsKeepNanInItsRowAndColumn) {
  check_rounding(Rounds::on_the_cpu, [](GemmCase& test) {
    test.w.scales().set({last_row(test.w), 8}, 255);
  });
  check_rounding(Rounds::on_the_cpu, [](GemmCase& test) {
    test.w.zero_columns(64, 96);
    test.w.scales().set({3, 2}, 255);
  });
  check_rounding(Rounds::always, [](GemmCase& test) {
    test.x.values().set({kRowStep, 100}, kNan);
  });
}

TEST_P(Scales, Fp16ActivationsMeetSpansUpTo30) {
  for (const int span : {0, 17, 30, 31, 60}) {
    SCOPED_TRACE(testing::Message() << "span " << span);
    GemmCase test(device(), {.m = sized(30, 1700),
                             .n = sized(72, 1160),
                             .k = sized(kLength, 2080),
                             .x = {f16},
                             .w = {mxfp4, span % 2 == 0 ? Storage::packed : Storage::plain},
                             .row_step = sized(1, kRowStep)});
    spread(test.w, test.x, span);
    test.w.zero_columns(64, 96);
    shift_scales(test.w, [&](const Dims& at) {
      const int row = static_cast<int>(at[0] * 7 % 81) - 40;
      return at[1] != 2 ? row : at[0] % 2 == 0 ? 127 : span - 127;
    });
    if (on_gpu()) {
      EXPECT_TRUE(test.launches({.tier = "f16"}));
    }
    EXPECT_TRUE(test.passes());
  }
}

TEST_P(Scales, EachRowOfActivationsHasItsOwnTier) {
  for (const int one_in : {1, 2, 5, 400}) {
    for (const DType out : {bf16, f32}) {
      GemmCase test(device(), {.m = sized(40, 1100),
                               .n = sized(72, 520),
                               .k = kLength,
                               .x = {mxfp4},
                               .w = {mxfp4, out == f32 ? Storage::packed : Storage::plain},
                               .out = out,
                               .bias = f32,
                               .random = false});
      shift_scales(test.x,
                   [&](const Dims& at) { return at[0] % one_in == 0 && at[1] == 3 ? 6 : 0; });
      shift_scales(test.w, [&](const Dims& at) { return at[0] % 171 == 6 && at[1] == 8 ? 5 : 0; });
      EXPECT_TRUE(test.launches(on_gpu() ? Step{.kernel = "divide_rows"} : integer_tier()));
      EXPECT_TRUE(is_large() ? test.passes_with_every_tile() : test.passes());
    }
  }
}

TEST_P(Scales, ValuesFrom2To128AreInfinite) {
  for (const DType x : {bf16, mxfp4}) {
    for (const std::int64_t size : {std::int64_t{16}, sized(40, 1024)}) {
      GemmCase test(device(),
                    {.m = size, .n = size, .k = 64, .x = {x}, .w = {mxfp4}, .data = Data::ones});
      // Small activations: the product would be finite if the weight were not decoded first.
      test.w.values().fill(0x44);
      test.w.scales().fill(254);
      if (x == mxfp4) test.x.scales().fill(27);
      if (x == bf16) test.x.values().fill(0x1p-100);
      EXPECT_TRUE(test.gives(kInfinity));
    }
  }
}

}  // namespace
}  // namespace nybl::test

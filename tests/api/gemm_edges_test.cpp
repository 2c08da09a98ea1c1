// Inputs that are known to break other libraries. All start from ones, so that each output is K.
#include <algorithm>
#include <cmath>

#include "tests/support/device_test.h"
#include "tests/support/gemm_case.h"

namespace nybl::test {
namespace {

using enum DType;
using enum Storage;

NYBL_ON_EVERY_DEVICE(GemmEdges);

GemmSpec ones(std::int64_t m, std::int64_t n, std::int64_t k, DType x, const MatrixSpec& w) {
  return {.m = m, .n = n, .k = k, .x = {x}, .w = w, .data = Data::ones};
}

/// Visits small and large batches of each type in `activations`, with plain and packed weights.
void for_each_route(Device device, std::int64_t large, std::int64_t k,
                    const std::vector<DType>& activations,
                    const std::function<void(GemmCase&)>& visit) {
  for (const DType x : activations) {
    for (const std::int64_t m : {std::int64_t{3}, large}) {
      for (const Storage storage : {plain, packed}) {
        GemmCase test(device, ones(m, m == large ? large : 72, k, x, {mxfp4, storage}));
        visit(test);
        if (failed_enough()) return;
      }
    }
  }
}

void set_block_scales(const TestMatrix& matrix, const std::vector<int>& scales, int repeat = 1) {
  matrix.scales().fill([&](const Dims& index) { return scales[index[1] / repeat]; });
}

// Poison, or a page that faults, lies right behind the scales of every test.
TEST_P(GemmEdges, KTail) {
  for (const int k : {2, 30, 32, 34, 96, 704, 1664, 1824, 2880}) {
    for_each_route(device(), sized(40, 1024), k, {bf16, f16, mxfp4},
                   [&](GemmCase& test) { EXPECT_TRUE(test.gives(k)); });
    for (const DType x : float_types()) {
      EXPECT_TRUE(GemmCase(device(), ones(5, 72, k, x, {x})).gives(k));
      EXPECT_TRUE(GemmCase(device(), ones(5, 72, k - 1, x, {x, packed})).gives(k - 1));
    }
    if (failed_enough()) return;
  }
}

TEST_P(GemmEdges, BytesAreNotTakenForElements) {
  for_each_route(device(), sized(40, 1024), 192, {bf16, f16, mxfp4}, [](GemmCase& test) {
    test.x.zero_columns(0, 96);
    EXPECT_TRUE(test.gives(96));
  });
}

TEST_P(GemmEdges, SplitKBounds) {
  for (const DType x : {bf16, mxfp4}) {
    for (const int m : {1, 31, 32, 33, 64}) {
      GemmCase test(device(), ones(m, m == 1 ? 8192 : sized(1024, 8192), 8192, x, {mxfp4}));
      for (const Config& config : {Config{.split_k = 2}, {.split_k = 4}, {.split_k = 8}}) {
        EXPECT_TRUE(test.launches({.config = config}, {.config = config}));
        EXPECT_TRUE(test.gives(8192, {.config = config}));
      }
      if (failed_enough()) return;
    }
  }
}

TEST_P(GemmEdges, SplitKScaleIndex) {
  for_each_route(device(), sized(40, 1024), 8192, {mxfp4}, [](GemmCase& test) {
    set_block_scales(test.x, {127, 128, 129, 130}, 64);
    set_block_scales(test.w, {127, 128, 129, 130}, 64);
    for (const int split : {1, 2, 4, 8})
      EXPECT_TRUE(test.gives(174080, {.config = {.split_k = split}}));
  });
}

Operand slice_columns(const Operand& operand, std::int64_t first, std::int64_t count) {
  const auto* const q = std::get_if<MXFP4>(&operand);
  if (q == nullptr) return slice(std::get<Tensor>(operand), 1, first, count);
  return MXFP4{slice(q->codes, 1, first / 2, count / 2),
               slice(q->scales, 1, first / 32, count / 32)};
}

TEST_P(GemmEdges, TensorParallelShards) {
  for (const auto& [x, w] : operand_types()) {
    GemmCase test(device(), ones(20, 72, 2880, x, {w}));
    test.upload();
    std::int64_t first = 0;
    for (const int k : {736, 736, 736, 672}) {
      const GemmArgs shard{slice_columns(test.x.view(), first, k),
                           slice_columns(test.w.view(), first, k), test.out.view()};
      const Scratch scratch(device(), workspace_size(shard));
      test.out.poison();
      gemm(shard, scratch.context());
      test.out.download();
      EXPECT_TRUE(matches(test.out.host(), {Table(20, 72, k)}))
          << test.describe() << " from " << first;
      first += k;
    }
    if (failed_enough()) return;
  }
}

TEST_P(GemmEdges, ScaleDecoding) {
  for_each_route(device(), sized(40, 1024), 32, {bf16, f16, mxfp4}, [](GemmCase& test) {
    test.w.scales().fill(134);
    EXPECT_TRUE(test.gives(4096));
    test.w.scales().fill(255);
    test.upload();
    EXPECT_TRUE(test.gives(kNan));
  });
}

TEST_P(GemmEdges, TinyScalesAreNotZero) {
  for (const int scale : {27, 1, 0}) {
    for_each_route(device(), sized(40, 1024), 32, {bf16, mxfp4}, [&](GemmCase& test) {
      test.w.scales().fill(scale);
      if (std::holds_alternative<MXFP4>(test.x.host())) {
        test.x.scales().fill(227);
      } else {
        test.x.values().fill(0x1p100);
      }
      EXPECT_TRUE(test.gives(std::ldexp(32, scale - 27))) << "scale " << scale;
    });
  }
}

TEST_P(GemmEdges, WeightsAreNeverRoundedToFitFp8) {
  for_each_route(device(), sized(40, 1024), 64, {bf16, f16, mxfp4}, [](GemmCase& test) {
    set_block_scales(test.w, {127, 100});
    test.x.zero_columns(0, 32);
    EXPECT_TRUE(test.gives(0x1p-22));
    EXPECT_TRUE(test.gives(0x1p-22, kFast));
  });
}

TEST_P(GemmEdges, SmallAddendsAreKept) {
  for_each_route(device(), 1024, 128, {mxfp4}, [](GemmCase& test) {
    set_block_scales(test.w, {127, 118, 118, 118});
    EXPECT_TRUE(test.gives(32.1875));
  });
}

TEST_P(GemmEdges, IntegerSumsDoNotOverflow) {
  // Every product is 96 × 96 once doubled and shifted, and this many of them pass 2^31.
  constexpr int kLength = 240000;
  const std::int64_t size = sized(8, 512);
  GemmCase test(device(), ones(size, size, kLength, mxfp4, {mxfp4}));
  for (const TestMatrix& matrix : {test.x, test.w}) {
    matrix.values().fill(0x77);
    matrix.scales().fill([](const Dims& index) { return index[1] == 0 ? 124 : 127; });
  }
  test.upload();
  const Scratch scratch(device(), test.workspace_size({}));
  test.launch(scratch.context(), {});
  test.out.download();
  const double sum = 36.0 * (kLength - 32) + 36.0 * 32 / 64;
  EXPECT_TRUE(matches(test.out.host(),
                      {Table(size, size, sum), Table(size, size, sum * summation_error(kLength))}));
}

TEST_P(GemmEdges, UnalignedWeightsOfManyTokensArePackedInParts) {
  for (const Layout& layout : {Layout{.offset = 1}, {.transposed = true, .padding = 1}}) {
    GemmCase test(device(), {.m = 70,
                             .n = sized(40, 2600),
                             .k = sized(100, 4100),
                             .w = {bf16, plain, layout},
                             .out = bf16,
                             .bias = f32,
                             .row_step = 23});
    EXPECT_TRUE(test.passes());
    if (on_gpu()) {
      EXPECT_EQ(std::ranges::count(test.explain({}), "pack", &Step::kernel), 2);
    }
  }
}

}  // namespace
}  // namespace nybl::test

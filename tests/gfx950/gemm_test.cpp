// Products through the public API. A hazard or a stray access anywhere makes `gemm` throw.

#include <sys/mman.h>

#include <cmath>
#include <cstring>

#include "harness.h"

namespace nybl::test {
namespace {

using std::int64_t;
using enum DType;
using enum Storage;
using testing::ElementsAre;
using testing::StartsWith;

Options split(int slices) { return {.config = {.split_k = slices}}; }

// 2 × 2 tiles with ragged edges, and at least 3 steps in a slice, which so reuses a buffer.
TEST_P(EveryTile, MatchesTheReference) {
  const GemmKernel kernel = GetParam();
  const int64_t k = (kernel.split_k == 1 ? 6 : 18) * kernel.tile_k() + kernel.tile_k() - 64;
  for (const Storage w : {plain, preshuffled}) {
    GemmSpec spec = exact(kernel.x, kernel.m + 19, kernel.n + (w == plain ? 21 : 16), k, w);
    spec.x.scale_layout = {.transposed = true, .padding = 5};  // Column-major, as aiter has them.
    spec.w.scale_layout = {.transposed = true};
    FencedGemm test(spec);
    for (int slices = 1; slices <= (kernel.split_k == 1 ? 2 : 1); ++slices) {
      ASSERT_TRUE(test.passes(kernel.options(slices)));
      EXPECT_EQ(machine().launches.rbegin()[slices - 1].kernel, kernel.symbol());
      EXPECT_EQ(machine().launches.back().kernel, slices == 1 ? kernel.symbol() : "nybl_reduce");
    }
  }
}

// Each tile has its own compiled copy of both epilogues.
TEST_P(EveryTile, WritesEveryTypeWithEveryBias) {
  machine().order = emulator::WaveOrder::descending;
  const GemmKernel kernel = GetParam();
  for (const int missing : {1, 0}) {  // With odd rows some align, and some do not.
    GemmSpec spec = exact(kernel.x, kernel.m - missing, kernel.n - missing, 96);
    spec.small_layout.step = 2 - missing;
    for (const auto& [out, bias] : {std::pair{bf16, f16}, {f16, f32}, {f32, bf16}}) {
      spec.out = out;
      spec.bias = bias;
      EXPECT_TRUE(FencedGemm(spec).passes(kernel.options()));
      const bool through_lds = machine().launches.back().timeline.back()[0].used_lds;
      EXPECT_EQ(through_lds, missing == 1 || kernel.split_k > 1);
    }
  }
}

TEST_F(Gfx950, EveryLengthOfK) {
  for (int64_t k = 0; k <= 1088 && !failed_enough(); k += k < 64 ? 2 : 32) {
    for (const GemmKernel& kernel : {GemmKernel{mxfp4, 64, 64},
                                     {mxfp4, 16, 16, 8},
                                     {k % 4 == 0 ? bf16 : f16, 32, 128},
                                     {bf16, 16, 16, 8}}) {
      GemmSpec spec = exact(kernel.x, 5, 7, k);
      spec.bias = f32;
      EXPECT_TRUE(FencedGemm(spec).passes(kernel.options()));
      if (k % 64 != 0) continue;
      spec = exact(kernel.x, 16, 48, k, preshuffled);
      if (kernel.x == mxfp4) spec.x.storage = preshuffled;
      EXPECT_TRUE(FencedGemm(spec).passes(kernel.options()));
    }
  }
}

TEST_F(Gfx950, FewRowsReadUnpackedWeightsAndTheirScalesInPlace) {
  for (const DType x : {mxfp4, bf16}) {
    for (const bool column_major : {false, true}) {
      GemmSpec spec = exact(x, column_major ? 32 : 1, 40, 2880);
      spec.x.scale_layout.transposed = spec.w.scale_layout.transposed = column_major;
      EXPECT_TRUE(FencedGemm(spec).passes());
      EXPECT_THAT(take_launches(), ElementsAre(StartsWith("nybl_gemm")));

      spec.x.layout = spec.w.layout = {.transposed = true};
      spec.x.scale_layout.rows_reversed = spec.w.scale_layout.cols_reversed = true;
      spec.k = 290;
      EXPECT_TRUE(FencedGemm(spec).passes());
      EXPECT_THAT(take_launches(), ElementsAre("nybl_relayout", StartsWith("nybl_gemm")));
    }
  }
}

TEST_F(Gfx950, EmptyOutputsLaunchNothing) {
  EXPECT_TRUE(FencedGemm(exact(0, 3, 64)).passes());
  EXPECT_TRUE(FencedGemm(exact(3, 0, 64)).passes());
  EXPECT_THAT(machine().launches, testing::IsEmpty());
}

TEST_F(Gfx950, RandomShapesLayoutsAndConfigs) {
  Random random(950);
  for (int trial = 0; trial < 160 && !failed_enough(); ++trial) {
    GemmSpec spec =
        random_gemm(random, trial < 100 ? mxfp4 : pick<DType>(random, {bf16, f16}), mxfp4, 100);
    spec.k *= random.integer(1, 8);
    spec.data = Data::integers;
    if (trial % 4 == 0) {
      spec.w.storage = pick<Storage>(random, {preshuffled, preshuffled_then_packed});
      spec.n = core::round_up(spec.n, 16);
      spec.k = core::round_up(spec.k, 64);
    }
    FencedGemm test(spec);
    test.upload();
    EXPECT_TRUE(test.passes({.config = trial % 3 == 0 ? Config{} : pick(random, test.configs())}));
  }
}

/// Moves the rows of `tensor` `stride` elements apart, into pages that are mostly never touched.
template <class Void>
std::shared_ptr<void> spread(BasicTensor<Void>& tensor, int64_t stride) {
  const int64_t size = core::byte_size(tensor.dtype);
  const int64_t reach = tensor.shape[0] * stride * size;
  void* pages = mmap(nullptr, reach, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();  // NOLINT(performance-no-int-to-ptr)
  for (int64_t row = 0; row < tensor.shape[0]; ++row) {
    std::memcpy(static_cast<char*>(pages) + row * stride * size, slice(tensor, 0, row, 1).data,
                tensor.shape[1] * size);
  }
  tensor.data = pages;
  tensor.strides[0] = stride;
  fence(tensor, !std::is_const_v<Void>);
  return {pages, [reach](void* start) { munmap(start, reach); }};
}

// The kernel loads x in place; the rows of w are too far apart for that.
TEST_F(Gfx950, OffsetsPassFourGibibytes) {
  const Options options{.config = {256, 32}};
  FencedGemm test(exact(1100, 40, 288));
  ASSERT_TRUE(test.passes(options));
  test.reset_outputs();

  GemmArgs args = test.args();
  auto& x = std::get<MXFP4>(args.x);
  auto& w = std::get<MXFP4>(args.w);
  const std::array pages{spread(x.codes, 4 << 20), spread(x.scales, 4 << 20),
                         spread(w.codes, 128 << 20), spread(args.out, 2 << 20)};
  gemm(args, Scratch(kRocm, workspace_size(args, options)).context(), options);
  EXPECT_EQ(support::values(args.out), support::values(test.out.host()));
}

// More than 8 rows of tiles, so that the order of tiles has a last, shorter strip.
TEST_F(Gfx950, EveryTileOfALargeGridIsVisited) {
  EXPECT_TRUE(FencedGemm(exact(11 * 64 - 3, 3 * 64 - 5, 32)).passes({.config = {64, 64}}));
}

TEST_F(Gfx950, LongOperandsGoInPanels) {
  constexpr int64_t kRows = (1 << 17) + 48;
  EXPECT_TRUE(FencedGemm(exact(kRows, 1, 32)).passes({.config = {256, 32}}));
  EXPECT_THAT(take_launches(), testing::Contains("nybl_gemm_256x32").Times(2));
  GemmSpec wide = exact(1, kRows, 64, preshuffled);
  wide.bias = bf16;
  EXPECT_TRUE(FencedGemm(wide).passes({.config = {32, 256}}));
  EXPECT_THAT(take_launches(), testing::Contains("nybl_gemm_32x256").Times(2));
}

TEST_F(Gfx950, OnesSumToK) {
  for (const int k : {32, 96, 672, 704, 736, 1664, 1824, 2880}) {
    EXPECT_TRUE(FencedGemm(ones(3, 5, k)).gives(k));
  }
  FencedGemm half_zero(ones(3, 5, 192));
  half_zero.x.zero_columns(0, 96);
  EXPECT_TRUE(half_zero.gives(96));
}

TEST_F(Gfx950, SlicesCoverKOnce) {
  for (const int m : {1, 31, 32, 33, 64}) {
    FencedGemm test(ones(m, 16, 8192));
    for (const int slices : {2, 4, 8}) EXPECT_TRUE(test.gives(8192, split(slices)));
  }
  FencedGemm quarters(ones(4, 4, 8192));
  for (const TestTensor& scales : {quarters.x.scales(), quarters.w.scales()}) {
    scales.fill([](const Dims& index) { return 127 + index[1] / 64; });
  }
  EXPECT_TRUE(quarters.gives(174080, split(4)));
}

TEST_F(Gfx950, ScalesKeepTheirWholeRange) {
  for (const auto& [x, w, product] :
       {std::tuple{127, 134, 4096.0}, {227, 27, 32.0}, {254, 0, 32.0}, {127, 255, std::nan("")}}) {
    FencedGemm test(ones(1, 1, 32));
    test.x.scales().fill(x);
    test.w.scales().fill(w);
    EXPECT_TRUE(test.gives(product));
    EXPECT_TRUE(test.gives(product, split(1)));
  }
  FencedGemm small_addends(ones(4, 4, 128));
  small_addends.w.scales().fill([](const Dims& index) { return index[1] == 0 ? 127 : 118; });
  EXPECT_TRUE(small_addends.gives(32.1875));
}

TEST_F(Gfx950, NanStaysInItsRowAndColumn) {
  FencedGemm test(exact(40, 40, 320));
  test.x.scales().set({17, 9}, 255);
  test.w.scales().set({3, 4}, 255);
  EXPECT_TRUE(test.passes());
  EXPECT_TRUE(test.passes(split(1)));
}

// Scales this far apart make FP32 round, so that the order of the sum shows.
TEST_F(Gfx950, BatchInvarianceFixesTheOrderOfTheSum) {
  GemmSpec spec = exact(65, 16, 8192);
  spec.w.low_scale = 100;
  FencedGemm test(spec);
  test.upload();
  const auto first_row = [&](int64_t m, const Options& options) {
    const GemmArgs args{slice_rows(test.x.view(), 0, m), test.w.view(),
                        slice(test.out.view(), 0, 0, m)};
    test.reset_outputs();
    gemm(args, Scratch(kRocm, workspace_size(args, options)).context(), options);
    return support::values(slice(args.out, 0, 0, 1));
  };
  const auto unsplit = first_row(1, split(1));
  EXPECT_NE(first_row(1, {}), unsplit);
  EXPECT_EQ(first_row(1, {.batch_invariant = true}), unsplit);
  EXPECT_EQ(first_row(65, {.batch_invariant = true, .config = {128, 128}}), unsplit);
  // Waves that split K among them add the same slices in the same order as `nybl_reduce`.
  EXPECT_EQ(first_row(1, {.config = {16, 16, 256, 8}}),
            first_row(65, {.config = {64, 64, 256, 8}}));
}

}  // namespace
}  // namespace nybl::test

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

Options split(int slices) { return {.config = {.split_k = slices}}; }

// 2 × 2 tiles with ragged edges, and 7 steps: each slice of a split in two still reuses a buffer.
TEST_P(EveryTile, MatchesTheReference) {
  Config config = GetParam();
  const std::string kernel = "nybl_gemm_" + tile_name({config, 0});
  for (const Storage w : {plain, preshuffled}) {
    GemmSpec spec =
        exact(*config.tile_m + 19, *config.tile_n + (w == plain ? 21 : 16), 6 * 256 + 192, w);
    spec.x.scale_layout = {.transposed = true, .padding = 5};  // Column-major, as aiter has them.
    spec.w.scale_layout = {.transposed = true};
    FencedGemm test(spec);
    for (const int slices : {1, 2}) {
      config.split_k = slices;
      ASSERT_TRUE(test.passes({.config = config}));
      EXPECT_EQ(machine().launches.rbegin()[slices - 1].kernel, kernel);
      EXPECT_EQ(machine().launches.back().kernel, slices == 1 ? kernel : "nybl_reduce");
    }
  }
}

// Each tile has its own compiled copy of the epilogue.
TEST_P(EveryTile, WritesEveryTypeWithEveryBias) {
  machine().order = emulator::WaveOrder::descending;
  const Config config = GetParam();
  GemmSpec spec = exact(*config.tile_m - 1, *config.tile_n - 1, 96);
  for (const auto& [out, bias] : {std::pair{bf16, f16}, {f16, f32}, {f32, bf16}}) {
    spec.out = out;
    spec.bias = bias;
    EXPECT_TRUE(FencedGemm(spec).passes({.config = config}));  // Odd rows: some align, some not.
  }
}

TEST_F(Gfx950, EveryLengthOfK) {
  for (int64_t k = 0; k <= 1088 && !failed_enough(); k += k < 64 ? 2 : 32) {
    GemmSpec spec = exact(5, 7, k);
    spec.bias = f32;
    EXPECT_TRUE(FencedGemm(spec).passes());
    if (k % 64 != 0) continue;
    spec = exact(16, 48, k, preshuffled);
    spec.x.storage = preshuffled;
    EXPECT_TRUE(FencedGemm(spec).passes());
  }
}

TEST_F(Gfx950, EmptyOutputsLaunchNothing) {
  EXPECT_TRUE(FencedGemm(exact(0, 3, 64)).passes());
  EXPECT_TRUE(FencedGemm(exact(3, 0, 64)).passes());
  EXPECT_THAT(machine().launches, testing::IsEmpty());
}

TEST_F(Gfx950, RandomShapesLayoutsAndConfigs) {
  Random random(950);
  for (int trial = 0; trial < 100 && !failed_enough(); ++trial) {
    GemmSpec spec = random_gemm(random, mxfp4, mxfp4, 100);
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
  GemmSpec wide = exact(1, kRows, 64, preshuffled);
  wide.bias = bf16;
  EXPECT_TRUE(FencedGemm(wide).passes({.config = {32, 256}}));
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
}

}  // namespace
}  // namespace nybl::test

// The packing and the decoders of FP8, NVFP4 and INT4, run on the host a thread at a time.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <span>
#include <vector>

#include "hopper/convert/scaled_tiles.cuh"
#include "hopper/operands/mxfp4_decoder.cuh"
#include "nybl/reference.h"

namespace nybl::hopper {
namespace {

using core::Format;
using core::Index;

/// A dense array of bytes, as the public API and as a back end see it.
struct Plane {
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  DType dtype = DType::u8;
  std::vector<std::uint8_t> bytes =
      std::vector<std::uint8_t>(rows * cols * core::byte_size(dtype), 0xA5);

  template <class T, class Draw>
  void fill(Draw draw) {
    for (std::int64_t i = 0; i < rows * cols; ++i) reinterpret_cast<T*>(bytes.data())[i] = draw();
  }
  Tensor tensor() const { return {bytes.data(), dtype, {}, {rows, cols}}; }
  core::MutableArray array() { return {bytes.empty() ? nullptr : bytes.data(), dtype, 0, cols, 1}; }
};

struct Weights {
  Format format;
  std::int64_t rows;
  std::int64_t cols;
  Scaling scaling;
  Plane values{rows, core::row_of(format).stored_cols(cols)};
  Plane scales{core::ceil_div(rows, scaling.block.rows), core::ceil_div(cols, scaling.block.cols),
               scaling.dtype};
  Plane zeros{scaling.has_zeros ? scales.rows : 0, scales.cols};
  Plane global_scale{format == Format::nvfp4 ? 1 : 0, 1, DType::f32};

  core::Destination destination() {
    return {values.array(), scales.array(), format, scaling, zeros.array(), global_scale.array()};
  }

  core::Matrix matrix() {
    const core::Destination all = destination();
    return {format,
            core::Storage::strided,
            1,
            rows,
            cols,
            read_only(all.values),
            read_only(all.scales),
            scaling,
            read_only(all.zeros),
            read_only(all.global_scales)};
  }

  Scaled operand() const {
    if (format == Format::fp8) return FP8{values.tensor(), scales.tensor(), scaling.block};
    if (format == Format::nvfp4) {
      return NVFP4{
          values.tensor(), scales.tensor(), {global_scale.bytes.data(), DType::f32, {}, {}}};
    }
    return INT4{values.tensor(), scales.tensor(),
                scaling.has_zeros ? std::optional(zeros.tensor()) : std::nullopt};
  }
};

template <class Packing, class Decoder>
class Simulation {
 public:
  Simulation(Weights weights, Decoder decoder)
      : plain_(std::move(weights)), w_(plain_.matrix()), layout_(w_), decoder_(decoder) {
    for_each_share(
        [&](std::byte* tile, TileThread place) { pack_share<Packing>(tile, w_, place); });
  }

  void expect_round_trip() {
    Weights back{w_.format, w_.rows, w_.cols, w_.scaling};
    const core::Destination out = back.destination();
    for_each_share(
        [&](std::byte* tile, TileThread place) { unpack_share<Packing>(tile, w_, place, out); });
    for (int i = 0; i < layout_.kept_down * layout_.kept_across * layout_.kept_bytes; ++i) {
      *kept_byte(out, layout_, 0, i) = *kept_byte(w_, layout_, 0, i);
    }
    EXPECT_EQ(back.values.bytes, plain_.values.bytes);
    EXPECT_EQ(back.scales.bytes, plain_.scales.bytes);
    EXPECT_EQ(back.zeros.bytes, plain_.zeros.bytes);
    EXPECT_EQ(back.global_scale.bytes, plain_.global_scale.bytes);
  }

  /// Gives the share of tiles that took the K loop's rare path.
  double expect_exact_weights() {
    std::vector<double> expected(w_.rows * w_.cols);
    reference::dequantize(plain_.operand(), {expected.data(), DType::f64, {}, {w_.rows, w_.cols}});
    std::vector<double> factors;
    for (std::int64_t row = 0; row < w_.rows; ++row) {
      factors.push_back(row_factor(row));
      const auto values = std::span(expected).subspan(row * w_.cols, w_.cols);
      const bool is_nan = std::ranges::any_of(values, [](double v) { return std::isnan(v); });
      EXPECT_EQ(std::isnan(factors.back()), is_nan && Decoder::kHasRowFactors) << "row " << row;
    }
    int wrong = 0;
    double rare = 0, all = 0;
    for_each_share([&](const std::byte* tile, TileThread place) {
      const bool is_rare = has_rare_scale(tile);
      rare += is_rare ? 1 : 0;
      ++all;
      for (int i = 0; i < 32; ++i) {
        const int half = i / 16, step = i / 8 % 2, reg = i / 2 % 4;
        const Index at =
            place.at(reg % 2, 32 * half + 16 * step + reg / 2 * 8 + place.thread % 4 * 2 + i % 2);
        Fragment fragments[4] = {};
        const auto share = decoder_.load_share(tile, place.thread);
        if (!is_rare) {
          decoder_.template decode<false>(fragments, share, half);
        } else if constexpr (Decoder::kSplits) {
          decoder_.decode_split(fragments, share, half);
        } else {
          decoder_.template decode<true>(fragments, share, half);
        }
        double got = 0;
        for (const int term : {0, 2}) {
          const std::uint32_t bits = fragments[term + step][reg] >> i % 2 * 16;
          got += Decoder::kGivesF16 ? core::F16::widen(bits) : core::Bf16::widen(bits);
        }
        if (!is_inside(w_, at) || std::isnan(factors[at.row])) continue;
        if constexpr (Decoder::kHasSignificands) {
          // The usual path reads one for a whole stage.
          const std::byte* first = tile - (is_rare ? 0 : at.col / 64 % 2 * layout_.tile_bytes);
          got *= Decoder::load_significand(first, place.thread, is_rare ? half : 0);
        }
        const double want = expected[at.row * w_.cols + at.col];
        got *= factors[at.row];
        if (got == want || (std::isnan(got) && std::isnan(want)) || ++wrong > 3) continue;
        ADD_FAILURE() << "(" << at.row << ", " << at.col << "): " << got << " for " << want;
      }
    });
    return rare / all;
  }

 private:
  template <class Visit>
  void for_each_share(Visit visit) {
    for (std::int64_t row = 0; row < layout_.grid.down; ++row) {
      for (std::int64_t col = 0; col < layout_.grid.across; ++col) {
        std::byte* const tile = reinterpret_cast<std::byte*>(room_.data()) + layout_.tile(row, col);
        for (int thread = 0; thread < 128; ++thread) visit(tile, {{0, 64 * row, 64 * col}, thread});
      }
    }
  }

  bool has_rare_scale(const std::byte* tile) const {
    bool found = false;
    for (unsigned lane = 0; lane < 32; ++lane) {
      found |= decoder_.has_rare_scale(Decoder::template load_scales<1>(tile, lane));
    }
    return found;
  }

  double row_factor(std::int64_t row) const {
    if constexpr (Decoder::kHasRowFactors) {
      for (std::int64_t col = 0; col < w_.cols; col += core::kScaledRun) {
        if (has_nan<Packing>(w_, {0, row, col})) return std::nan("");
      }
      return Packing::row_factor(w_, {0, row, 0});
    }
    return 1;
  }

  Weights plain_;
  core::Matrix w_;
  ScaledLayout layout_;
  Decoder decoder_;
  /// A stage has room for the largest tile.
  std::vector<uint4> room_ = std::vector<uint4>((layout_.bytes() + Int4Layout::kMostBytes) / 16);
};

template <class Packing, class Decoder>
double simulate(Weights weights, Decoder decoder) {
  Simulation<Packing, Decoder> simulation(std::move(weights), decoder);
  simulation.expect_round_trip();
  return simulation.expect_exact_weights();
}

class Decoders : public testing::Test {
 protected:
  std::uint8_t e4m3() {
    const std::uint8_t byte = random_();
    return (byte & 0x7F) == 0x7F && random_() % 32 != 0 ? 0 : byte;
  }

  /// Of either sign, and now and then 0.
  float scale(int lowest, int highest) {
    const float significand = std::uniform_real_distribution<float>(1, 2)(random_);
    const float sign = random_() % 16 == 0 ? 0 : random_() % 2 == 0 ? 1 : -1;
    return sign * std::ldexp(significand, std::uniform_int_distribution(lowest, highest)(random_));
  }

  double fp8(Block block, int lowest, int highest, DType type = DType::f32) {
    Weights w{Format::fp8, 150, 291, {block, type}};
    w.values.fill<std::uint8_t>([&] { return e4m3(); });
    if (type == DType::f32) {
      w.scales.fill<float>([&] { return scale(lowest, highest); });
    } else {
      w.scales.fill<std::uint8_t>([&] { return core::bits_of(scale(lowest, highest) + 1) >> 23; });
    }
    return simulate<Fp8Packing>(std::move(w), Fp8Decoder{});
  }

  std::mt19937 random_{11};
};

TEST_F(Decoders, Fp8TakesTheUsualPathWithUsualScales) {
  for (const Block block : {Block{128, 128}, {32, 256}, {1, 291}, {150, 291}}) {
    EXPECT_EQ(fp8(block, -100, 7), 0);
  }
  EXPECT_EQ(fp8({1, 291}, -100, 100), 0);
  EXPECT_EQ(fp8({32, 32}, -20, 5, DType::u8), 0);
}

TEST_F(Decoders, Fp8TakesTheRarePathWithNarrowBlocksOrLargeScales) {
  EXPECT_GT(fp8({32, 32}, -20, 0), 0.5);
  EXPECT_GT(fp8({64, 64}, -20, 0), 0.25);
  EXPECT_GT(fp8({128, 128}, 8, 100), 0.5);
}

template <int kTiles>
void expect_rare_above_128(std::mt19937& random) {
  for (int trial = 0; trial < 512; ++trial) {
    alignas(16) std::byte tiles[kTiles][kPackedTileBytes] = {};
    for (auto& tile : tiles) {
      std::generate(tile + kPackedCodeBytes, std::end(tile),
                    [&] { return static_cast<std::byte>(random() % 129); });
    }
    tiles[random() % kTiles][kPackedCodeBytes + random() % 128] = static_cast<std::byte>(trial);
    bool is_rare = false;
    for (unsigned lane = 0; lane < 32; ++lane) {
      is_rare |= Mxfp4Decoder::has_rare_scale(Mxfp4Decoder::load_scales<kTiles>(tiles[0], lane));
    }
    EXPECT_EQ(is_rare, trial % 256 > 128) << kTiles << " tiles, trial " << trial;
  }
}

TEST_F(Decoders, AnMxfp4StageIsRareForAnyScaleAbove128) {
  expect_rare_above_128<1>(random_);
  expect_rare_above_128<2>(random_);
  expect_rare_above_128<4>(random_);
}

TEST_F(Decoders, Nvfp4IsExact) {
  Weights w{Format::nvfp4, 150, 602, {{1, 16}}};
  w.values.fill<std::uint8_t>([&] { return random_(); });
  w.scales.fill<std::uint8_t>([&] { return e4m3(); });
  w.global_scale.fill<float>([] { return 3.7e-4F; });
  EXPECT_EQ(simulate<Nvfp4Packing>(std::move(w), Nvfp4Decoder{}), 0);
}

TEST_F(Decoders, Int4RoundsAsItsFormatDoes) {
  for (const auto& [cols, group] :
       {std::pair{96, 32}, {192, 64}, {192, 96}, {256, 128}, {70, 70}}) {
    for (const DType type : {DType::bf16, DType::f16}) {
      for (const bool has_zeros : {false, true}) {
        SCOPED_TRACE(testing::Message() << group << " " << (type == DType::f16) << has_zeros);
        Weights w{Format::int4, 75, cols, {{1, group}, type, has_zeros}};
        w.values.fill<std::uint8_t>([&] { return random_(); });
        w.zeros.fill<std::uint8_t>([&] { return random_(); });
        w.scales.fill<std::uint16_t>([&] { return random_(); });
        const Int4Layout layout = Int4Layout::of(w.matrix());
        EXPECT_EQ(simulate<Int4Packing>(w, Int4Decoder<false>(layout)), type == DType::f16 ? 1 : 0);
        if (type == DType::f16) {
          EXPECT_EQ(simulate<Int4Packing>(w, Int4Decoder<true>(layout)), 0);
        }
      }
    }
  }
}

}  // namespace
}  // namespace nybl::hopper

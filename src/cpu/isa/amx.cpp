// AMX. A block of a panel, decoded to BF16, is one tile, and so is a block of 16 rows of x.
#include <utility>

#include "cpu/micro/bf16_int4.h"
#include "cpu/micro/strips.h"

namespace nybl::cpu::micro::bf16 {
namespace {

// Tiles 0 to 3 hold sums. Then come two for rows of x, and two for weights.
constexpr int kFirstRowTile = 4;
constexpr int kFirstWeightTile = 6;
constexpr int kTileBytes = kAmxRows * kLineBytes;
constexpr int kSumRowBytes = kSlabFeatures * sizeof(float);

/// Configures the tiles for as long as it lives. Tiles left in use would slow every task switch.
class Palette {
 public:
  explicit Palette(int rows) {
    for (int tile = 0; tile < 8; ++tile) {
      row_bytes_[tile] = kLineBytes;
      rows_[tile] = tile < kFirstWeightTile && rows < kAmxRows ? rows : kAmxRows;
    }
    ldtilecfg(this);
  }
  ~Palette() { tilerelease(); }
  Palette(const Palette&) = delete;
  Palette& operator=(const Palette&) = delete;

 private:
  [[maybe_unused]] std::uint8_t header_[16] = {1};
  std::uint16_t row_bytes_[16] = {};
  std::uint8_t rows_[16] = {};
};

/// A tile's number is part of its instruction, so loops over tiles run at compile time.
template <int kCount, class Body>
NYBL_INLINE void for_tiles(const Body& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (body(std::integral_constant<int, kIndex>{}), ...);
  }
  (std::make_integer_sequence<int, kCount>{});
}

/// All rows times `kPanels` panels, in bands of one or two tiles of rows. The first band decodes
/// the weights as it goes, and the others find them in the first-level cache.
template <class Format, int kPanels>
struct Strip : Vectors {
  static constexpr int kVectors = kPanels;
  static constexpr int kPanelBytes = Format::kTerms * kTileBytes;
  /// A tile load waits until the stores to its memory are done, so decoding runs ahead.
  static constexpr int kBlocksAhead = 2;
  static constexpr int kLinesInFlight = 64;

  Rows<Bf16Block> x;
  Slab w;
  std::byte* scratch;

  bool has_one_band() const { return x.count <= kAmxBandRows; }

  /// A lone band keeps only the last few blocks.
  std::byte* decoded(std::int64_t block, int panel) const {
    return scratch + ((has_one_band() ? block & 3 : block) * kPanels + panel) * kPanelBytes;
  }

  void decode(BlockDecoder<Format, kPanels>& decoder, int block) const {
    NYBL_UNROLL
    for (int line = 0; line < Format::kLines; ++line) {
      prefetch_line<Strip>(w.values,
                           std::int64_t{block} * Format::kLines + line + kLinesInFlight / kPanels,
                           w.blocks * Format::kLines);
    }
    Format::template prefetch<Strip>(w, block);
    decoder.decode(w, block, decoded(block, 0), kPanelBytes);
  }

  /// Each block asks for a few rows of the next band's sums.
  static void prefetch_sums(std::int64_t block, const float* sums) {
    constexpr int kRowsPerBlock = 4;
    NYBL_UNROLL
    for (int i = 0; i < kRowsPerBlock * kPanels; ++i) {
      const std::int64_t row = kAmxBandRows + block * kRowsPerBlock + i / kPanels;
      prefetch<kFirstLevel>(sums, row * kSumRowBytes + i % kPanels * kLineBytes);
    }
  }

  template <int kRowTiles>
  void multiply_terms(const Bf16Block* rows, const std::byte* weights) const {
    for_tiles<kRowTiles>([&](auto row) {
      // Tall tiles stream their rows past the decoded weights.
      if (has_one_band()) {
        tileloadd<kFirstRowTile + row>(rows + row * kAmxRows, kLineBytes);
      } else {
        tileloaddt1<kFirstRowTile + row>(rows + row * kAmxRows, kLineBytes);
      }
      for_tiles<kPanels>([&](auto panel) {
        constexpr int kWeights = kFirstWeightTile + panel % 2;
        if (row == 0) tileloadd<kWeights>(weights + panel * kPanelBytes, kLineBytes);
        tdpbf16ps<row * kPanels + panel, kFirstRowTile + row, kWeights>();
      });
    });
  }

  static float* sums_of(std::int64_t tile, float* sums) {
    return sums + tile / kPanels * kAmxRows * kSlabFeatures + tile % kPanels * kPanelRows;
  }

  /// Adds the tiles to `sums`, times a block's scales, and clears them.
  template <int kTiles>
  void add_scaled_tiles(int block, float* sums) const {
    Floats tiles[kTiles][kAmxRows];
    for_tiles<kTiles>([&](auto tile) {
      tilestored<tile>(tiles[tile], kLineBytes);
      tilezero<tile>();
    });
    const int rows = x.count < kAmxRows ? x.count : kAmxRows;
    _Pragma("GCC unroll 1") for (int tile = 0; tile < kTiles; ++tile) {
      const Floats scales = load_fp8_scales<Vectors>(w, tile % kPanels, block);
      float* sum = sums_of(tile, sums);
      _Pragma("GCC unroll 1") for (int row = 0; row < rows; ++row, sum += kSlabFeatures) {
        store(sum, fma(tiles[tile][row], scales, load<Floats>(sum)));
      }
    }
  }

  template <int kRowTiles>
  [[gnu::flatten, gnu::noinline]] static void multiply_band(const Strip strip, int band,
                                                            float* sums) {
    const Rows<Bf16Block>& x = strip.x;
    constexpr int kTiles = kRowTiles * kPanels;
    const Bf16Block* rows = x.data + std::int64_t{band} * kAmxBandRows;
    for_tiles<kTiles>([&](auto tile) {
      Format::kScalesSums ? tilezero<tile>() : tileloadd<tile>(sums_of(tile, sums), kSumRowBytes);
    });
    BlockDecoder<Format, kPanels> decoder;
    for (int block = band == 0 ? -kBlocksAhead : 0; block < strip.w.blocks; ++block) {
      if (band == 0 && block + kBlocksAhead < strip.w.blocks) strip.decode(decoder, block + kBlocksAhead);
      if (block < 0) continue;
      if (!strip.has_one_band()) prefetch_sums(block, sums);
      for (int term = 0; term < x.terms; ++term, rows += x.term_stride) {
        for (std::int64_t w_term = 0; w_term < Format::kTerms; ++w_term) {
          strip.multiply_terms<kRowTiles>(rows, strip.decoded(block, 0) + w_term * kTileBytes);
        }
      }
      if (Format::kScalesSums && block + 1 == Format::end_of_run(strip.w, block)) {
        strip.add_scaled_tiles<kTiles>(block, sums);
      }
    }
    if constexpr (!Format::kScalesSums) {
      for_tiles<kTiles>([&](auto tile) { tilestored<tile>(sums_of(tile, sums), kSumRowBytes); });
    }
  }
};

template <class Format>
void multiply_as(const Rows<Bf16Block>& x, const Slab& w, std::byte* scratch, float* sums) {
  const Palette palette(x.count);
  if (x.count <= kAmxRows) {
    // Four streams of weights come from memory faster than two.
    return Strip<Format, kSlabPanels>::template multiply_band<1>({{}, x, w, scratch}, 0, sums);
  }
  using Half = Strip<Format, 2>;
  for (int feature = 0; feature < kSlabFeatures; feature += kStripFeatures<Half>) {
    const Half half{{}, x, strip_of(w, feature), scratch};
    for (int band = 0; band * kAmxBandRows < x.count; ++band) {
      float* band_sums = sums + std::int64_t{band} * kAmxBandRows * kSlabFeatures + feature;
      if (x.count - band * kAmxBandRows > kAmxRows) {
        Half::template multiply_band<2>(half, band, band_sums);
      } else {
        Half::template multiply_band<1>(half, band, band_sums);
      }
    }
  }
}

void multiply(const Rows<Bf16Block>& x, const Slab& w, std::byte* scratch, float* sums) {
  switch (w.format) {
    case Format::bf16:
      return multiply_as<Bf16Weights>(x, w, scratch, sums);
    case Format::f16:
      return multiply_as<F16Weights>(x, w, scratch, sums);
    case Format::mxfp4:
      return multiply_as<Mxfp4Weights>(x, w, scratch, sums);
    case Format::fp8:
      return multiply_as<Fp8Weights>(x, w, scratch, sums);
    case Format::nvfp4:
      return multiply_as<Nvfp4Weights>(x, w, scratch, sums);
    case Format::int4:
      if (w.scale_type == DType::f16) return multiply_as<Int4WithF16Scales>(x, w, scratch, sums);
      return SymmetricInt4::takes(w) ? multiply_as<SymmetricInt4>(x, w, scratch, sums)
                                     : multiply_as<Int4WithBf16Scales>(x, w, scratch, sums);
    case Format::f32:
      __builtin_trap();  // Too many terms for any plan.
  }
}

}  // namespace
}  // namespace nybl::cpu::micro::bf16

constinit const nybl::cpu::Bf16Kernels nybl::cpu::amx_kernels = {
    .tiles = true,
    .multiply = micro::bf16::multiply,
    .split = micro::bf16::split,
    .remove_gain = micro::bf16::remove_gain};

// How both AMX products use the tiles: a strip of panels meets a band of rows at a time.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/micro/bf16_formats.h"
#include "cpu/micro/strips.h"

namespace nybl::cpu::micro::bf16 {
namespace {

// Tiles 0 to 3 hold sums. Then come two for rows of x, and two for weights.
inline constexpr int kFirstRowTile = 4;
inline constexpr int kFirstWeightTile = 6;
inline constexpr int kTileBytes = kAmxRows * kLineBytes;
inline constexpr int kSumRowBytes = kSlabFeatures * sizeof(float);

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
template <int kCount, int kIndex = 0, class Body>
NYBL_INLINE void for_tiles(const Body& body) {
  body(std::integral_constant<int, kIndex>{});
  if constexpr (kIndex + 1 < kCount) for_tiles<kCount, kIndex + 1>(body);
}

/// Calls `body(panels, feature)` for each strip of a slab.
template <class Body>
NYBL_INLINE void for_strips(int rows, const Body& body) {
  // Four streams of weights come from memory faster than two.
  if (rows <= kAmxRows) return body(std::integral_constant<int, kSlabPanels>{}, 0);
  _Pragma("GCC unroll 1") for (int feature = 0; feature < kSlabFeatures;
                               feature += 2 * kPanelRows) {
    body(std::integral_constant<int, 2>{}, feature);
  }
}

/// Calls `body(row_tiles, row)` for each band of one or two tiles of rows.
template <int kPanels, class Body>
NYBL_INLINE void for_bands(int rows, const Body& body) {
  for (int row = 0; row < rows; row += kAmxBandRows) {
    if constexpr (kPanels == 2) {
      if (rows - row > kAmxRows) {
        body(std::integral_constant<int, 2>{}, row);
        continue;
      }
    }
    body(std::integral_constant<int, 1>{}, row);
  }
}

/// Clears the tiles of sums, and calls `use(row, panel, line)` for up to `rows` rows of them.
template <int kRowTiles, int kPanels, class Use>
NYBL_INLINE void drain_tiles(int rows, const Use& use) {
  constexpr int kRows = kRowTiles * kAmxRows;
  Words lines[kPanels][kRows];
  for_tiles<kRowTiles * kPanels>([&](auto tile) {
    tilestored<tile>(&lines[tile % kPanels][tile / kPanels * kAmxRows], kLineBytes);
    tilezero<tile>();
  });
  if (rows > kRows) rows = kRows;
  _Pragma("GCC unroll 2") for (int row = 0; row < rows; ++row) {
    NYBL_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) use(row, panel, lines[panel][row]);
  }
}

struct Blocks {
  int begin;
  int end;
};

/// A step along K is one tile for each panel. The first band decodes the weights as it goes, and
/// the others find them in the first-level cache.
template <int kPanels>
struct Strip : Vectors {
  static constexpr int kVectors = kPanels;
  /// A tile load waits until the stores to its memory are done, so decoding runs ahead.
  static constexpr int kStepsAhead = 2;

  /// Where a step's decoded weights lie. A lone band keeps only the last few.
  static std::int64_t slot(int rows, int step) { return rows <= kAmxBandRows ? step & 3 : step; }

  /// For a panel's block of `kLines` lines. Lines past the strip's end are those of the next one.
  template <int kLines>
  NYBL_INLINE static void prefetch_weights(const Slab& w, std::int64_t panel, std::int64_t block) {
    constexpr int kLinesInFlight = 64;
    const std::int64_t first = block * kLines + kLinesInFlight / kPanels;
    const std::int64_t lines = std::int64_t{w.blocks} * kLines;
    const std::int64_t offset =
        first < lines ? panel * w.values.stride + first * kLineBytes
                      : (panel + kPanels) * w.values.stride + (first - lines) * kLineBytes;
    NYBL_UNROLL
    for (std::int64_t line = 0; line < kLines; ++line)
      prefetch<kFirstLevel>(w.values.data, offset + line * kLineBytes);
  }

  /// Each step asks for a few rows of sums.
  NYBL_INLINE static void prefetch_sums(const float* sums, std::int64_t first_row, int step) {
    constexpr int kRowsPerStep = 4;
    asm volatile("");  // GCC drops the calls of a lambda that only prefetches.
    NYBL_UNROLL
    for (int i = 0; i < kRowsPerStep * kPanels; ++i) {
      const std::int64_t row = first_row + step * kRowsPerStep + i / kPanels;
      prefetch<kFirstLevel>(sums, row * kSumRowBytes + i % kPanels * kLineBytes);
    }
  }

  /// `Line` is a row's part of a step, and chooses the instruction. The calls of `decode(panel)`
  /// lie between the tile instructions: a whole step of either is too long for the processor to
  /// overlap.
  template <int kRowTiles, class Line, class Decode>
  NYBL_INLINE static void multiply_step(const Line* x, int rows, const std::byte* weights,
                                        std::int64_t panel_bytes, const Decode& decode) {
    for_tiles<kRowTiles * kPanels>([=, &decode](auto tile) {
      constexpr int kRow = tile / kPanels;
      constexpr int kPanel = tile % kPanels;
      constexpr int kX = kFirstRowTile + kRow;
      constexpr int kWeights = kFirstWeightTile + kPanel % 2;
      if (kPanel == 0) {
        // Tall tiles stream their rows past the decoded weights.
        rows <= kAmxBandRows ? tileloadd<kX>(x + kRow * kAmxRows, kLineBytes)
                             : tileloaddt1<kX>(x + kRow * kAmxRows, kLineBytes);
      }
      if (kRow == 0) tileloadd<kWeights>(weights + kPanel * panel_bytes, kLineBytes);
      std::is_same_v<Line, Bf16Block> ? tdpbf16ps<tile, kX, kWeights>()
                                      : tdpbssd<tile, kX, kWeights>();
      if ((tile + 1) % kRowTiles == 0) decode(tile / kRowTiles);
    });
  }

  template <int kRowTiles, class Line>
  NYBL_INLINE static void multiply_step(const Line* x, int rows, const std::byte* weights,
                                        std::int64_t panel_bytes) {
    multiply_step<kRowTiles>(x, rows, weights, panel_bytes, [](int /*panel*/) {});
  }
};

}  // namespace
}  // namespace nybl::cpu::micro::bf16

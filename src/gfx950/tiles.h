// The GEMM's tiles: their sizes, how waves share one, and the order in which workgroups take them.
#pragma once

#include "gfx950/arguments.h"

// Every tile, as (tokens, output features), for MXFP4 and for float activations.
// clang-format off
#define NYBL_GFX950_FP4_TILES(X)                                           \
  X(256, 256) X(256, 224) X(256, 192) X(256, 160) X(128, 256) X(128, 128)  \
  X(64, 192) X(64, 128) X(64, 64) X(256, 32) X(32, 256) X(32, 16) X(16, 16)
#define NYBL_GFX950_FLOAT_TILES(X)                                         \
  X(128, 256) X(64, 128) X(32, 128) X(32, 16) X(16, 64) X(16, 16)
// clang-format on

namespace nybl::gfx950 {

/// Float activations take four times the LDS, so they go half a step at a time.
constexpr int tile_k(bool floats) { return floats ? kStepElements / 2 : kStepElements; }

struct WaveGrid {
  int m;
  int n;
  int k;
};

/// A tile with a side of one fragment is too small to share out, so its waves split K instead.
/// A side of 32 has room for only two waves. With floats, two along M decode each weight less
/// often.
constexpr WaveGrid wave_grid(int tile_m, int tile_n, bool floats) {
  if (tile_m == kFragmentRows || tile_n == kFragmentRows) return {1, 1, kWaves};
  return tile_m == 32 || floats ? WaveGrid{2, 4, 1} : WaveGrid{4, 2, 1};
}

/// Whether each wave gets whole fragments. 32 × 32 has four fragments for eight waves.
constexpr bool fits_waves(int tile_m, int tile_n, bool floats) {
  const WaveGrid grid = wave_grid(tile_m, tile_n, floats);
  return tile_m % (grid.m * kFragmentRows) == 0 && tile_n % (grid.n * kFragmentRows) == 0;
}

/// The others read scales in any layout, a byte at a time. With few rows a relayout would cost as
/// much as the product, and with floats there is time to spare.
constexpr bool needs_shuffled_scales(int tile_m, int tile_n, bool floats) {
  return !floats && wave_grid(tile_m, tile_n, floats).k == 1;
}

inline constexpr unsigned kXcds = 8;

struct Position {
  unsigned row;
  unsigned col;
};

/// Which of `rows` × `cols` tiles a workgroup takes. Workgroups are dealt in turn to the XCDs, and
/// each XCD has its own L2, so each gets one run of tiles. A run goes down 8 rows before it goes
/// across: the 32 tiles that an XCD has at a time then share 8 + 4 panels of the operands.
constexpr Position tile_of(unsigned workgroup, unsigned rows, unsigned cols) {
  constexpr unsigned kStripRows = 8;
  const unsigned xcd = workgroup % kXcds;
  const unsigned longer_runs = rows * cols % kXcds;
  const unsigned index =
      xcd * (rows * cols / kXcds) + (xcd < longer_runs ? xcd : longer_runs) + workgroup / kXcds;
  const unsigned first = index / (kStripRows * cols) * kStripRows;
  const unsigned within = index % (kStripRows * cols);
  const unsigned height = rows - first < kStripRows ? rows - first : kStripRows;
  return {first + within % height, within / height};
}

}  // namespace nybl::gfx950

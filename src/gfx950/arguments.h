// What the host and the kernels agree on. Both compile it, and the kernels have no C++ library.
#pragma once

#include <stdint.h>

// Every tile, as (tokens, output features).
// clang-format off
#define NYBL_GFX950_TILES(X)                                               \
  X(256, 256) X(256, 224) X(256, 192) X(256, 160) X(128, 256) X(128, 128)  \
  X(64, 192) X(64, 128) X(64, 64) X(256, 32) X(32, 256)
// clang-format on

namespace nybl::gfx950 {

inline constexpr int kLanes = 64;
inline constexpr int kWaves = 8;
inline constexpr int kThreads = kWaves * kLanes;

// The kernel walks K in steps of 8 blocks of 32 elements.
inline constexpr int kBlockBytes = 16;
inline constexpr int kStepBlocks = 8;
inline constexpr int kStepBytes = kStepBlocks * kBlockBytes;
inline constexpr int kStepElements = 2 * kStepBytes;

/// One MFMA multiplies two fragments of this many rows.
inline constexpr int kFragmentRows = 16;
/// aiter's shuffle keeps the scales of this many rows and of one step together.
inline constexpr int kScaleRows = 32;
inline constexpr int kScaleGroupBytes = kScaleRows * kStepBlocks;

/// Neighbouring output features that one thread stores together.
inline constexpr int kQuad = 4;

struct WaveGrid {
  int m;
  int n;
};

/// 4 × 2, but a side of 32 holds only two fragments, and so at most two waves.
constexpr WaveGrid wave_grid(int tile_m) { return tile_m == 32 ? WaveGrid{2, 4} : WaveGrid{4, 2}; }

/// Whether each wave gets whole fragments. 32 × 32 has four fragments for eight waves.
constexpr bool fits_waves(int tile_m, int tile_n) {
  const WaveGrid grid = wave_grid(tile_m);
  return tile_m % (grid.m * kFragmentRows) == 0 && tile_n % (grid.n * kFragmentRows) == 0;
}

/// Where the bytes of a matrix of codes or of scales lie. Addresses are integers because a pointer
/// inside a kernel's argument would be taken for one that may also point into LDS.
struct Layout {
  uint64_t address;
  int64_t fragment_stride;  ///< Between runs of 16 rows; for shuffled scales, of 32 rows.
  int64_t row_stride;       ///< Within such a run.
  int64_t step_stride;
  int64_t block_stride;  ///< Within a step.
  int64_t byte_stride;   ///< Within a block of codes.
};

struct OperandArguments {
  Layout codes;   ///< Blocks are contiguous and aligned, and a tile's step spans under 2 GiB.
  Layout scales;  ///< Shuffled.
  int32_t rows;
};

enum class FloatType : int32_t { bf16, f16, f32 };

struct OutputArguments {
  uint64_t address;
  int64_t row_stride;  ///< Strides count elements.
  int64_t col_stride;
  uint64_t bias;  ///< 0 for none.
  int64_t bias_stride;
  FloatType type;
  FloatType bias_type;
  int32_t rows;
  int32_t cols;
};

/// The grid is (tiles, slices of K, 1).
struct GemmArguments {
  OperandArguments x;
  OperandArguments w;
  OutputArguments out;
  int64_t slice_stride;  ///< Bytes between the outputs of two slices.
  int32_t blocks;        ///< Along all of K.
  int32_t slice_steps;
};

/// The grid is (rows, runs of kThreads quads in a row, 1).
struct ReduceArguments {
  OutputArguments out;
  uint64_t partials;  ///< FP32, in rows padded to whole quads.
  int64_t row_stride;
  int64_t slice_stride;  ///< Both in bytes.
  int32_t slices;
};

inline constexpr int kPatchRows = 32;
inline constexpr int kPatchCols = kThreads / kPatchRows;

enum class Content : int32_t { codes, scales, shuffled_scales };

/// Copies `rows` × `cols` bytes, and pads each row with zeros up to `padded_cols`. The grid is
/// one-dimensional, of any size.
struct RelayoutArguments {
  Layout from;
  Layout to;
  Content from_content;
  Content to_content;
  int32_t rows;
  int32_t cols;
  int32_t padded_cols;
  int32_t workgroups;
};

}  // namespace nybl::gfx950

// How `pack` stores FP8, NVFP4 and INT4. Tiles, and a thread's rows and k, are as in
// packed_layout.h; each format's decoder says what its tile holds. A matrix's tiles are followed by
// a factor for each row and by the scales that `unpack` cannot get from the tiles.
#pragma once

#include "core/scaled.h"
#include "hopper/operands/packed_layout.h"

namespace nybl::hopper {

inline constexpr int kNvfp4TileBytes = kPackedCodeBytes + kPackedSide * 4;
inline constexpr int kFp8CodeBytes = kPackedSide * kPackedSide;
/// Its scales take 32, but copies of two tiles then start on a cache line.
inline constexpr int kFp8TileBytes = kFp8CodeBytes + 64;

/// After its codes, an INT4 tile has a part for each group along its k: two bytes of scale for each
/// row, then one of zero point if there are any. Wider groups thus take fewer bytes.
struct Int4Layout {
  static constexpr int kScaleBytes = 2 * kPackedSide;
  static constexpr int kMostBytes = kPackedCodeBytes + 2 * (kScaleBytes + kPackedSide);

  int tile_bytes;
  int second_part;  ///< Where the second half of k finds its part, from the first.
  bool has_zeros;
  bool has_f16_scales;

  static NYBL_HOST_DEVICE Int4Layout of(const core::Matrix& w) {
    const int group = w.scaling.block.cols;
    const int part = kScaleBytes + (w.scaling.has_zeros ? kPackedSide : 0);
    const int second_part = group % kPackedSide == 0 || group >= w.cols ? 0 : part;
    return {kPackedCodeBytes + second_part + part, second_part, w.scaling.has_zeros,
            w.scaling.dtype == DType::f16};
  }
};

/// One matrix's bytes.
struct ScaledLayout {
  PackedGrid grid;
  int tile_bytes = 0;
  std::int64_t factor_rows = 0;
  std::int64_t kept_down = 0;  ///< The kept scales are row-major, of `kept_bytes` each.
  std::int64_t kept_across = 0;
  int kept_bytes = 0;

  explicit ScaledLayout(const core::Matrix& w) : grid(w.rows, w.cols) {
    switch (w.format) {
      case core::Format::fp8:
        tile_bytes = kFp8TileBytes;
        factor_rows = grid.down * kPackedSide;
        kept_down = core::ceil_div(w.rows, w.scaling.block.rows);
        kept_across = core::ceil_div(w.cols, w.scaling.block.cols);
        kept_bytes = core::byte_size(w.scaling.dtype);
        return;
      case core::Format::nvfp4:
        tile_bytes = kNvfp4TileBytes;
        factor_rows = grid.down * kPackedSide;
        kept_down = kept_across = 1;
        kept_bytes = sizeof(float);
        return;
      case core::Format::int4:
        tile_bytes = Int4Layout::of(w).tile_bytes;
        return;
      case core::Format::bf16:
      case core::Format::f16:
      case core::Format::f32:
      case core::Format::mxfp4:
        break;
    }
    core::unknown_case();
  }

  NYBL_HOST_DEVICE std::int64_t tile(std::int64_t row, std::int64_t col) const {
    return (row * grid.across + col) * tile_bytes;
  }
  NYBL_HOST_DEVICE std::int64_t factors() const { return tile(grid.down, 0); }
  NYBL_HOST_DEVICE std::int64_t kept() const { return factors() + factor_rows * sizeof(float); }
  /// In whole cache lines, or the next group's copies would straddle them.
  NYBL_HOST_DEVICE std::int64_t bytes() const {
    return core::round_up(kept() + kept_down * kept_across * kept_bytes, 128);
  }
};

/// One thread's place in a packed tile of a matrix.
struct TileThread {
  core::Index corner;
  int thread;

  NYBL_HOST_DEVICE int quad() const { return thread / 4; }

  /// The element at `col` of the tile, in the thread's first or second row.
  NYBL_HOST_DEVICE core::Index at(int row_half, int col) const {
    return {corner.group, corner.row + thread / 32 * 16 + quad() % 8 + 8 * row_half,
            corner.col + col};
  }
};

NYBL_HOST_DEVICE bool is_inside(const core::Matrix& w, core::Index at) {
  return at.row < w.rows && at.col < w.cols;
}

/// Padding repeats the edge. It meets zeros of x, and so needs only be finite where the row is.
NYBL_HOST_DEVICE core::Index clamped(const core::Matrix& w, core::Index at) {
  return {at.group, at.row < w.rows ? at.row : w.rows - 1, at.col < w.cols ? at.col : w.cols - 1};
}

}  // namespace nybl::hopper

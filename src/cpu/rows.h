// Moves runs of a row between the caller's memory, however it is laid out, and dense buffers.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/problem.h"
#include "cpu/plane.h"

namespace nybl::cpu {

/// Rows are handled in pieces of at most this many elements, so that buffers fit on the stack.
inline constexpr int kPieceBlocks = 16;
inline constexpr int kPieceElements = kPieceBlocks * kBlockElements;

template <class T>
using Piece = std::array<T, kPieceElements>;

/// `count` columns from `col` on.
struct Run {
  std::int64_t group = 0;
  std::int64_t row = 0;
  std::int64_t col = 0;
  std::int64_t count = 0;
};

template <class Body>
void for_each_piece(const Run& run, const Body& body) {
  for (std::int64_t done = 0; done < run.count; done += kPieceElements) {
    body(Run{run.group, run.row, run.col + done,
             std::min<std::int64_t>(kPieceElements, run.count - done)});
  }
}

/// A piece of MXFP4, in whole blocks.
struct CodePiece {
  std::array<std::uint8_t, kPieceElements / 2> codes;
  std::array<std::uint8_t, kPieceBlocks> scales;
};

/// The stored bytes behind a run of elements that starts a block.
inline Run codes_of(const Run& run) { return {run.group, run.row, run.col / 2, run.count / 2}; }
inline Run scales_of(const Run& run) {
  return {run.group, run.row, run.col / kBlockElements, block_count(run.count)};
}

/// The stored bytes behind a run of FP8, NVFP4 or INT4.
inline Run codes_of(Format format, const Run& run) {
  return format == Format::fp8 ? run : codes_of(run);
}

/// One scale of those formats.
float read_scale(const core::Matrix& q, const Plane& scales, std::int64_t row, std::int64_t col);

/// The scales of a piece that starts a block.
class PieceScales {
 public:
  PieceScales(const core::Matrix& q, const Run& piece);

  HalfScales view() const {
    return {format_, dtype_, global_scale_, scales_.data(), zeros_.data()};
  }

 private:
  Format format_;
  DType dtype_;
  float global_scale_;
  std::array<float, kPieceElements / kHalfElements> scales_{};
  std::array<int, kPieceElements / kHalfElements> zeros_{};
};

// Stored elements, unconverted.
void read_raw(const Plane& plane, const Run& run, void* out);
void write_raw(const void* source, const core::MutableArray& array, const Run& run);

void read_floats(const core::Array& array, const Run& run, float* out);
void write_floats(const float* values, const core::MutableArray& array, const Run& run);

/// Short runs of many rows arrive faster when asked for a few rows early.
void prefetch(const Plane& plane, const Run& run);

/// Rows of x for the BF16 product, as [block][term][row].
struct Bf16Rows {
  Bf16Block* data = nullptr;
  std::int64_t rows = 0;
  int terms = 1;

  /// An odd stride spreads the blocks over the cache's sets. AMX reads past the last row.
  static std::int64_t size(std::int64_t rows, std::int64_t blocks, int terms) {
    return blocks * terms * (rows | 1) + kAmxRows;
  }
  std::int64_t term_stride() const { return rows | 1; }
  Bf16Block* at(std::int64_t row, std::int64_t block) const {
    return data + block * terms * term_stride() + row;
  }
  Rows<Bf16Block> view(std::int64_t row, int count, std::int64_t block) const {
    return {at(row, block), 1, count, terms, term_stride()};
  }
};

/// Rows of MXFP4 x for AMX-INT8. They have the stride of their `Bf16Rows`.
struct FoldedPlanes {
  FoldedLine* lines = nullptr;
  float* units = nullptr;
  std::int64_t stride = 0;

  static std::int64_t line_count(std::int64_t rows, std::int64_t blocks) {
    return Bf16Rows::size(rows, core::ceil_div(blocks, 2), 1);
  }
  static std::int64_t unit_count(std::int64_t rows, std::int64_t blocks) {
    return core::ceil_div(blocks, kFoldBlocks) * (rows | 1);
  }
  /// `block` starts a run.
  FoldedPlanes at(std::int64_t row, std::int64_t block) const {
    return {lines + block / 2 * stride + row, units + block / kFoldBlocks * stride + row, stride};
  }
};

/// A whole row, in both types.
void fold_row(const core::Matrix& matrix, std::int64_t row, const Bf16Rows& terms,
              const FoldedPlanes& out);

// These start at a block, and fill their last block up with zeros.
void read_blocks(const core::Matrix& matrix, const Run& run, float* out);
void read_blocks(const core::Matrix& matrix, const Run& run, IntegerBlock* out);
/// Into `row` of `out`, paired for weights of that type.
void read_blocks(const core::Matrix& matrix, const Run& run, Format weights, const Bf16Rows& out,
                 std::int64_t row);

}  // namespace nybl::cpu

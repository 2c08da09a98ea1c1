// Where a matrix lies in memory, whatever its storage.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "gfx950/arguments.h"

namespace nybl::gfx950 {

/// What is left of a `core::Matrix` without its storage.
struct Extent {
  core::Format format = core::Format::mxfp4;
  std::int64_t rows = 0;
  std::int64_t k = 0;

  bool is_float() const;
};

inline Extent extent_of(const core::Matrix& matrix) {
  return {matrix.format, matrix.rows, matrix.cols};
}

/// Of one group.
struct Placement : Extent {
  Layout values{};
  Layout scales{};
  bool shuffled_scales = false;
  /// Whether a last block that K does not fill is there in full, and ends in zeros.
  bool whole_blocks = false;

  /// `first` is a multiple of 32.
  Placement slice(std::int64_t first, std::int64_t count) const;
};

Placement placement_of(const core::Matrix& matrix);
Placement placement_of(const core::Destination& out, const Extent& extent);

/// The packed form: the values and then the shuffled scales, each step by step, so that what a tile
/// loads at once is contiguous.
Placement packed_at(const void* storage, const Extent& extent);
std::size_t packed_bytes(const Extent& extent);

FloatType float_type(DType dtype);

}  // namespace nybl::gfx950

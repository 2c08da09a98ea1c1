// The room that packed weights take.
#pragma once

#include "core/problem.h"
#include "hopper/gemm/tiles.h"
#include "hopper/packed_layout.h"

namespace nybl::hopper {

/// Packed 16-bit weights are row-major, with rows that start on whole cache lines.
inline core::MutableArray packed_16_bit_layout(const core::Matrix& w, const void* storage) {
  const std::int64_t row = core::round_up(w.cols, kChunkBytes / 2);
  return {const_cast<void*>(storage), w.dtype, w.rows * row, row, 1};
}

inline std::size_t packed_bytes(const core::Matrix& w) {
  return w.dtype == DType::mxfp4 ? PatchGrid(w.rows, w.cols).offset(w.groups, 0, 0)
                                 : w.groups * packed_16_bit_layout(w, nullptr).group_stride * 2;
}

}  // namespace nybl::hopper

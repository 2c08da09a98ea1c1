// From plain MXFP4 codes to bytes, by a table for each block.
#pragma once

#include "hopper/convert/blocks.cuh"
#include "hopper/operands/fold_packed.h"

namespace nybl::hopper {

/// The eight magnitudes, a byte each, for a block that is `depth` binades below its row's top.
/// A block of zeros may lie anywhere, so the depth is clamped.
__device__ inline uint2 magnitudes(bool is_int8, int depth) {
  if (is_int8) {
    const int shift = kInt8Span - min(max(depth, 0), kInt8Span);
    return {0x03020100U << shift, 0x0C080604U << shift};
  }
  const float unit = __int_as_float((127 + kHeadroom - min(max(depth, 0), kFp8Span)) << 23);
  return {to_e4m3(0, 0.5F * unit, unit, 1.5F * unit),
          to_e4m3(2 * unit, 3 * unit, 4 * unit, 6 * unit)};
}

/// Looks up the four codes in the low half of `codes`.
__device__ inline std::uint32_t fold_four(bool is_int8, uint2 table, std::uint32_t codes) {
  // A selector with its top bit set gives the sign of the entry, and that is 0.
  const auto look_up = [&](std::uint32_t selectors) { return prmt(table.x, table.y, selectors); };
  constexpr std::uint32_t kSigns = 0x80808080U;
  const std::uint32_t negatives = look_up(codes ^ 0x8888U);
  return look_up(codes) |
         (is_int8 ? (kSigns - negatives) ^ kSigns : negatives | ((negatives + ~kSigns) & kSigns));
}

}  // namespace nybl::hopper

// Moves codes or scales from any layout to any other.

#include "gfx950/kernels/device.h"

namespace nybl::gfx950 {
namespace {

NYBL_DEVICE uint64_t locate(const Layout& layout, Content content, unsigned row, unsigned col) {
  const bool codes = content == Content::codes;
  const unsigned block = codes ? col / kBlockBytes : col;
  const uint64_t step = layout.address + block / kStepBlocks * layout.step_stride;
  if (content == Content::shuffled_scales) {
    return step + row / kScaleRows * layout.fragment_stride +
           (block % 4 * 64 + row % 16 * 4 + block / 4 % 2 * 2 + row / 16 % 2);
  }
  return step + row / kFragmentRows * layout.fragment_stride +
         row % kFragmentRows * layout.row_stride + block % kStepBlocks * layout.block_stride +
         (codes ? col % kBlockBytes : 0) * layout.byte_stride;
}

}  // namespace

/// A workgroup moves patches of 32 rows and 16 bytes, which suits rows or columns being contiguous.
NYBL_KERNEL void nybl_relayout(RelayoutArguments args) {
  const unsigned across = ceil_div(args.padded_cols, kPatchCols);
  unsigned patch_row = workgroup_x() / across;
  unsigned patch_col = workgroup_x() % across;
  while (patch_row < ceil_div(args.rows, kPatchRows)) {
    const unsigned row = patch_row * kPatchRows + thread() / kPatchCols;
    const unsigned col = patch_col * kPatchCols + thread() % kPatchCols;
    if (row < args.rows && col < args.padded_cols) {
      uint8_t value = 0;
      if (col < args.cols) value = global<uint8_t>(locate(args.from, args.from_content, row, col));
      global<uint8_t>(locate(args.to, args.to_content, row, col)) = value;
    }
    patch_col += args.workgroups;
    patch_row += patch_col / across;
    patch_col %= across;
  }
}

}  // namespace nybl::gfx950

// Moves codes, scales or 16-bit floats from any layout to any other.

#include "gfx950/kernels/elements.h"

namespace nybl::gfx950 {

NYBL_KERNEL void nybl_relayout(RelayoutArguments args) {
  const Relayout job = args.jobs[workgroup_y()];
  for_each_cell(job.rows, job.padded_cols, args.workgroups, [&](unsigned row, unsigned col) {
    const auto locate = [&](const Layout& layout) {
      return layout.address + layout.offset(row, col >> job.block_shift) +
             (col & ((1 << job.block_shift) - 1)) * layout.item_stride;
    };
    const uint64_t from = locate(job.from);
    const uint64_t to = locate(job.to);
    if (job.item_bytes == 1) {
      global<uint8_t>(to) = col < job.cols ? global<uint8_t>(from) : 0;
    } else {
      global<uint16_t>(to) = col < job.cols ? global<uint16_t>(from) : 0;
    }
  });
}

}  // namespace nybl::gfx950

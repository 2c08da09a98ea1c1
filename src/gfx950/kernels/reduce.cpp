// Adds the slices of a split K, always in the same order.

#include "gfx950/kernels/output.h"

namespace nybl::gfx950 {

NYBL_KERNEL void nybl_reduce(ReduceArguments args) {
  const unsigned row = workgroup_x();
  const unsigned col = (workgroup_y() * kThreads + thread()) * kQuad;
  if (col >= args.out.cols) return;
  const uint64_t first = args.partials + row * args.row_stride + col * sizeof(float);
  Quad sums = 0;
  for (int slice = 0; slice < args.slices; ++slice) {
    sums += global<Quad>(first + slice * args.slice_stride);
  }
  QuadWriter(args.out, col).write(row, sums);
}

}  // namespace nybl::gfx950

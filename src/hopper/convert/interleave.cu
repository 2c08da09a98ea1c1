// Activations in the order of k in which operands/plain_mxfp4.cuh decodes its weights.
#include "hopper/convert/blocks.cuh"
#include "hopper/convert/convert.h"

namespace nybl::hopper {
namespace {

struct Params {
  Sweep sweep;  ///< A cell is 8 elements.
  core::Matrix x;
  std::uint32_t* pairs;
};

__device__ __forceinline__ void load_pairs(const core::Matrix& x, BlockIndex cell,
                                           std::uint32_t (&pairs)[4]) {
  if (x.format == core::Format::bf16) {
    const uint4 bits = load_eight_bits(x.values, x.values.offset(0, cell.row, 8 * cell.block), 8);
    pairs[0] = __byte_perm(bits.x, bits.z, 0x5410);
    pairs[1] = __byte_perm(bits.x, bits.z, 0x7632);
    pairs[2] = __byte_perm(bits.y, bits.w, 0x5410);
    pairs[3] = __byte_perm(bits.y, bits.w, 0x7632);
    return;
  }
  const BlockIndex block{0, cell.row, cell.block / 4};
  const std::uint32_t scale = scale_pair(load_scale(x, block));
  const std::uint32_t word = load_codes(x, block).word(cell.block % 4);
#pragma unroll
  for (int p = 0; p < 4; ++p)
    pairs[p] = ptx::mul_bf16x2(normalize_pair(plain_pair(word, p)), scale);
}

__global__ void __launch_bounds__(kSweepThreads) interleave_kernel(const Params params) {
  ptx::begin_small_kernel(params);
  params.sweep.for_each([&](BlockIndex cell) {
    std::uint32_t pairs[4];
    load_pairs(params.x, cell, pairs);
    std::uint32_t* row = params.pairs + cell.row * (params.x.cols / 2);
#pragma unroll
    for (int p = 0; p < 4; ++p) row[interleaved_pair(cell.block, p)] = pairs[p];
  });
}

}  // namespace

void interleave(const core::Matrix& x, void* rows, const Launcher& launcher) {
  const Sweep sweep(1, x.rows, x.cols / 8);
  launcher.launch_tasks("interleave", interleave_kernel, sweep.tasks, kSweepThreads,
                        {sweep, x, static_cast<std::uint32_t*>(rows)});
}

}  // namespace nybl::hopper

// Operands for the 8-bit tensor cores.
//
// A row's factor is 2^-6 of its largest scale, its top. What is left of a block's scale is then
// folded into its codes: an E4M3 holds them exactly while that scale is at most 14 binades below
// the top. An INT8 holds a quarter of the same number while it is at most 3 below.
#include "hopper/convert/blocks.cuh"
#include "hopper/convert/convert.h"
#include "hopper/operands/fold_packed.h"

namespace nybl::hopper {
namespace {

/// The eight magnitudes, a byte each, for a block that is `depth` binades below its row's top.
/// A block of zeros may lie anywhere, so the depth is clamped.
__device__ uint2 magnitudes(Tier tier, int depth) {
  if (tier == Tier::int8) {
    const int shift = kInt8Span - min(max(depth, 0), kInt8Span);
    return {0x03020100U << shift, 0x0C080604U << shift};
  }
  const float unit = __int_as_float((127 + kHeadroom - min(max(depth, 0), kFp8Span)) << 23);
  return {to_e4m3(0, 0.5F * unit, unit, 1.5F * unit),
          to_e4m3(2 * unit, 3 * unit, 4 * unit, 6 * unit)};
}

/// Looks up the four codes in the low half of `codes`.
__device__ std::uint32_t fold_four(Tier tier, uint2 table, std::uint32_t codes) {
  // A selector with its top bit set gives the sign of the entry, and that is 0.
  const auto look_up = [&](std::uint32_t selectors) { return prmt(table.x, table.y, selectors); };
  constexpr std::uint32_t kSigns = 0x80808080U;
  const std::uint32_t negatives = look_up(codes ^ 0x8888U);
  return look_up(codes) | (tier == Tier::int8 ? (kSigns - negatives) ^ kSigns
                                              : negatives | ((negatives + ~kSigns) & kSigns));
}

struct FoldParams {
  Sweep sweep;
  core::Matrix q;
  Folded out;
  GroupsInUse groups;
  const Tier* found;
};

__global__ void __launch_bounds__(kSweepThreads) fold_kernel(const FoldParams params) {
  ptx::begin_small_kernel(params);
  const Tier tier = *params.found;
  if (tier == Tier::bf16) return;
  params.sweep.for_each([&](BlockIndex at) {
    if (!params.groups.contains(at.group)) return;
    const std::int64_t row = at.group * params.q.rows + at.row;
    const int top = (__float_as_int(params.out.factors[row]) >> 23) + kHeadroom;
    const int scale = load_scale(params.q, at);
    const Codes codes = load_codes(params.q, at);
    const uint2 table = magnitudes(tier, top - scale);
    auto* target = reinterpret_cast<uint4*>(params.out.values + row * params.out.row_bytes +
                                            at.block * core::kBlockElements);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::uint32_t* words = codes.words + 2 * half;
      target[half] = {fold_four(tier, table, words[0]), fold_four(tier, table, words[0] >> 16),
                      fold_four(tier, table, words[1]), fold_four(tier, table, words[1] >> 16)};
    }
  });
}

}  // namespace

void fold(const core::Matrix& q, const Folded& out, GroupsInUse groups, const Tier* found,
          const Launcher& launcher) {
  const Sweep sweep = sweep_blocks(q);
  launcher.launch_tasks({"fold", true}, fold_kernel, sweep.tasks, kSweepThreads,
                        {sweep, q, out, groups, found});
}

}  // namespace nybl::hopper

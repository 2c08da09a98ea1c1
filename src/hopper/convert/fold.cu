// Operands for the 8-bit tensor cores.
//
// A row's factor is 2^-6 of its largest scale, its top. What is left of a block's scale is then
// folded into its codes: an E4M3 holds them exactly while that scale is at most 14 binades below
// the top. An INT8 holds a quarter of the same number while it is at most 3 below.
#include "hopper/convert/blocks.cuh"
#include "hopper/convert/convert.h"
#include "hopper/fold_packed.h"

namespace nybl::hopper {
namespace {

constexpr int kInt8Span = 3;
/// Tops further than this from 1 could overflow or underflow between a sum's two factors.
constexpr int kTopReach = 40;

struct ScaleRange {
  int bottom = core::kNanScale;
  int top = 0;

  __device__ Tier tier(TierRange allowed) const {
    const int span = top - bottom;
    const Tier tier = span < 0                                  ? allowed.first  // Only zeros.
                      : abs(top - core::kScaleBias) > kTopReach ? Tier::bf16
                      : span <= kInt8Span                       ? allowed.first
                      : span <= allowed.fp8_span                ? Tier::fp8
                                                                : Tier::bf16;
    return tier > allowed.last ? Tier::bf16 : tier;
  }
};

struct FindParams {
  Sweep sweep;  ///< One task for each band of rows.
  core::Matrix q;
  Folded out;
  GroupsInUse groups;
  TierRange allowed;
  Tier* found;
};

/// The whole thread block measures its 16 rows, and each thread learns its own row's range.
template <bool kSkipZeros>
__device__ ScaleRange measure(const core::Matrix& q, std::int64_t group, std::int64_t row) {
  __shared__ int2 parts[kSweepSide][kSweepSide + 1];
  ScaleRange range;
  const std::int64_t blocks = row < q.rows ? blocks_in_row(q) : 0;
#pragma unroll 4
  for (std::int64_t block = sweep_column(); block < blocks; block += kSweepSide) {
    const int scale = load_scale(q, {group, row, block});
    if (kSkipZeros && load_codes(q, {group, row, block}).is_zero() && scale != core::kNanScale) {
      continue;
    }
    range = {min(range.bottom, scale), max(range.top, scale)};
  }
  parts[sweep_row()][sweep_column()] = {range.bottom, range.top};
  __syncthreads();
  for (int column = 0; column < kSweepSide; ++column) {
    const int2 part = parts[sweep_row()][column];
    range = {min(range.bottom, part.x), max(range.top, part.y)};
  }
  return range;
}

__global__ void __launch_bounds__(kSweepThreads) find_tier_kernel(const FindParams params) {
  ptx::begin_small_kernel();
  const auto raise_to = [&](Tier tier) {
    if (tier > *params.found)
      atomicMax(reinterpret_cast<int*>(params.found), static_cast<int>(tier));
  };
  // Even if no group has rows, the tier must be one that the host has launched.
  if (blockIdx.x == 0 && threadIdx.x == 0) raise_to(params.allowed.first);
  const Sweep& sweep = params.sweep;
  for (std::uint32_t task = blockIdx.x; task < sweep.tasks; task += gridDim.x) {
    const std::int64_t group = task / sweep.down;
    const std::int64_t row = std::int64_t{task % sweep.down} * kSweepSide + sweep_row();
    if (!params.groups.contains(group)) continue;
    // The codes are 16 times the bytes, and only matter if the scales alone do not fit.
    ScaleRange range = measure<false>(params.q, group, row);
    if (__syncthreads_or(range.tier(params.allowed) == Tier::bf16)) {
      range = measure<true>(params.q, group, row);
      __syncthreads();
    }
    if (sweep_column() != 0 || row >= sweep.rows) continue;
    const int top = range.top < range.bottom ? core::kScaleBias : range.top;
    params.out.factors[group * sweep.rows + row] = __int_as_float((top - kHeadroom) << 23);
    raise_to(range.tier(params.allowed));
  }
}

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
  const auto look_up = [&](std::uint32_t selectors) {
    return pick_bytes(table.x, table.y, selectors);
  };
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
  ptx::begin_small_kernel();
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

void find_tier(const core::Matrix& q, const Folded& out, GroupsInUse groups, TierRange range,
               Tier* found, const Launcher& launcher) {
  const Sweep sweep(q.groups, q.rows, 1);
  launcher.launch_tasks(find_tier_kernel, sweep.tasks, kSweepThreads,
                        {sweep, q, out, groups, range, found});
}

void fold(const core::Matrix& q, const Folded& out, GroupsInUse groups, const Tier* found,
          const Launcher& launcher) {
  const Sweep sweep = sweep_blocks(q);
  launcher.launch_tasks(fold_kernel, sweep.tasks, kSweepThreads, {sweep, q, out, groups, found});
}

}  // namespace nybl::hopper

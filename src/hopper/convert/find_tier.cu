// Measures the span of each row's scales, to choose a tier and the rows' factors (see fold.cu).
#include "hopper/convert/blocks.cuh"
#include "hopper/convert/convert.h"
#include "hopper/operands/fold_packed.h"

namespace nybl::hopper {
namespace {

/// Tops further than this from 1 could overflow or underflow between a sum's two factors.
constexpr int kTopReach = 40;
constexpr int kPackedWarps = 8;

struct ScaleRange {
  int bottom = core::kNanScale;
  int top = 0;

  __device__ void add(ScaleRange other) {
    *this = {min(bottom, other.bottom), max(top, other.top)};
  }

  __device__ void add(int scale, bool is_zero) {
    if (!is_zero || scale == core::kNanScale) add({scale, scale});
  }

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
  std::uint32_t bands;  ///< Of rows, in each group. A thread block takes one at a time.
  core::Matrix q;
  Folded out;
  GroupsInUse groups;
  TierRange allowed;
  Tier* found;
};

/// Every thread gives a part of a row's range, and gets the whole.
template <int kRows, int kParts>
__device__ ScaleRange join(ScaleRange range, int row, int part) {
  __shared__ int2 parts[kRows][kParts + 1];
  __syncthreads();
  parts[row][part] = {range.bottom, range.top};
  __syncthreads();
  for (int i = 0; i < kParts; ++i) range.add({parts[row][i].x, parts[row][i].y});
  return range;
}

/// A band of 16 rows in any storage.
struct AnyBand {
  static constexpr int kRows = kSweepSide;
  static constexpr int kThreads = kSweepThreads;

  static __device__ int row() { return sweep_row(); }
  static __device__ bool speaks_for_row() { return sweep_column() == 0; }

  template <bool kSkipZeros>
  static __device__ ScaleRange measure(const core::Matrix& q, std::int64_t group,
                                       std::int64_t band) {
    const std::int64_t own = band * kRows + row();
    ScaleRange range;
#pragma unroll 4
    for (std::int64_t block = sweep_column(); block < (own < q.rows ? blocks_in_row(q) : 0);
         block += kSweepSide) {
      const BlockIndex at{group, own, block};
      range.add(load_scale(q, at), kSkipZeros && load_codes(q, at).is_zero());
    }
    return join<kRows, kSweepSide>(range, row(), sweep_column());
  }
};

/// A row of packed tiles. A warp reads all of a packed tile's scales at once, a lane those of two
/// rows.
struct PackedBand {
  static constexpr int kRows = kPackedSide;
  static constexpr int kThreads = 32 * kPackedWarps;

  static __device__ int half() { return threadIdx.x / 32 % 2; }
  static __device__ int row() { return threadIdx.x % 32 / 8 * 16 + threadIdx.x % 8 + 8 * half(); }
  static __device__ bool speaks_for_row() { return threadIdx.x < kRows; }

  template <bool kSkipZeros>
  static __device__ ScaleRange measure(const core::Matrix& q, std::int64_t group,
                                       std::int64_t band) {
    constexpr int kParts = kPackedWarps / 2;
    const PackedGrid grid(q.rows, q.cols);
    const auto* scales = static_cast<const std::uint8_t*>(q.values.data) +
                         grid.offset(group, band, 0) + kPackedCodeBytes + threadIdx.x % 32 * 4;
    const int part = threadIdx.x / 64;
    ScaleRange range;
#pragma unroll(kSkipZeros ? 1 : 12)
    for (std::int64_t packed_tile = part; packed_tile < grid.across; packed_tile += kParts) {
      const std::uint32_t word =
          *reinterpret_cast<const std::uint32_t*>(scales + packed_tile * kPackedTileBytes) >>
          8 * half();
      const auto add = [&](int block) {
        const BlockIndex at{group, band * kRows + row(), 2 * packed_tile + block};
        range.add(word >> 16 * block & 0xFF, kSkipZeros && load_codes(q, at).is_zero());
      };
      add(0);
      if (2 * packed_tile + 1 < blocks_in_row(q)) add(1);
    }
    return join<kRows, kParts>(range, row(), part);
  }
};

template <class Band>
__global__ void __launch_bounds__(Band::kThreads, 4) find_tier_kernel(const FindParams params) {
  ptx::begin_small_kernel(params);
  const core::Matrix& q = params.q;
  // Even if no group has rows, the tier must be one that the host has launched.
  Tier needed = params.allowed.first;
  for (std::uint32_t task = blockIdx.x; task < q.groups * params.bands; task += gridDim.x) {
    const std::uint32_t group = task / params.bands;
    const std::uint32_t band = task % params.bands;
    const std::int64_t row = std::int64_t{band} * Band::kRows + Band::row();
    if (!params.groups.contains(group)) continue;
    // The codes are 16 times the bytes, and only matter if the scales alone do not fit.
    ScaleRange range = Band::template measure<false>(q, group, band);
    if (__syncthreads_or(row < q.rows && range.tier(params.allowed) == Tier::bf16)) {
      range = Band::template measure<true>(q, group, band);
    }
    if (!Band::speaks_for_row() || row >= q.rows) continue;
    const int top = range.top < range.bottom ? core::kScaleBias : range.top;
    params.out.factors[group * q.rows + row] = __int_as_float((top - kHeadroom) << 23);
    needed = std::max(needed, range.tier(params.allowed));
  }
  const int widest = __reduce_max_sync(ptx::kAllLanes, static_cast<int>(needed));
  auto* found = reinterpret_cast<int*>(params.found);
  // Many atomics on one address would queue.
  const bool matters = widest > static_cast<int>(params.allowed.first) || blockIdx.x == 0;
  if (threadIdx.x % 32 == 0 && matters && widest > *found) atomicMax(found, widest);
}

}  // namespace

void find_tier(const core::Matrix& q, const Folded& out, GroupsInUse groups, TierRange range,
               Tier* found, const Launcher& launcher) {
  const auto launch = [&]<class Band>(Band) {
    const auto bands = static_cast<std::uint32_t>(core::ceil_div(q.rows, Band::kRows));
    launcher.launch_tasks("find_tier", find_tier_kernel<Band>, q.groups * bands, Band::kThreads,
                          {bands, q, out, groups, range, found});
  };
  q.storage == core::Storage::packed ? launch(PackedBand{}) : launch(AnyBand{});
}

}  // namespace nybl::hopper

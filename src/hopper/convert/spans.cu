// Measures the spans of MXFP4 rows (see tier.h), and finds the tiers that follow from them.
#include "hopper/convert/blocks.cuh"
#include "hopper/convert/convert.h"
#include "hopper/ptx/scan.cuh"

namespace nybl::hopper {
namespace {

struct ScaleRange {
  int bottom = core::kNanScale;
  int top = 0;

  __device__ void add(ScaleRange other) {
    *this = {min(bottom, other.bottom), max(top, other.top)};
  }

  __device__ bool is_empty() const { return top < bottom; }

  __device__ int span() const {
    // Tops further than this from 1 could overflow or underflow between a sum's two factors.
    constexpr int kReach = 40;
    return is_empty() ? 0 : abs(top - core::kScaleBias) > kReach ? kNoSpan : top - bottom;
  }
};

struct MeasureParams {
  std::uint32_t bands;  ///< Of 16 rows, in each group. A thread block takes one at a time.
  core::Matrix q;
  Spans out;
  GroupsInUse groups;
  int enough;
};

/// The threads of a row each look at some of its blocks, and all get the whole range.
template <bool kSkipZeros>
__device__ ScaleRange range_of(const core::Matrix& q, std::int64_t group, std::int64_t row) {
  __shared__ int2 parts[kSweepSide][kSweepSide + 1];
  ScaleRange range;
#pragma unroll 4
  for (std::int64_t block = sweep_column(); block < (row < q.rows ? blocks_in_row(q) : 0);
       block += kSweepSide) {
    const BlockIndex at{group, row, block};
    const int scale = load_scale(q, at);
    const bool is_zero = kSkipZeros && load_codes(q, at).is_zero();
    if (!is_zero || scale == core::kNanScale) range.add({scale, scale});
  }
  __syncthreads();
  parts[sweep_row()][sweep_column()] = {range.bottom, range.top};
  __syncthreads();
  for (int i = 0; i < kSweepSide; ++i)
    range.add({parts[sweep_row()][i].x, parts[sweep_row()][i].y});
  return range;
}

__global__ void __launch_bounds__(kSweepThreads, 4) measure_kernel(const MeasureParams params) {
  ptx::begin_small_kernel(params);
  const core::Matrix& q = params.q;
  const Spans& out = params.out;
  for (std::uint32_t task = blockIdx.x; task < q.groups * params.bands; task += gridDim.x) {
    const std::uint32_t group = task / params.bands;
    const std::int64_t row = std::int64_t{task % params.bands} * kSweepSide + sweep_row();
    if (!params.groups.contains(group)) continue;
    // The codes are 16 times the bytes, and only matter if the scales alone do not fit.
    ScaleRange range = range_of<false>(q, group, row);
    if (__syncthreads_or(range.span() > params.enough)) range = range_of<true>(q, group, row);
    if (sweep_column() == 0 && row < q.rows) {
      const int top = range.is_empty() ? core::kScaleBias : range.top;
      out.factors[group * out.factor_stride + row] = __int_as_float((top - kHeadroom) << 23);
      if (out.of_rows != nullptr) out.of_rows[group * out.of_rows_stride + row] = range.span();
    }
    if (out.widest == nullptr || threadIdx.x >= 4 * kSweepSide) continue;
    const int span = __reduce_max_sync(ptx::kAllLanes, range.span());
    int* widest = out.widest + group * out.widest_stride;
    // Many atomics on one address would queue.
    if (threadIdx.x % 32 == 0 && span > __ldcg(widest)) atomicMax(widest, span);
  }
}

constexpr int kBlockThreads = 1024;

struct WidestParams {
  Spans matrices[2];
  int groups;
  GroupsInUse in_use;
  int* widest;
};

__global__ void __launch_bounds__(kBlockThreads) widest_kernel(const WidestParams params) {
  __shared__ int widest;
  widest = 0;
  __syncthreads();
  ptx::begin_small_kernel(params);
  for (int group = threadIdx.x; group < params.groups; group += blockDim.x) {
    const auto of = [&](const Spans& spans) { return spans.widest[group * spans.widest_stride]; };
    const int span = max(of(params.matrices[0]), of(params.matrices[1]));
    if (params.in_use.contains(group)) atomicMax(&widest, span);
  }
  __syncthreads();
  if (threadIdx.x == 0) *params.widest = widest;
}

struct DivideParams {
  const std::uint16_t* x_spans;
  int m;
  const std::uint16_t* w_spans;
  int n;
  RowTiers out;
};

/// Lists the rows wider than `span`, and the others if `narrow` has room. A thread takes a run.
__device__ int list_wide_rows(const std::uint16_t* spans, int rows, int span, RowList wide,
                              RowList narrow) {
  __shared__ int warp_totals[32];
  const std::int64_t each = core::ceil_div<std::int64_t>(rows, kBlockThreads);
  const int first = static_cast<int>(min(threadIdx.x * each, std::int64_t{rows}));
  const int last = static_cast<int>(min(first + each, std::int64_t{rows}));
  int count = 0;
#pragma unroll 8
  for (int row = first; row < last; ++row) count += spans[row] > span;
  __syncthreads();
  auto [before, total] = block_scan(count, warp_totals);
  const bool has_rows_to_list = count > 0 || narrow.rows != nullptr;
  for (int row = first; has_rows_to_list && row < last; ++row) {
    if (spans[row] > span) {
      wide.rows[before++] = row;
    } else if (narrow.rows != nullptr) {
      narrow.rows[row - before] = row;
    }
  }
  if (threadIdx.x == 0) *wide.count = total;
  if (threadIdx.x == 0 && narrow.rows != nullptr) *narrow.count = rows - total;
  return total;
}

__global__ void __launch_bounds__(kBlockThreads) divide_kernel(const DivideParams params) {
  constexpr int kFewestNarrow = 256;  // Fewer do not pay for folding the weights.
  constexpr int kWideShare = 128;     // A wide column costs about 30 of the others.
  ptx::begin_small_kernel(params);
  const auto& [narrow_x, wide_x, wide_w] = params.out;
  const int without_span = list_wide_rows(params.w_spans, params.n, kNoSpan - 1, wide_w, {});
  const int columns = list_wide_rows(params.w_spans, params.n, kInt8Span, wide_w, {});
  const int rows = list_wide_rows(params.x_spans, params.m, kInt8Span, wide_x, narrow_x);
  if (without_span > 0 || columns > params.n / kWideShare || params.m - rows < kFewestNarrow) {
    list_wide_rows(params.x_spans, params.m, -1, wide_x, narrow_x);
  }
}

}  // namespace

void measure_spans(const core::Matrix& q, const Spans& out, GroupsInUse groups, int enough,
                   const Launcher& launcher) {
  const auto bands = static_cast<std::uint32_t>(core::ceil_div(q.rows, kSweepSide));
  launcher.launch_tasks("measure_spans", measure_kernel, q.groups * bands, kSweepThreads,
                        {bands, q, out, groups, enough});
}

void find_widest(const Spans& first, const Spans& second, int groups, GroupsInUse in_use,
                 int* widest, const Launcher& launcher) {
  launcher.launch_tasks("find_widest", widest_kernel, 1,
                        std::min(core::round_up(groups, 32), kBlockThreads),
                        {{first, second}, groups, in_use, widest});
}

void divide_rows(const Spans& x, int m, const Spans& w, int n, const RowTiers& out,
                 const Launcher& launcher) {
  launcher.launch_tasks("divide_rows", divide_kernel, 1, kBlockThreads,
                        {x.of_rows, m, w.of_rows, n, out});
}

}  // namespace nybl::hopper

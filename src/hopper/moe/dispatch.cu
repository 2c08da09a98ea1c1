// Sorts (token, choice) pairs by expert, and gathers their rows. A pair's row is found by counting
// the pairs that come before it, so there are no atomics and the order is always the same.
#include <algorithm>
#include <limits>
#include <type_traits>

#include "hopper/convert/convert.h"
#include "hopper/moe/moe.h"
#include "hopper/ptx/copy.cuh"
#include "hopper/ptx/element.cuh"

namespace nybl::hopper {
namespace {

using core::DispatchProblem;

constexpr int kGatherWarps = 4;
constexpr int kGatherThreads = 32 * kGatherWarps;
constexpr int kSortWarps = 32;
constexpr int kIdsAhead = 8;
constexpr int kPrefetchBytes = 8192;
/// Up to here each pair can afford to look at all the others, which saves a launch.
constexpr int kFewPairs = 1024;
constexpr int kWarpPairs = kFewPairs / kGatherWarps;
constexpr int kNoPair = std::numeric_limits<int>::max();

__host__ __device__ unsigned pair_count(const DispatchProblem& problem) {
  return static_cast<unsigned>(problem.x.rows * problem.choices.top_k);
}

__host__ __device__ unsigned tasks_for_few(const DispatchProblem& problem) {
  return pair_count(problem) + core::ceil_div(problem.choices.experts, kGatherWarps);
}

/// Skipped pairs get an expert after all the real ones. The sort looks at every id many times, so
/// it is compiled with and without an expert map.
template <bool kMapped, class Id>
__device__ int expert_of(const core::Choices& choices, Id id) {
  using Unsigned = std::make_unsigned_t<Id>;
  const auto expert = static_cast<Unsigned>(kMapped ? choices.expert_of(id) : id);
  return static_cast<int>(min(expert, static_cast<Unsigned>(choices.experts)));
}

__device__ std::int64_t load_id(const DispatchProblem& problem, unsigned pair) {
  return hopper::load_id(problem.choices, pair / problem.choices.top_k,
                         pair % problem.choices.top_k);
}

__device__ float load_weight(const DispatchProblem& problem, unsigned pair) {
  const core::Choices& choices = problem.choices;
  return load_float(choices.weights,
                    choices.weights.offset(0, pair / choices.top_k, pair % choices.top_k));
}

/// Calls `visit(pair, expert)` for the warp's run of pairs, 32 at a time. Dense ids are loaded
/// without a branch between them, so that their latencies overlap.
template <bool kMapped, class Visit>
__device__ __forceinline__ void scan_pairs(const DispatchProblem& problem, unsigned begin,
                                           unsigned end, Visit visit) {
  const auto scan = [&](auto load) {
    for (unsigned first = begin + threadIdx.x % 32; first - threadIdx.x % 32 < end;
         first += 32 * kIdsAhead) {
      decltype(load(0)) ids[kIdsAhead];
#pragma unroll
      for (int i = 0; i < kIdsAhead; ++i)
        ids[i] = load(min(first + 32 * i, pair_count(problem) - 1));
      int experts[kIdsAhead];
#pragma unroll
      for (int i = 0; i < kIdsAhead; ++i) experts[i] = expert_of<kMapped>(problem.choices, ids[i]);
#pragma unroll
      for (int i = 0; i < kIdsAhead; ++i) {
        const unsigned pair = first + 32 * i;
        visit(pair, pair < pair_count(problem) ? experts[i] : kNoPair);
      }
    }
  };
  const core::Array& ids = problem.choices.ids;
  if (ids.col_stride != 1 || ids.row_stride != problem.choices.top_k) {
    scan([&](unsigned pair) { return load_id(problem, pair); });
  } else if (ids.dtype == DType::i32) {
    scan([&](unsigned pair) { return static_cast<const std::int32_t*>(ids.data)[pair]; });
  } else {
    scan([&](unsigned pair) { return static_cast<const std::int64_t*>(ids.data)[pair]; });
  }
}

/// How many pairs of a run sort before one with this expert and index.
template <bool kMapped>
__device__ int count_before(const DispatchProblem& problem, unsigned begin, unsigned end,
                            int expert, unsigned index) {
  int count = 0;
  scan_pairs<kMapped>(problem, begin, end,
                      [&](unsigned pair, int other) { count += other < expert + (pair < index); });
  return __reduce_add_sync(ptx::kAllLanes, count);
}

/// The row of one of a few pairs, or −1. Each warp of the block counts a run of them.
template <bool kMapped>
__device__ int find_row(const DispatchProblem& problem, unsigned pair) {
  __shared__ int counts[kGatherWarps];
  const int expert = expert_of<kMapped>(problem.choices, load_id(problem, pair));
  const unsigned pairs = pair_count(problem);
  const bool is_shared = pairs > kWarpPairs;
  const unsigned begin = is_shared ? threadIdx.x / 32 * kWarpPairs : 0;
  int row = count_before<kMapped>(problem, begin, min(begin + kWarpPairs, pairs), expert, pair);
  if (is_shared) {
    __syncthreads();
    if (threadIdx.x % 32 == 0) counts[threadIdx.x / 32] = row;
    __syncthreads();
    row = 0;
    for (const int count : counts) row += count;
  }
  return expert < problem.choices.experts ? row : -1;
}

/// A block takes an expert, and each of its warps a run of the pairs.
template <bool kMapped>
__global__ void __launch_bounds__(32 * kSortWarps) sort_kernel(const DispatchProblem problem) {
  __shared__ int2 counts[kSortWarps];
  ptx::begin_small_kernel(problem);
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const unsigned run =
      core::round_up(core::ceil_div(pair_count(problem), kSortWarps), 32 * kIdsAhead);
  for (int expert = blockIdx.x; expert < problem.choices.experts; expert += gridDim.x) {
    int lower = 0;
    int own = 0;
    scan_pairs<kMapped>(problem, warp * run, (warp + 1) * run, [&](unsigned, int other) {
      lower += other < expert;
      own += other == expert;
    });
    lower = __reduce_add_sync(ptx::kAllLanes, lower);
    own = __reduce_add_sync(ptx::kAllLanes, own);
    if (lane == 0) counts[warp] = {lower, own};
    __syncthreads();
    int row =
        __reduce_add_sync(ptx::kAllLanes, counts[lane].x + (lane < warp ? counts[lane].y : 0));
    __syncthreads();
    scan_pairs<kMapped>(problem, warp * run, (warp + 1) * run, [&](unsigned pair, int other) {
      const unsigned matches = __ballot_sync(ptx::kAllLanes, other == expert);
      if (other == expert) problem.sorted_row[pair] = row + __popc(matches & ((1U << lane) - 1));
      row += __popc(matches);
    });
    if (threadIdx.x == blockDim.x - 1) problem.ends[expert] = row;
  }
}

/// Copies a pair's token and weight to the row that `row_of` gives, unless that is negative.
/// `kThreads` share the work, and their first loads are under way while the row is found.
template <int kThreads, class FindRow>
__device__ __forceinline__ void copy_pair(const DispatchProblem& problem, unsigned pair,
                                          FindRow row_of) {
  const std::int64_t token = pair / problem.choices.top_k;
  constexpr int kAhead = 8;
  const core::Array& x = problem.x.values;
  const auto* source = static_cast<const std::uint16_t*>(x.data) + token * x.row_stride;
  const int thread = threadIdx.x % kThreads;
  const int vectors = has_vector_rows(x, 2) ? static_cast<int>(problem.x.cols / 8) : 0;
  uint4 values[kAhead];
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int index = first + kThreads * i;
      if (index < vectors) values[i] = reinterpret_cast<const uint4*>(source)[index];
    }
  };
  load(thread);
  const float weight = load_weight(problem, pair);
  const int row = row_of();
  if (row < 0) return;
  auto* target =
      static_cast<std::uint16_t*>(problem.sorted_x.data) + row * problem.sorted_x.row_stride;
  for (int first = thread; first < vectors; load(first += kThreads * kAhead)) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int index = first + kThreads * i;
      if (index < vectors) reinterpret_cast<uint4*>(target)[index] = values[i];
    }
  }
  for (std::int64_t col = std::int64_t{vectors} * 8 + thread; col < problem.x.cols;
       col += kThreads) {
    target[col] = source[col * x.col_stride];
  }
  if (thread == 0) problem.sorted_weights[row] = weight;
}

/// After `sort_kernel`. A warp takes a pair.
template <bool kMapped>
__global__ void __launch_bounds__(kGatherThreads) gather_kernel(const DispatchProblem problem) {
  ptx::begin_small_kernel(problem);
  for (unsigned pair = blockIdx.x * kGatherWarps + threadIdx.x / 32; pair < pair_count(problem);
       pair += gridDim.x * kGatherWarps) {
    copy_pair<32>(problem, pair, [&] {
      const int row = problem.sorted_row[pair];
      if (expert_of<kMapped>(problem.choices, load_id(problem, pair)) < problem.choices.experts)
        return row;
      __syncwarp();
      if (threadIdx.x % 32 == 0) problem.sorted_row[pair] = -1;
      return -1;
    });
  }
}

struct FewPairs {
  DispatchProblem problem;
  const std::byte* weights;  ///< To prefetch.
  unsigned prefetches;
};

/// DRAM would idle until the GEMM has found its tiles. With two pairs an expert nearly every one is
/// in use, so the first experts' weights are worth asking L2 for before the ids are known.
unsigned count_prefetches(const DispatchProblem& problem, const core::Matrix& weights) {
  constexpr std::size_t kBytes = 8 << 20;  // About what DRAM delivers in that time.
  const bool pays = weights.storage == core::Storage::packed &&
                    pair_count(problem) >= 2U * problem.choices.experts;
  return pays ? std::min(packed_size(weights), kBytes) / kPrefetchBytes : 0;
}

/// A block takes a pair. In further blocks, each warp finds an expert's end.
template <bool kMapped>
__global__ void __launch_bounds__(kGatherThreads, 4) sort_and_gather_kernel(const FewPairs params) {
  const DispatchProblem& problem = params.problem;
  ptx::griddepcontrol_launch_dependents();
  for (unsigned i = threadIdx.x * gridDim.x + blockIdx.x; i < params.prefetches;
       i += gridDim.x * kGatherThreads) {
    ptx::cp_async_bulk_prefetch(params.weights + i * kPrefetchBytes, kPrefetchBytes);
  }
  ptx::begin_small_kernel(params);
  const unsigned pairs = pair_count(problem);
  for (unsigned task = blockIdx.x; task < tasks_for_few(problem); task += gridDim.x) {
    if (task >= pairs) {
      const int expert = (task - pairs) * kGatherWarps + threadIdx.x / 32;
      const int end = count_before<kMapped>(problem, 0, pairs, expert + 1, 0);
      if (threadIdx.x % 32 == 0 && expert < problem.choices.experts) problem.ends[expert] = end;
      continue;
    }
    copy_pair<kGatherThreads>(problem, task, [&] {
      const int row = find_row<kMapped>(problem, task);
      if (threadIdx.x == 0) problem.sorted_row[task] = row;
      return row;
    });
  }
}

template <bool kMapped>
void launch(const DispatchProblem& problem, const core::Matrix& weights, const Launcher& launcher) {
  const std::int64_t pairs = pair_count(problem);
  if (pairs <= kFewPairs) {
    launcher.launch_tasks("sort_and_gather", sort_and_gather_kernel<kMapped>,
                          tasks_for_few(problem), kGatherThreads,
                          {problem, static_cast<const std::byte*>(weights.values.data),
                           count_prefetches(problem, weights)});
    return;
  }
  launcher.launch_tasks("sort", sort_kernel<kMapped>, problem.choices.experts, 32 * kSortWarps,
                        problem);
  launcher.launch_tasks("gather", gather_kernel<kMapped>, core::ceil_div(pairs, kGatherWarps),
                        kGatherThreads, problem);
}

}  // namespace

void dispatch(const DispatchProblem& problem, const core::Matrix& weights,
              const Launcher& launcher) {
  (problem.choices.expert_map.data != nullptr ? launch<true> : launch<false>)(problem, weights,
                                                                              launcher);
}

}  // namespace nybl::hopper

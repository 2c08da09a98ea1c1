// Sorts (token, choice) pairs by expert. Each block places a run of them, and no block waits for
// another: it counts all the others too, or where they are many, a launch before has counted them.
#include <algorithm>

#include "hopper/convert/convert.h"
#include "hopper/moe/moe.h"
#include "hopper/moe/pair_sort.cuh"
#include "hopper/ptx/copy.cuh"

namespace nybl::hopper {
namespace {

constexpr int kMostWarps = 32;
constexpr int kPrefetchBytes = 8192;

struct SortParams {
  core::DispatchProblem problem;
  unsigned pairs;
  unsigned run;                        ///< Of pairs, for each block.
  const std::byte* weights = nullptr;  ///< To prefetch.
  unsigned prefetches = 0;
  Progress* progress = nullptr;
  int* counts = nullptr;  ///< [block][expert], where there are two launches.
  bool only_counts = false;
};

/// Dense ids are loaded without a branch between them, so that their latencies overlap.
__device__ __forceinline__ void count_others(const SortParams& params, const PairSort& sort,
                                             unsigned begin) {
  constexpr int kAhead = 8;
  const core::Choices& choices = params.problem.choices;
  const unsigned own = min(params.run, params.pairs - begin);
  const unsigned others = params.pairs - own;
  const auto count = [&](auto load) {
    for (unsigned first = threadIdx.x; first < others; first += kAhead * blockDim.x) {
      decltype(load(0)) ids[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const unsigned other = first + i * blockDim.x;
        ids[i] = other < others ? load(other < begin ? other : other + own) : -1;
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int expert = choices.expert_of(ids[i]);
        if (expert >= 0) sort.count_other(expert, first + i * blockDim.x < begin);
      }
    }
  };
  const core::Array& ids = choices.ids;
  if (ids.col_stride != 1 || ids.row_stride != choices.top_k) {
    count([&](unsigned i) { return load_id(choices, i / choices.top_k, i % choices.top_k); });
  } else if (ids.dtype == DType::i32) {
    count([&](unsigned i) { return static_cast<const std::int32_t*>(ids.data)[i]; });
  } else {
    count([&](unsigned i) { return static_cast<const std::int64_t*>(ids.data)[i]; });
  }
}

__device__ __forceinline__ void add_counts(const SortParams& params, const PairSort& sort) {
  constexpr int kAhead = 16;
  const int experts = params.problem.choices.experts;
  const unsigned runs = core::ceil_div(params.pairs, params.run);
  const unsigned tasks = experts * core::ceil_div<unsigned>(runs, kAhead);
  for (unsigned task = threadIdx.x; task < tasks; task += blockDim.x) {
    const int expert = task % experts;
    int earlier = 0, later = 0;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const unsigned block = task / experts * kAhead + i;
      const int pairs = block < runs ? __ldcg(params.counts + block * experts + expert) : 0;
      earlier += block < blockIdx.x ? pairs : 0;
      later += block > blockIdx.x ? pairs : 0;
    }
    sort.count_other(expert, true, earlier);
    sort.count_other(expert, false, later);
  }
}

__global__ void __launch_bounds__(32 * kMostWarps, 1)
    sort_kernel(const __grid_constant__ SortParams params) {
  extern __shared__ __align__(16) std::byte memory[];
  const core::DispatchProblem& problem = params.problem;
  ptx::griddepcontrol_launch_dependents();
  if (const unsigned i = threadIdx.x * gridDim.x + blockIdx.x; i < params.prefetches) {
    ptx::cp_async_bulk_prefetch(params.weights + i * kPrefetchBytes, kPrefetchBytes);
  }
  const unsigned begin = blockIdx.x * params.run;
  if (begin >= params.pairs) return;
  const PairSort sort(problem.choices, begin, min(begin + params.run, params.pairs), memory);
  sort.clear();
  __syncthreads();
  ptx::begin_small_kernel(params);
  sort.count();
  if (params.only_counts) {
    __syncthreads();
    for (int expert = threadIdx.x; expert < problem.choices.experts; expert += blockDim.x) {
      params.counts[blockIdx.x * problem.choices.experts + expert] = sort.own_pairs(expert);
    }
    return;
  }
  params.counts != nullptr ? add_counts(params, sort) : count_others(params, sort, begin);
  __syncthreads();
  sort.scan([](int pairs) { return pairs; });
  __syncthreads();
  sort.place([&](const Pair& pair, int rank) {
    const int row = pair.expert < 0 ? -1 : sort.start(pair.expert) + rank;
    problem.sorted_row[pair.index] = row;
    if (row < 0) return;
    problem.sorted_tokens[row] = pair.token;
    problem.sorted_weights[row] = load_weight(problem.choices, pair.token, pair.choice);
  });
  if (blockIdx.x > 0) return;
  if (threadIdx.x < 2) params.progress[threadIdx.x] = {};
  for (int expert = threadIdx.x; expert < problem.choices.experts; expert += blockDim.x) {
    problem.ends[expert] = sort.end(expert);
  }
}

/// DRAM would idle until the GEMM has found its tiles. With two pairs an expert nearly every one is
/// in use, so the first experts' weights are worth asking L2 for before the ids are known.
unsigned count_prefetches(unsigned pairs, const core::Matrix& weights) {
  constexpr std::size_t kBytes = 8 << 20;  // About what DRAM delivers in that time.
  const bool pays = weights.storage == core::Storage::packed && pairs >= 2 * weights.groups;
  return pays ? std::min(packed_size(weights), kBytes) / kPrefetchBytes : 0;
}

}  // namespace

void sort(const core::DispatchProblem& problem, const core::Matrix& weights, Progress* progress,
          const Launcher& launcher) {
  constexpr unsigned kMostBlocks = 64;  // More would only read the same ids more often.
  constexpr int kMostBytes = 96 << 10;
  constexpr unsigned kManyPairs = 24'000;  // From here a launch costs less than counting them.
  const auto pairs = static_cast<unsigned>(problem.x.rows * problem.choices.top_k);
  int warps = static_cast<int>(std::clamp<unsigned>(core::ceil_div(pairs, 32U), 4, kMostWarps));
  while (pair_sort_bytes(problem.choices.experts, warps) > kMostBytes) warps /= 2;
  const unsigned threads = 32 * warps;
  const unsigned run = core::round_up(core::ceil_div(pairs, kMostBlocks), threads);
  const auto launch = [&](const char* name, const SortParams& params) {
    const unsigned blocks = params.prefetches > 0 ? kMostBlocks : core::ceil_div(pairs, run);
    launcher.launch(name, sort_kernel,
                    {blocks, threads, pair_sort_bytes(problem.choices.experts, warps)}, params);
  };
  int* counts = nullptr;
  // The counts are then far fewer than the pairs, and borrow the room of their rows.
  if (pairs >= std::max<unsigned>(kManyPairs, 2 * kMostBlocks * problem.choices.experts)) {
    counts = static_cast<int*>(problem.sorted_x.data);
    launch("count",
           {.problem = problem, .pairs = pairs, .run = run, .counts = counts, .only_counts = true});
  }
  launch("sort", {problem, pairs, run, static_cast<const std::byte*>(weights.values.data),
                  count_prefetches(pairs, weights), progress, counts});
}

}  // namespace nybl::hopper

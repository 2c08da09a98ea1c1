// From a call's pairs to groups. Every block sorts all pairs, and keeps the groups of its own span.
#pragma once

#include "hopper/fused/block.cuh"
#include "hopper/moe/pair_sort.cuh"

namespace nybl::hopper {

class GroupFinder {
 public:
  /// It reads no input. The block must meet before `find`.
  __device__ __forceinline__ GroupFinder(const FusedParams& params, FusedStorage& shared)
      : params_(params),
        shared_(shared),
        sort_(params.choices, 0, params.partials.pairs, shared.ring(params.memory, 0)) {
    if (threadIdx.x < kMostRuns) shared.groups[threadIdx.x].size = 0;
    if (!fits_warp()) sort_.clear();
  }

  __device__ __forceinline__ SliceSchedule find() const {
    const SliceSchedule schedule = fits_warp() ? find_in_warp() : find_in_block();
    __syncthreads();
    return schedule;
  }

 private:
  __device__ bool fits_warp() const { return params_.partials.pairs <= 32; }

  __device__ SliceSchedule schedule_for(unsigned groups) const {
    return {groups, core::ceil_div<unsigned>(params_.h, kSlabRows), __clusterGridDimInClusters().x};
  }

  /// Groups come in the order of their first pairs. This spares a single token a microsecond.
  __device__ __forceinline__ SliceSchedule find_in_warp() const {
    const unsigned lane = threadIdx.x % 32;
    const Pair pair = load_pair(params_.choices, lane, params_.partials.pairs);
    const unsigned same = __match_any_sync(ptx::kAllLanes, pair.expert);
    const unsigned earlier = (1U << lane) - 1;
    const int column = __popc(same & earlier) % params_.partials.group_tokens;
    const unsigned firsts = __ballot_sync(ptx::kAllLanes, pair.expert >= 0 && column == 0);
    const SliceSchedule schedule = schedule_for(__popc(firsts));
    if (threadIdx.x < params_.partials.pairs) {
      const unsigned own_first = 31 - __clz(firsts & same & (2 * earlier + 1) | 1);
      keep(schedule, pair, __popc(firsts & ((1U << own_first) - 1)), column);
    }
    return schedule;
  }

  __device__ __forceinline__ SliceSchedule find_in_block() const {
    const unsigned most = params_.partials.group_tokens;
    sort_.count();
    __syncthreads();
    const SliceSchedule schedule =
        schedule_for(sort_.scan([&](unsigned pairs) { return core::ceil_div(pairs, most); }));
    __syncthreads();
    sort_.place([&](const Pair& pair, unsigned rank) {
      keep(schedule, pair, sort_.start(max(pair.expert, 0)) + rank / most, rank % most);
    });
    ptx::fence_proxy_async();  // The sort's memory is about to hold stages.
    return schedule;
  }

  /// The last block also tells add_partials.cu where each pair's sums will be.
  __device__ __forceinline__ void keep(const SliceSchedule& schedule, const Pair& pair, int index,
                                       int column) const {
    const PartialSums& partials = params_.partials;
    const unsigned own = index - schedule.first_group(__clusterIdx().x);
    if (pair.expert >= 0 && own < kMostRuns) {
      Group& group = shared_.groups[own];
      if (column == 0) group.expert = pair.expert;
      atomicAdd(&group.size, 1);
      group.rows[column] = pair.index;
      group.tokens[column] = pair.token;
    }
    if (blockIdx.x != gridDim.x - 1) return;
    partials.of_pair[pair.index] = {
        pair.expert < 0 ? 0 : schedule.workers_of(index),
        partials.pairs + (schedule.first_worker(index) + 1) * partials.group_tokens + column,
        pair.expert};
  }

  const FusedParams& params_;
  FusedStorage& shared_;
  PairSort sort_;
};

}  // namespace nybl::hopper

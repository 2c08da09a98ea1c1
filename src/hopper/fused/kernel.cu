// An expert layer of few tokens, in one pass over its weights.
//
// As separate GEMMs, DRAM idles at every step: sort, gate and up, down. Here a worker takes some of
// an expert's H features through all three matrices, and so needs nothing from other workers. What
// it gives is a partial sum of the expert's output, for add_partials.cu.
#include "hopper/fused/consumer.cuh"
#include "hopper/fused/fused.h"
#include "hopper/fused/producer.cuh"
#include "hopper/moe/pair_sort.cuh"
#include "hopper/operands/by_kind.cuh"

namespace nybl::hopper {
namespace {

/// Every block sorts all pairs, in its stages, and keeps the groups of its own span.
__device__ __forceinline__ SliceSchedule find_groups(const FusedParams& params,
                                                     FusedStorage& shared, const PairSort& sort) {
  const PartialSums& partials = params.partials;
  const unsigned most = partials.group_tokens;
  sort.count();
  __syncthreads();
  const SliceSchedule schedule(
      sort.scan([&](unsigned pairs) { return core::ceil_div(pairs, most); }),
      core::ceil_div<unsigned>(params.h, kSlabRows), __clusterGridDimInClusters().x);
  const int first_group = schedule.first_group(__clusterIdx().x);
  __syncthreads();
  sort.place([&](const Pair& pair, unsigned rank) {
    PairRows rows{0, 0, pair.expert};
    if (pair.expert >= 0) {
      const int index = sort.start(pair.expert) + rank / most;
      const int column = rank % most;
      if (index >= first_group && index < first_group + kMostRuns) {
        Group& group = shared.groups[index - first_group];
        if (column == 0) group.expert = pair.expert;
        atomicAdd(&group.size, 1);
        group.pairs[column] = pair.index;
        group.tokens[column] = pair.token;
      }
      if (blockIdx.x != gridDim.x - 1) return;
      rows.count = schedule.workers_of(index);
      rows.second = partials.pairs + (schedule.first_worker(index) + 1) * most + column;
    }
    if (blockIdx.x == gridDim.x - 1) partials.of_pair[pair.index] = rows;
  });
  ptx::fence_proxy_async();
  __syncthreads();
  return schedule;
}

/// The first stage takes longer to arrive, so these loads delay nothing.
__device__ __forceinline__ void load_routing_weights(const FusedParams& params,
                                                     FusedStorage& shared) {
  static_assert(kMostRuns * kGroupTokens <= kFusedConsumers * kWarpgroupThreads);
  if (threadIdx.x >= kMostRuns * kGroupTokens) return;
  Group& group = shared.groups[threadIdx.x / kGroupTokens];
  const int column = threadIdx.x % kGroupTokens;
  if (column >= group.size) return;
  const int token = group.tokens[column];
  group.weights[column] =
      load_weight(params.choices, token, group.pairs[column] - token * params.choices.top_k);
}

/// These registers leave room for a block of add_partials.cu, which then starts early.
template <OperandKind kKind>
__global__ void __maxnreg__(80) fused_layer(const __grid_constant__ FusedParams params) {
  using Tile = FusedTile<kKind>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<FusedStorage*>(memory);
  const ThreadCoord coord{ptx::uniform<int>(threadIdx.x / kWarpgroupThreads),
                          ptx::uniform<int>(threadIdx.x / 32 % 4),
                          static_cast<int>(threadIdx.x % 32)};

  if (threadIdx.x < kMaxStages) {
    shared.full[threadIdx.x].init(4 + kWarpgroupThreads);  // The producer's warps and its lanes.
    shared.empty[threadIdx.x].init(kFusedConsumers * kWarpgroupThreads);
  }
  if (threadIdx.x == 0) {
    shared.sums_arrived.init(1);
    shared.h_arrived.init(1);
  }
  if (threadIdx.x < kMostRuns) shared.groups[threadIdx.x].size = 0;
  if (!Tile::kIsPacked && threadIdx.x < 3) ptx::prefetch_tensormap(params.maps + threadIdx.x);
  const PairSort sort(params.choices, 0, params.partials.pairs, shared.hidden(0));
  sort.clear();
  ptx::warm_constants(params, offsetof(FusedParams, choices));
  __syncthreads();
  ptx::barrier_cluster();
  ptx::griddepcontrol_wait();

  const SliceSchedule schedule = find_groups(params, shared, sort);
  const auto work = [&](auto role) {
    const unsigned worker = __clusterIdx().x;
    const int first_group = schedule.first_group(worker);
#pragma unroll 1
    for (int i = 0;; ++i) {
      const Run run = schedule.run(worker, first_group + i);
      if (ptx::uniform(run.slices) == 0) return;
      role.run(shared.groups[i], {ptx::uniform(run.first_slice), ptx::uniform(run.slices)});
    }
  };
  if (coord.warpgroup == kFusedConsumers) return work(FusedProducer<Tile>(params, shared, coord));
  if (threadIdx.x == kFusedConsumers * kWarpgroupThreads - 1) {
    // The next kernel reads `of_pair` before it waits.
    if (blockIdx.x == gridDim.x - 1) __threadfence();
    ptx::griddepcontrol_launch_dependents();
  }
  load_routing_weights(params, shared);
  __syncwarp();
  ptx::bar_sync_consumers<kFusedConsumers * kWarpgroupThreads>();
  work(FusedConsumer<Tile, OperandsOf<Tile>>(params, shared, coord));
}

template <OperandKind kKind>
const void* kernel_if_any() {
  if constexpr (serves(kKind, kFused)) {
    return reinterpret_cast<const void*>(&fused_layer<kKind>);
  } else {
    return nullptr;
  }
}

template <int... kKinds>
const void* kernel_at(int kind, std::integer_sequence<int, kKinds...>) {
  const void* kernels[] = {kernel_if_any<static_cast<OperandKind>(kKinds)>()...};
  return kernels[kind];
}

}  // namespace

const void* fused_kernel(OperandKind kind) {
  return kernel_at(static_cast<int>(kind), std::make_integer_sequence<int, kOperandKindCount>{});
}

}  // namespace nybl::hopper

// An expert layer of few tokens, in one pass over its weights.
//
// As separate GEMMs, DRAM idles at every step: sort, gate and up, down. Here a worker takes some of
// an expert's H features through all three matrices, and so needs nothing from other workers. What
// it gives is a partial sum of the expert's output, for add_partials.cu.
#include "hopper/fused/consumer.cuh"
#include "hopper/fused/fused.h"
#include "hopper/fused/groups.cuh"
#include "hopper/fused/producer.cuh"
#include "hopper/operands/by_kind.cuh"

namespace nybl::hopper {
namespace {

/// The first stage takes longer to arrive, so these loads delay nothing.
__device__ __forceinline__ void prepare_stores(const FusedParams& params, FusedStorage& shared,
                                               Run first_run) {
  static_assert(kMostRuns * kGroupTokens <= kFusedConsumers * kWarpgroupThreads);
  if (threadIdx.x >= kMostRuns * kGroupTokens) return;
  Group& group = shared.groups[threadIdx.x / kGroupTokens];
  const int column = threadIdx.x % kGroupTokens;
  if (column >= group.size) return;
  const int token = group.tokens[column];
  group.weights[column] =
      load_weight(params.choices, token, group.rows[column] - token * params.choices.top_k);
  if (threadIdx.x < kGroupTokens && first_run.first_slice > 0) {
    const PartialSums& partials = params.partials;
    group.rows[column] = partials.pairs + __clusterIdx().x * partials.group_tokens + column;
  }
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

  if (coord.warp == 0 && coord.warpgroup < kFusedConsumers && coord.lane < kRingStages) {
    shared.barriers[coord.warpgroup][coord.lane].full.init(1);
    shared.barriers[coord.warpgroup][coord.lane].empty.init(kWarpgroupThreads);
  }
  if (threadIdx.x == 0) {
    shared.x_arrived.init(kFusedConsumers * kWarpgroupThreads);
    shared.sums_arrived.init(1);
    shared.h_arrived.init(1);
  }
  if (!Tile::kIsPacked && threadIdx.x < 3) ptx::prefetch_tensormap(params.maps + threadIdx.x);
  const GroupFinder groups(params, shared);
  const FusedConsumer<Tile, OperandsOf<Tile>> consumer(params, shared, coord);
  const bool is_producer = coord.warpgroup == kFusedConsumers;
  ptx::warm_constants(params, offsetof(FusedParams, choices));
  __syncthreads();
  ptx::barrier_cluster();
  ptx::griddepcontrol_wait();

  // A single token needs no sort to be found, and gets ahead of the weights that would delay it.
  const bool has_one_token = params.partials.group_tokens == 1;
  if (has_one_token && !is_producer) consumer.load_x(nullptr, 1);
  const SliceSchedule schedule = groups.find();
  const auto run_at = [&](int index) {
    const unsigned worker = __clusterIdx().x;
    const Run run = schedule.run(worker, schedule.first_group(worker) + index);
    return Run{ptx::uniform(run.first_slice), ptx::uniform(run.slices)};
  };
  const Run first_run = run_at(0);
  const auto work = [&](auto role) {
    Run run = first_run;
#pragma unroll 1
    for (int i = 0; run.slices > 0; ++i) {
      const Run next = run_at(i + 1);
      role.run(shared.groups[i], run, next.slices > 0);
      run = next;
    }
  };
  if (is_producer) {  // INT4's consumers need more than an even share of the registers.
    ptx::setmaxnreg_dec<48>();
    return work(FusedProducer<Tile>(params, shared, coord));
  }
  ptx::setmaxnreg_inc<88>();
  if (!has_one_token) consumer.load_x(shared.groups[0].tokens, shared.groups[0].size);
  if (threadIdx.x == kFusedConsumers * kWarpgroupThreads - 1) {
    // The next kernel reads `of_pair` before it waits.
    if (blockIdx.x == gridDim.x - 1) __threadfence();
    ptx::griddepcontrol_launch_dependents();
  }
  prepare_stores(params, shared, first_run);
  __syncwarp();
  ptx::bar_sync_consumers<kFusedConsumers * kWarpgroupThreads>();
  work(consumer);
  if (first_run.slices == 0) shared.x_arrived.wait(0);  // No copy may outlive its block.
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

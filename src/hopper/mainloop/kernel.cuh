// The GEMM kernel. It is persistent: each block works through many tiles. One warpgroup, the
// producer, schedules and loads; one or two consumers multiply and store. They meet in the
// pipeline.
//
// It computes outᵀ = w·xᵀ, so tokens lie along wgmma's N, which comes in small steps.
#pragma once

#include "hopper/mainloop/consumer.cuh"
#include "hopper/mainloop/producer.cuh"

namespace nybl::hopper {

template <class Tile, OperandPolicy<Tile> Operands, SchedulerPolicy Scheduler,
          ReductionPolicy<Tile> Reduction, EpiloguePolicy<typename Tile::Stored> Epilogue>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerSm)
    gemm(const __grid_constant__ GemmParams params) {
  constexpr int kConsumerRegisters = Tile::kLayout.consumer_registers;
  constexpr int kProducerRegisters = Tile::kLayout.producer_registers;
  constexpr bool kMovesRegisters = kConsumerRegisters > kProducerRegisters;

  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Tile, Scheduler>*>(memory);
  const ThreadCoord coord{ptx::uniform<int>(threadIdx.x / kWarpgroupThreads),
                          ptx::uniform<int>(threadIdx.x / 32 % 4),
                          static_cast<int>(threadIdx.x % 32)};
  const auto cluster_size = [&] { return cluster_place<Tile>(params).size(); };

  if (params.gate.is_conditional()) {
    ptx::griddepcontrol_wait();
    if (!params.gate.is_open()) return;
  }
  if (threadIdx.x < kMaxStages) {
    shared.full[threadIdx.x].init(4 + 32 * copying_warps<Tile>(params));  // The producer's.
    shared.empty[threadIdx.x].init(4 * Tile::kConsumers * (32 + cluster_size() - 1));
    if (threadIdx.x == 0) shared.first_work.init(1);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  if (cluster_size() > 1) ptx::barrier_cluster();

  if (coord.warpgroup == Tile::kConsumers) {
    if constexpr (kMovesRegisters) ptx::setmaxnreg_dec<kProducerRegisters>();
    Producer<Tile, Operands, Scheduler>(params, shared, coord).run();
  } else {
    if constexpr (kMovesRegisters) ptx::setmaxnreg_inc<kConsumerRegisters>();
    Consumer<Tile, Operands, Scheduler, Reduction, Epilogue>(params, shared, coord).run();
  }
  outlive_cluster<Tile>(params, cluster_size() > 1);
}

}  // namespace nybl::hopper

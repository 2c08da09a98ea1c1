// The GEMM kernel. It is persistent: each block works through many tiles. One warpgroup, the
// producer, schedules and loads; one or two consumers multiply and store. They meet in the ring.
//
// It computes outᵀ = w·xᵀ, so tokens lie along wgmma's N, which comes in small steps.
#pragma once

#include "hopper/gemm/consumer.cuh"
#include "hopper/gemm/producer.cuh"

namespace nybl::hopper {

template <class Tile, class Operands, class Scheduler, class Epilogue>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerSm)
    gemm(const __grid_constant__ GemmParams params) {
  constexpr int kConsumerRegisters = Tile::kLayout.consumer_registers;
  constexpr int kProducerRegisters = Tile::kLayout.producer_registers;
  constexpr bool kMovesRegisters = kConsumerRegisters > kProducerRegisters;

  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<Tile, Scheduler>*>(memory);
  const Seat seat{ptx::uniform<int>(threadIdx.x / kWarpgroupThreads),
                  ptx::uniform<int>(threadIdx.x / 32 % 4), static_cast<int>(threadIdx.x % 32)};
  const auto cluster_size = [&] { return cluster_place<Tile>(params).size(); };

  if (params.gate.found != nullptr) {
    ptx::wait_for_previous_kernel();
    if (!params.gate.is_open()) return;
  }
  if (threadIdx.x < kMaxStages) {
    shared.full[threadIdx.x].init(4);  // The producer's warps.
    shared.empty[threadIdx.x].init(4 * Tile::kConsumers * (32 + cluster_size() - 1));
    if (threadIdx.x == 0) shared.first_work.init(1);
    ptx::publish_to_async_proxy();
  }
  __syncthreads();
  if (cluster_size() > 1) ptx::sync_cluster();

  if (seat.warpgroup == Tile::kConsumers) {
    if constexpr (kMovesRegisters) ptx::shrink_registers<kProducerRegisters>();
    Producer<Tile, Operands, Scheduler>(params, shared, seat).run();
  } else {
    if constexpr (kMovesRegisters) ptx::grow_registers<kConsumerRegisters>();
    Consumer<Tile, Operands, Scheduler, Epilogue>(params, shared, seat).run();
  }
  // A block's shared memory must outlive the other blocks' use of it.
  if (cluster_size() > 1 || splits_in_cluster<Tile>(params)) ptx::sync_cluster();
}

}  // namespace nybl::hopper

// The warpgroup that schedules tiles and fills the ring. Two warps load activations and two load
// weights. Whatever they do between "empty" and a copy adds to the latency of memory, so each works
// out its copies once for a whole work.
#pragma once

#include "hopper/gemm/ring.cuh"
#include "hopper/gemm/stage_loader.cuh"

namespace nybl::hopper {

template <class Tile, class Operands, class Scheduler>
class Producer {
 public:
  __device__ Producer(const GemmParams& params, Shared<Tile, Scheduler>& shared, Seat seat)
      : params_(params), shared_(shared), seat_(seat), ring_(shared, params) {}

  __device__ __forceinline__ void run() {
    if (params_.prefetches_maps && uses_map(seat_.warp) && ptx::elect_one_lane()) {
      ptx::prefetch_map(&params_.maps[seat_.warp]);
    }
    // Scheduling takes about a microsecond, so it comes before the wait where it reads no input.
    if (!params_.schedules_early) ptx::wait_for_previous_kernel();
    Scheduler scheduler(params_, shared_.scheduler, seat_);
    bool is_first = true;
    for (Work work; scheduler.next(work); is_first = false) {
      const LoadJob job{params_,
                        work,
                        scheduler.input(kX),
                        scheduler.input(kW + Tile::matrix(seat_.warp % 2)),
                        Scheduler::weight_group(work),
                        cluster_place<Tile>(params_),
                        seat_.warp % 2,
                        seat_.afresh().lane};
      if (seat_.warp == 0) {
        ring_.wait_until_empty();
        if (ptx::elect_one_lane()) {
          ring_.work() = work;
          if (is_first) shared_.first_work.arrive();
        }
      }
      if (seat_.warp < 2) {
        load_activations(job, is_first, scheduler.chunks_to_come());
      } else {
        load_weights(job, is_first);
      }
    }

    ptx::wait_for_previous_kernel();  // A block without work has not waited yet.
    ptx::let_next_kernel_start();
    ring_.wait_until_empty();
    if (ptx::elect_one_lane()) {
      if (seat_.warp == 0) ring_.work().chunks = kNoMoreWork;
      if (seat_.warp == 0 && is_first) shared_.first_work.arrive();
      ring_.full().arrive();
    }
  }

 private:
  using Activations = typename Operands::Activations;
  using Weights = typename Operands::Weights;

  /// The next kernel needs about this long to launch and to find its first tile. It must not come
  /// right at the start, where it would hold up this one's first loads of weights.
  static constexpr int kLeadChunks = 16;

  __device__ bool uses_map(int which) const {
    if (which == kLastX) return params_.last_x_box_rows > 0;
    return which == kX || (Operands::kMapsWeights && which <= Tile::kMatrices);
  }

  __device__ __forceinline__ void load_activations(const LoadJob& job, bool is_first,
                                                   int chunks_to_come) {
    const Activations activations(job);
    const Work& work = job.work;
    const int left = work.chunks + chunks_to_come;
    const bool fills_ring = is_first && !params_.weights_are_settled;
    const int next_starts_at =
        work.first_chunk + max(left - kLeadChunks, fills_ring ? left * 3 / 8 : 0);
    if (is_first) ptx::wait_for_previous_kernel();
    if (Operands::kAnyXRoute && job.work.x_route == Route::by_hand) [[unlikely]] {
      return fill_by_hand(job.work, [&](int chunk) { Activations::copy(ring_.x(), job, chunk); });
    }
    fill_by_tma(job.work, [&](int chunk) {
      const int bytes = activations.load(ring_.x(), chunk, ring_.full());
      if (chunk >= next_starts_at) ptx::let_next_kernel_start();
      return bytes;
    });
  }

  __device__ __forceinline__ void load_weights(const LoadJob& job, bool is_first) {
    const Weights weights(job);
    if (is_first && !params_.weights_are_settled) {
      prefetch(weights, job.work);
      ptx::wait_for_previous_kernel();
    }
    if constexpr (Operands::kAnyWRoute) {
      if (job.work.w_route == Route::by_hand) [[unlikely]] {
        return fill_by_hand(job.work, [&](int chunk) { Weights::copy(ring_.w(), job, chunk); });
      }
    }
    fill_by_tma(job.work, [&](int chunk) { return weights.load(ring_.w(), chunk, ring_.full()); });
  }

  /// `load(chunk)` starts this warp's copies for a stage, and returns the bytes it answers for.
  template <class Load>
  __device__ __forceinline__ void fill_by_tma(const Work& work, Load load) {
    for_each_stage(work, [&](int chunk) {
      if (ptx::elect_one_lane()) ring_.full().arrive_expecting(load(chunk));
    });
  }

  template <class Copy>
  __device__ __forceinline__ void fill_by_hand(const Work& work, Copy copy) {
    for_each_stage(work, [&](int chunk) {
      if (work.chunks > 0) copy(chunk);
      ptx::publish_to_async_proxy();
      __syncwarp();
      if (ptx::elect_one_lane()) ring_.full().arrive();
    });
  }

  /// A work over no K still takes a stage to travel in.
  template <class Fill>
  __device__ __forceinline__ void for_each_stage(const Work& work, Fill fill) {
    int chunk = work.first_chunk;
#pragma unroll 1
    do {
      ring_.wait_until_empty();
      fill(chunk);
      __syncwarp();
      ring_.advance();
    } while ((chunk += Tile::kChunks) < work.first_chunk + work.chunks);
  }

  /// The previous kernel may still be writing the weights, but L2 is coherent.
  __device__ __forceinline__ void prefetch(const Weights& weights, const Work& work) const {
#pragma unroll 1
    for (int done = 0; done < min(work.chunks, params_.prefetch_chunks); done += Tile::kChunks) {
      if (ptx::elect_one_lane()) weights.prefetch(work.first_chunk + done);
      __syncwarp();
    }
  }

  const GemmParams& params_;
  Shared<Tile, Scheduler>& shared_;
  Seat seat_;
  Ring<Tile, Scheduler> ring_;
};

}  // namespace nybl::hopper

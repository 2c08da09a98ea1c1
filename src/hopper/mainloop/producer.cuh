// The warpgroup that schedules tiles and fills the pipeline. Two warps load activations and two
// load weights, unless all must gather. Whatever they do between "empty" and a copy adds to the
// latency of memory, so each works out its copies once for a whole work.
#pragma once

#include "hopper/mainloop/pipeline.cuh"
#include "hopper/mainloop/policies.cuh"
#include "hopper/operands/gathered_loader.cuh"
#include "hopper/scheduler/head_start.cuh"

namespace nybl::hopper {

/// Each warp arrives once at "full". In the last so many, each lane also does, for its own copies.
template <class Tile>
__device__ __forceinline__ int copying_warps(const GemmParams& params) {
  if (Tile::kKind == OperandKind::mxfp4_plain) return 2;
  return Tile::kMayGather && params.x_path == LoadPath::gathered ? 4 : 0;
}

template <class Tile, class Operands, class Scheduler>
class Producer {
 public:
  __device__ Producer(const GemmParams& params, SharedStorage<Tile, Scheduler>& shared,
                      ThreadCoord coord)
      : params_(params), shared_(shared), coord_(coord), pipeline_(shared, params) {}

  __device__ __forceinline__ void run() {
    if (params_.prefetches_maps && uses_map(coord_.warp) && ptx::elect_sync()) {
      ptx::prefetch_tensormap(params_.maps + coord_.warp);
    }
    // Scheduling takes about a microsecond, so it comes before the wait where it reads no input.
    if (!params_.schedules_early) ptx::griddepcontrol_wait();
    Scheduler scheduler(params_, shared_.scheduler, coord_);
    bool is_first = true;
    for (Work work; scheduler.next(work); is_first = false) {
      const auto job = [&](const LoadOptions& options) {
        return LoadJob{params_,
                       work,
                       scheduler.input(kX),
                       scheduler.input(kW + Tile::matrix(coord_.warp % 2)),
                       Scheduler::weight_group(work),
                       options,
                       coord_.warp % 2,
                       coord_.afresh().lane};
      };
      if constexpr (Tile::kMayGather) {
        if (work.x_path == LoadPath::gathered) {
          load_gathered(job({}), is_first, scheduler.k_blocks_to_come());
          continue;
        }
      }
      const LoadOptions options{cluster_place<Tile>(params_), work.x_path, work.w_path,
                                Tile::kTakesXTerms ? params_.log_x_terms : 0,
                                params_.last_x_box_rows};
      if (kHasDefaultLoops && options.are_default()) {
        load(job({}), is_first, scheduler.k_blocks_to_come());
      } else {
        load(job(options), is_first, scheduler.k_blocks_to_come());
      }
    }

    ptx::griddepcontrol_wait();  // A block without work has not waited yet.
    ptx::griddepcontrol_launch_dependents();
    pipeline_.wait_until_empty();
    if (coord_.warp >= 4 - copying_warps<Tile>(params_)) pipeline_.full().arrive();
    if (ptx::elect_sync()) {
      if (coord_.warp == 0) pipeline_.work().k_blocks = kNoMoreWork;
      if (coord_.warp == 0 && is_first) shared_.first_work.arrive();
      pipeline_.full().arrive();
    }
  }

 private:
  using Activations = typename Operands::Activations;
  using Weights = typename Operands::Weights;

  static constexpr bool kMayTakeHeadStart = Tile::kMayClaim && Tile::kMatrices == 1;
  /// Those take half the instructions, which wide tiles of packed weights need for decoding.
  static constexpr bool kHasDefaultLoops = is_packed(Tile::kKind) && Tile::kTokens >= 128;
  /// The next kernel needs about this long to launch and to find its first tile. It must not come
  /// right at the start, where it would hold up this one's first loads of weights.
  static constexpr int kLeadKBlocks = 16;

  __device__ bool uses_map(int which) const {
    if (Tile::kStoresByTma && which == Tile::kOutMap) return params_.has_usual_output;
    if (which == kLastX) return params_.last_x_box_rows > 0;
    if (which == kX) return params_.x_path != LoadPath::gathered;
    return Operands::kMapsWeights && which <= Tile::kMatrices;
  }

  __device__ __forceinline__ void hand_over(const Work& work, bool is_first) {
    if (coord_.warp == 0) {
      pipeline_.wait_until_empty();
      if (ptx::elect_sync()) {
        pipeline_.work() = work;
        if (is_first) shared_.first_work.arrive();
      }
    }
    if (kMayTakeHeadStart && params_.takes_head_start) {
      if (is_first) head_start_.look_at(params_.progress[-1]);
      if (!head_start_.covers(work.group)) ptx::griddepcontrol_wait();
    } else if (is_first) {
      ptx::griddepcontrol_wait();
    }
  }

  /// The k-block of this work at which to let the next kernel launch.
  __device__ int start_of_next_kernel(const Work& work, bool is_first, int k_blocks_to_come) const {
    // Its blocks must be waiting when the first SM comes free.
    if (Tile::kMayGather && params_.gives_head_start && !is_first) return 0;
    const int left = work.k_blocks + k_blocks_to_come;
    const bool weights_come_late = is_first && !params_.weights_are_settled;
    return work.first_k_block + max(left - kLeadKBlocks, weights_come_late ? left * 3 / 8 : 0);
  }

  /// Here all four warps load activations. A layer's first GEMM has waited before it scheduled.
  __device__ __forceinline__ void load_gathered(const LoadJob& job, bool is_first,
                                                int k_blocks_to_come) {
    const int next_starts_at = start_of_next_kernel(job.work, is_first, k_blocks_to_come);
    GatheredActivations<Tile> activations(job, coord_.afresh().thread());
    const Weights weights(job);
    hand_over(job.work, is_first);
    for_each_stage(job.work, [&](int k_block) {
      int bytes = 0;
      if (coord_.warp >= 2 && ptx::elect_sync()) {
        bytes = weights.load(pipeline_.w(), k_block, pipeline_.full());
      }
      __syncwarp();
      activations.load(pipeline_.x(), pipeline_.full());
      __syncwarp();
      if (ptx::elect_sync()) pipeline_.full().arrive_expect_tx(bytes);
      if (k_block >= next_starts_at) ptx::griddepcontrol_launch_dependents();
    });
  }

  __device__ __forceinline__ void load(const LoadJob& job, bool is_first, int k_blocks_to_come) {
    coord_.warp < 2 ? load_activations(job, is_first, k_blocks_to_come)
                    : load_weights(job, is_first);
  }

  __device__ __forceinline__ void load_activations(const LoadJob& job, bool is_first,
                                                   int k_blocks_to_come) {
    const Work& work = job.work;
    const int next_starts_at = start_of_next_kernel(work, is_first, k_blocks_to_come);
    const Activations activations(job);
    hand_over(work, is_first);
    if (Operands::kAnyXPath && job.options.x_path == LoadPath::non_tma) [[unlikely]] {
      return fill_without_tma(job.work,
                              [&](int k_block) { Activations::copy(pipeline_.x(), job, k_block); });
    }
    for_each_stage(job.work, [&](int k_block) {
      if (!ptx::elect_sync()) return;
      const int bytes = activations.load(pipeline_.x(), k_block, pipeline_.full());
      if (k_block >= next_starts_at) ptx::griddepcontrol_launch_dependents();
      pipeline_.full().arrive_expect_tx(bytes);
    });
  }

  __device__ __forceinline__ void load_weights(const LoadJob& job, bool is_first) {
    const Weights weights(job);
    if (is_first && !params_.weights_are_settled) {
      prefetch(weights, job.work);
      ptx::griddepcontrol_wait();
    }
    if constexpr (Operands::kAnyWPath) {
      if (job.options.w_path == LoadPath::non_tma) [[unlikely]] {
        return fill_without_tma(job.work,
                                [&](int k_block) { Weights::copy(pipeline_.w(), job, k_block); });
      }
    }
    for_each_stage(job.work, [&](int k_block) {
      if constexpr (requires { &Weights::load_with_warp; }) {
        weights.load_with_warp(pipeline_.w(), k_block, pipeline_.full());
      }
      if (!ptx::elect_sync()) return;
      pipeline_.full().arrive_expect_tx(weights.load(pipeline_.w(), k_block, pipeline_.full()));
    });
  }

  template <class Copy>
  __device__ __forceinline__ void fill_without_tma(const Work& work, Copy copy) {
    for_each_stage(work, [&](int k_block) {
      if (work.k_blocks > 0) copy(k_block);
      ptx::fence_proxy_async();
      __syncwarp();
      if (ptx::elect_sync()) pipeline_.full().arrive();
    });
  }

  /// A work over no K still takes a stage to travel in.
  template <class Fill>
  __device__ __forceinline__ void for_each_stage(const Work& work, Fill fill) {
    int k_block = work.first_k_block;
#pragma unroll 1
    do {
      pipeline_.wait_until_empty();
      fill(k_block);
      __syncwarp();
      pipeline_.advance();
    } while ((k_block += Tile::kKBlocks) < work.first_k_block + work.k_blocks);
  }

  /// The previous kernel may still be writing the weights, but L2 is coherent.
  __device__ __forceinline__ void prefetch(const Weights& weights, const Work& work) const {
#pragma unroll 1
    for (int done = 0; done < min(work.k_blocks, params_.prefetch_k_blocks);
         done += Tile::kKBlocks) {
      if (ptx::elect_sync()) weights.prefetch(work.first_k_block + done);
      __syncwarp();
    }
  }

  const GemmParams& params_;
  SharedStorage<Tile, Scheduler>& shared_;
  ThreadCoord coord_;
  Pipeline<Tile, Scheduler> pipeline_;
  HeadStart head_start_;
};

}  // namespace nybl::hopper

// The GEMM kernel. It is persistent: each block works through many tiles. One warpgroup, the
// producer, schedules and loads; one or two consumers multiply and store. They meet in a ring of
// stages, each with a barrier that says "full" and one that says "empty".
//
// It computes outᵀ = w·xᵀ, so tokens lie along wgmma's N, which comes in small steps.
#pragma once

#include <type_traits>

#include "hopper/gemm/partial_sums.cuh"
#include "hopper/gemm/stage_loader.cuh"
#include "hopper/gemm/store.cuh"
#include "hopper/gemm/tagged_sums.cuh"
#include "hopper/gemm/trade.cuh"
#include "hopper/ptx/wgmma.cuh"

namespace nybl::hopper {

/// One of a kernel's K loops: how many tokens it multiplies, and how its operands lie.
template <int kTokens, bool kXIsMnMajor, bool kWIsMnMajor>
struct Body {
  static constexpr int kWidth = kTokens;
  static constexpr bool kMnMajorX = kXIsMnMajor;
  static constexpr bool kMnMajorW = kWIsMnMajor;
};

template <int kStages>
struct RingPosition {
  int stage = 0;
  std::uint32_t lap = 0;  ///< Its parity is all that a barrier can tell.

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      lap ^= 1;
    }
  }
};

template <class Tile, class Operands, class Scheduler, class Epilogue>
class Mainloop {
 public:
  struct Shared {
    typename Tile::StageX x[Tile::kStages];
    typename Tile::StageW w[Tile::kStages];
    std::byte staging[Tile::kConsumers][Tile::kStagingBytes];
    typename Scheduler::Shared scheduler;
    Work works[Tile::kStages];  ///< A work travels with its first stage.
    ptx::Barrier full[Tile::kStages];
    ptx::Barrier empty[Tile::kStages];
  };
  static_assert(sizeof(Shared) <= Tile::kSharedBytes);

  __device__ Mainloop(const GemmParams& params, Shared& shared)
      : params_(params),
        shared_(shared),
        seat_{ptx::uniform<int>(threadIdx.x / kWarpgroupThreads),
              ptx::uniform<int>(threadIdx.x / 32 % 4), static_cast<int>(threadIdx.x % 32)} {}

  __device__ __forceinline__ void run() {
    if (params_.gate.found != nullptr) {
      ptx::wait_for_previous_kernel();
      if (!params_.gate.is_open()) return;
    }
    if (threadIdx.x < Tile::kStages) {
      shared_.full[threadIdx.x].init(1);
      shared_.empty[threadIdx.x].init(4 * Tile::kConsumers * (32 + cluster_size() - 1));
      ptx::publish_to_async_proxy();
    }
    __syncthreads();
    if (cluster_size() > 1) ptx::sync_cluster();

    if (seat_.warpgroup == Tile::kConsumers) {
      if constexpr (kMovesRegisters) ptx::shrink_registers<kProducerRegisters>();
      produce();
    } else {
      if constexpr (kMovesRegisters) ptx::grow_registers<kConsumerRegisters>();
      consume();
    }
    // A block's barriers must outlive the other blocks' last arrivals.
    if (cluster_size() > 1) ptx::sync_cluster();
  }

 private:
  using Activations = typename Operands::Activations;
  using Weights = typename Operands::Weights;
  using Handover = std::conditional_t<Tile::kTokens == 16, TaggedSums<Tile>, PartialSums<Tile>>;

  static constexpr bool kMovesRegisters = Tile::kConsumers == 2;
  static constexpr int kConsumerRegisters = Tile::kLayout.consumer_registers;
  static constexpr int kProducerRegisters =
      (Tile::kBlocksPerSm == 1 ? 3 * 168 : 3 * 80) - 2 * kConsumerRegisters;

  __device__ int cluster_size() const { return cluster_place<Tile>(params_).size(); }

  // ---- The producer. One warp could not issue the copies in time, so four take turns. ----

  __device__ bool is_my_turn() const { return (ring_.stage & 3) == seat_.warp; }

  __device__ __forceinline__ void produce() {
    if (params_.prefetches_maps && seat_.warp <= Tile::kMatrices && ptx::elect_one_lane()) {
      if (seat_.warp == kX || Operands::kMapsWeights) ptx::prefetch_map(&params_.maps[seat_.warp]);
    }
    // Scheduling takes about a microsecond, so it comes before the wait where it reads no input.
    if (!params_.schedules_early) ptx::wait_for_previous_kernel();
    Scheduler scheduler(params_, shared_.scheduler, seat_);
    bool is_first = true;
    for (Work work; scheduler.next(work); is_first = false) {
      if (is_first) {
        prefetch(scheduler, work);
        ptx::wait_for_previous_kernel();
        if (params_.starts_next_early) ptx::let_next_kernel_start();
      }
      if (work.x_route == Route::by_hand || work.w_route == Route::by_hand) {
        load_work<true>(scheduler, work);
      } else {
        load_work<false>(scheduler, work);
      }
    }

    ptx::wait_for_previous_kernel();  // A block without work has not waited yet.
    ptx::let_next_kernel_start();
    if (!is_my_turn()) return;
    shared_.empty[ring_.stage].wait(ring_.lap ^ 1);
    if (ptx::elect_one_lane()) {
      shared_.works[ring_.stage].chunks = kNoMoreWork;
      shared_.full[ring_.stage].arrive();
    }
  }

  __device__ StageLoad stage_load(const Scheduler& scheduler, const Work& work, int done) const {
    return {work,
            {scheduler.input(kX), scheduler.input(kW), scheduler.input(kW + Tile::kMatrices - 1)},
            Scheduler::weight_group(work),
            work.first_chunk + done,
            min(work.chunks - done, Tile::kChunks),
            params_.log_x_terms,
            params_.streams_weights,
            cluster_place<Tile>(params_),
            shared_.full[ring_.stage]};
  }

  template <bool kSomeByHand>
  __device__ __forceinline__ void load_work(const Scheduler& scheduler, const Work& work) {
    const bool loads_x = work.chunks > 0 && !(kSomeByHand && work.x_route == Route::by_hand);
    const bool loads_w = work.chunks > 0 && !(kSomeByHand && work.w_route == Route::by_hand);
#pragma unroll 1
    for (int done = 0; done < max(work.chunks, 1); done += Tile::kChunks, ring_.advance()) {
      if (!kSomeByHand && !is_my_turn()) continue;
      const StageLoad load = stage_load(scheduler, work, done);
      if (is_my_turn()) shared_.empty[ring_.stage].wait(ring_.lap ^ 1);
      if (kSomeByHand && work.chunks > 0) copy_by_hand(load);
      if (is_my_turn() && ptx::elect_one_lane()) {
        int bytes = 0;
        if (loads_w) bytes += Weights::load(shared_.w[ring_.stage], load);
        if (loads_x) bytes += Activations::load(shared_.x[ring_.stage], load);
        if (done == 0) shared_.works[ring_.stage] = work;
        load.full.arrive_expecting(bytes);
      }
      __syncwarp();
    }
  }

  __device__ __forceinline__ void copy_by_hand(const StageLoad& load) {
    ptx::sync_warpgroup(seat_.warpgroup);
    if (Operands::kAnyXRoute && load.work.x_route == Route::by_hand) {
      Activations::copy(shared_.x[ring_.stage], load, seat_);
    }
    if constexpr (Operands::kAnyWRoute) {
      if (load.work.w_route == Route::by_hand) Weights::copy(shared_.w[ring_.stage], load, seat_);
    }
    ptx::publish_to_async_proxy();
    ptx::sync_warpgroup(seat_.warpgroup);
  }

  /// The previous kernel may still be writing the weights, but L2 is coherent.
  __device__ __forceinline__ void prefetch(const Scheduler& scheduler, const Work& work) {
    const int done = seat_.warp * Tile::kChunks;
    if (done < min(work.chunks, params_.prefetch) && ptx::elect_one_lane()) {
      Weights::prefetch(stage_load(scheduler, work, done));
    }
    __syncwarp();
  }

  // ---- The consumers. They touch memory only after a stage is full, and so after the wait. ----

  __device__ __forceinline__ void consume() {
    ptx::warm_constants(params_, sizeof(params_.maps));
    const ClusterPlace place = cluster_place<Tile>(params_);
    if (seat_.lane > 0 && seat_.lane < place.size()) {
      peer_empty_ = shared_.empty[0].twin_in(place.rank ^ seat_.lane);
    }
    while (true) {
      shared_.full[ring_.stage].wait(ring_.lap);
      const Work work = shared_.works[ring_.stage].uniform();
      if (work.chunks == kNoMoreWork) return;
      const int first_feature = Tile::first_feature(seat_.warpgroup * Tile::kSlabs);
      const int tokens = first_feature < work.region.features ? work.region.tokens : 0;
      if (tokens == 0) {
        for_each_stage(
            work, [](const Stage<Tile>&, auto release) { release(); }, [] {});
        continue;
      }

      Epilogue epilogue(params_, work, seat_.afresh());
      Operands operands(params_, work, seat_.afresh());
      typename Tile::Accumulators accumulators = {};
      pin<Tile::kTokens>(accumulators);
      choose_body(work, tokens, [&]<class Body>(Body) {
        for_each_stage(
            work,
            [&](const Stage<Tile>& stage, auto release_previous) {
              operands.template multiply<Body>(accumulators, stage, release_previous);
            },
            [] { ptx::mma_wait<0>(); });
        pin<Body::kWidth>(accumulators);
      });
      typename Tile::Sums sums;
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
#pragma unroll
        for (int i = 0; i < Tile::kTokens / 2; ++i) {
          sums[slab][i] = __uint_as_float(accumulators[slab][i]);
        }
      }
      operands.finish(sums, work);

      const Handover partial_sums(params_, seat_.afresh());
      if (Scheduler::kCanSplit && work.helpers == kHelper) {
        partial_sums.send(sums, work);
        continue;
      }
      if (Scheduler::kCanSplit && work.helpers > 0) partial_sums.collect(sums, work);
      store(sums, work, epilogue);
      __syncwarp();
    }
  }

  __device__ __forceinline__ void store(typename Tile::Sums& sums, const Work& work,
                                        Epilogue& epilogue) {
    using Stored = typename Tile::Stored;
    Region region = work.region;
    if constexpr (Tile::kTrades) {
      trade_halves<Tile>(sums, shared_.staging, seat_.afresh());
      region.token += seat_.warpgroup * Stored::kTokens;
      region.tokens = min(region.tokens - seat_.warpgroup * Stored::kTokens, Stored::kTokens);
    }
    epilogue.widen_biases(params_);
    TileStore<Stored, Epilogue>(epilogue, Scheduler::output(params_, work), region,
                                shared_.staging[seat_.warpgroup], seat_.afresh())
        .store(reinterpret_cast<const typename Stored::Sums&>(sums));
  }

  /// A stage's wgmmas run on into the next stage, so `multiply` says when the one before is free.
  template <class Multiply, class Drain>
  __device__ __forceinline__ void for_each_stage(const Work& work, Multiply multiply, Drain drain) {
    int previous = ring_.stage;
    if (work.chunks == 0) ring_.advance();
#pragma unroll 1
    for (int done = 0; done < work.chunks; done += Tile::kChunks) {
      shared_.full[ring_.stage].wait(ring_.lap);
      multiply(Stage<Tile>{shared_.x[ring_.stage],
                           shared_.w[ring_.stage] + seat_.warpgroup * Tile::kSlabs,
                           Tile::kChunks == 1 ? 1 : min(work.chunks - done, Tile::kChunks)},
               [&] { release(previous, done > 0); });
      previous = ring_.stage;
      ring_.advance();
    }
    drain();
    release(previous, true);
  }

  /// Every thread arrives here. Other blocks of the cluster write this stage too, and hear from
  /// one lane of each warp.
  __device__ __forceinline__ void release(int stage, bool held) {
    shared_.empty[stage].arrive_if(held);
    if constexpr (Tile::kHasClusters) {
      __syncwarp();
      ptx::Barrier::arrive_at_twin_if(peer_empty_ + stage * sizeof(ptx::Barrier),
                                      held && peer_empty_ != 0);
    }
  }

  /// Runs the narrowest loop that covers the tokens. Transposed operands get fewer widths.
  template <class Run>
  static __device__ __forceinline__ void choose_body(const Work& work, int tokens, Run run) {
    const bool mn_major_x = work.x_route == Route::mn_major;
    const bool mn_major_w = work.w_route == Route::mn_major;
    if constexpr (Operands::kAnyXRoute && Tile::kTokens >= kSlabRows) {
      if (mn_major_x) {
        if constexpr (Operands::kAnyWRoute) {
          if (mn_major_w) return run(Body<Tile::kTokens, true, true>{});
        }
        return run(Body<Tile::kTokens, true, false>{});
      }
    }
    if constexpr (Operands::kAnyWRoute) {
      if (mn_major_w) return choose_width<64, 64, true>(tokens, run);
    }
    choose_width<Tile::kWidthStep == 32 ? 16 : 64, Tile::kWidthStep, false>(tokens, run);
  }

  template <int kWidth, int kStep, bool kMnMajorW, class Run>
  static __device__ __forceinline__ void choose_width(int tokens, Run run) {
    if constexpr (kWidth >= Tile::kTokens) {
      run(Body<Tile::kTokens, false, kMnMajorW>{});
    } else if (tokens <= kWidth) {
      run(Body<kWidth, false, kMnMajorW>{});
    } else {
      choose_width<(kWidth / kStep + 1) * kStep, kStep, kMnMajorW>(tokens, run);
    }
  }

  template <int kWidth>
  static __device__ __forceinline__ void pin(typename Tile::Accumulators& sums) {
#pragma unroll
    for (int i = 0; i < Tile::kSlabs * kWidth / 2; ++i) {
      ptx::pin(sums[i % Tile::kSlabs][i / Tile::kSlabs]);
    }
  }

  const GemmParams& params_;
  Shared& shared_;
  Seat seat_;
  RingPosition<Tile::kStages> ring_;
  std::uint32_t peer_empty_ = 0;  ///< The first "empty" barrier of the block that this lane tells.
};

template <class Tile, class Operands, class Scheduler, class Epilogue>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerSm)
    gemm(const __grid_constant__ GemmParams params) {
  using Loop = Mainloop<Tile, Operands, Scheduler, Epilogue>;
  extern __shared__ __align__(1024) std::byte memory[];
  Loop(params, *reinterpret_cast<typename Loop::Shared*>(memory)).run();
}

}  // namespace nybl::hopper

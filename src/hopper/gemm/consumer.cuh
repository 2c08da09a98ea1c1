// A warpgroup that multiplies the ring's stages and stores the result. It writes global memory
// only after a stage is full, and so after the producer has waited for the previous kernel.
#pragma once

#include <type_traits>

#include "hopper/gemm/cluster_sums.cuh"
#include "hopper/gemm/partial_sums.cuh"
#include "hopper/gemm/ring.cuh"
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

template <class Tile, class Operands, class Scheduler, class Epilogue>
class Consumer {
 public:
  __device__ Consumer(const GemmParams& params, Shared<Tile, Scheduler>& shared, Seat seat)
      : params_(params),
        shared_(shared),
        seat_(seat),
        ring_(shared, params),
        first_x_(ptx::uniform(ptx::tile_start(ring_.x()))),
        first_w_(ptx::uniform(ptx::tile_start(ring_.w() + Tile::slab_of(seat.warpgroup, 0)))) {}

  __device__ __forceinline__ void run() {
    ptx::warm_constants(params_, sizeof(params_.maps));
    const ClusterPlace place = cluster_place<Tile>(params_);
    if (seat_.lane > 0 && seat_.lane < place.size()) {
      peer_empty_ = shared_.empty[0].twin_in(place.rank ^ seat_.lane);
    }
    for (shared_.first_work.wait(0);; ring_.wait_until_full()) {
      const Work work = ring_.work().uniform();
      if (work.chunks == kNoMoreWork) return;
      const int first_feature = Tile::first_feature(Tile::slab_of(seat_.warpgroup, 0));
      if (first_feature >= work.region.features || work.region.tokens == 0) {
        ring_.wait_until_full();
        for_each_stage<false>(
            work, [](const Stage<Tile>&, auto release, auto) { release(); }, [] {});
        release();
      } else {
        compute(work);
      }
      if (work.is_last) return;
    }
  }

 private:
  using Stored = typename Tile::Stored;
  using Store = TileStore<Stored, Epilogue>;
  /// A lone consumer has the registers to keep its store's addresses through the K loop.
  static constexpr bool kPreparesStore = Tile::kStoresThroughRing;
  static constexpr bool kHasTransposedWeights =
      Operands::kAnyWRoute && Tile::kLayout.loads_transposed_w();
  /// These short rings wait on latency, so a stage should not stay until the next one arrives.
  static constexpr bool kReleasesEarly = Tile::kStoresThroughRing;
  static constexpr int kNoStage = kMaxStages;
  using Handover = std::conditional_t<Tile::kLayout.tags_sums, TaggedSums<Tile>, PartialSums<Tile>>;

  __device__ __forceinline__ void compute(const Work& work) {
    Epilogue epilogue(params_, work, seat_.afresh());
    Store tile_store;
    if (kPreparesStore) tile_store = prepare_store(work);
    typename Tile::Sums sums;
    multiply(sums, work);

    const Handover partial_sums(params_, seat_.afresh());
    if (Scheduler::kCanSplit && work.helpers == kHelper) {
      partial_sums.send(sums, work);
    } else {
      if (Scheduler::kCanSplit && work.helpers > 0) {
        partial_sums.collect(sums, work);
      } else if (splits_in_cluster<Tile>(params_)) {
        ClusterSums<Tile>(params_, seat_.afresh()).exchange(sums, work, ring_.first_x());
      }
      std::byte* staging = Tile::kStoresThroughRing ? ring_.w(held_)[0][0] : shared_.staging[0];
      if constexpr (Tile::kTrade != Trade::none) trade_halves<Tile>(sums, staging, seat_.afresh());
      if (Tile::kConsumers > 1) staging += seat_.warpgroup * Tile::kStagingBytes;
      if (!kPreparesStore) tile_store = prepare_store(work);
      epilogue.widen_biases(params_);
      tile_store.store(reinterpret_cast<const typename Stored::Sums&>(sums), epilogue, staging);
    }
    __syncwarp();
    if (Tile::kStoresThroughRing && !work.is_last) {
      ptx::publish_to_async_proxy();
      release();
    }
  }

  __device__ __forceinline__ void multiply(typename Tile::Sums& sums, const Work& work) {
    Operands operands(params_, work, seat_.afresh());
    typename Tile::Accumulators accumulators = {};
    pin<Tile::kTokens>(accumulators);
    const auto k_loop = [&]<class Body>(Body) {
      ring_.wait_until_full();
      if constexpr (Operands::kLooksAhead) operands.look_ahead(stage_at(ring_, work.chunks));
      for_each_stage<Operands::kLooksAhead>(
          work,
          [&](const Stage<Tile>& stage, auto release_previous, auto next) {
            operands.template multiply<Body>(accumulators, stage, release_previous, next);
          },
          [] { ptx::mma_wait<0>(); });
      pin<Body::kWidth>(accumulators);
    };
    if (work.chunks == 0) {
      ring_.wait_until_full();
      hold();
    } else {
      choose_body(work, k_loop);
    }
    if (!Tile::kStoresThroughRing) release();
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < Tile::kTokens / 2; ++i) {
        sums[slab][i] = __uint_as_float(accumulators[slab][i]);
      }
    }
    operands.finish(sums, work);
  }

  __device__ __forceinline__ Store prepare_store(const Work& work) const {
    Region region = work.region;
    if (splits_in_cluster<Tile>(params_)) {
      region = ClusterSums<Tile>(params_, seat_).share_of(region);
    }
    if constexpr (Tile::kTrade == Trade::between_consumers) {
      region.token += seat_.warpgroup * Stored::kTokens;
      region.tokens = min(region.tokens - seat_.warpgroup * Stored::kTokens, Stored::kTokens);
    }
    return Store(Scheduler::output(params_, work), region, seat_.afresh());
  }

  __device__ Stage<Tile> stage_at(const Ring<Tile, Scheduler>& ring, int chunks_left) const {
    return {ptx::describe_tile(first_x_ + ring.stage() * (ring.x_bytes() / 16)),
            ptx::describe_tile(first_w_ + ring.stage() * (sizeof(typename Tile::StageW) / 16)),
            ring.w() + Tile::slab_of(seat_.warpgroup, 0),
            Tile::kChunks == 1 ? 1 : min(chunks_left, Tile::kChunks)};
  }

  /// A stage's wgmmas run on into the next stage, so `step` says when the one before is free.
  /// If it looks ahead, it also waits for the next; the last stage is its own next. The first stage
  /// is full already, and the last stays held.
  template <bool kLooksAhead, class Step, class Drain>
  __device__ __forceinline__ void for_each_stage(const Work& work, Step step, Drain drain) {
    held_ = kNoStage;
#pragma unroll 1
    for (int left = work.chunks;;) {
      step(
          stage_at(ring_, left), [&] { release(); },
          [&] {
            const auto next = ring_.next_if(left > Tile::kChunks);
            next.wait_until_full();
            return stage_at(next, left - Tile::kChunks);
          });
      hold();
      if ((left -= Tile::kChunks) <= 0) break;
      if (kLooksAhead || (kReleasesEarly && ring_.is_full())) continue;
      if (kReleasesEarly) {
        drain();
        release();
        held_ = kNoStage;
      }
      ring_.wait_until_full();
    }
    drain();
  }

  __device__ __forceinline__ void hold() {
    held_ = ring_.stage();
    ring_.advance();
  }

  /// Every thread arrives here. Other blocks of the cluster write this stage too, and hear from
  /// one lane of each warp.
  __device__ __forceinline__ void release() {
    shared_.empty[held_].arrive_if(held_ != kNoStage);
    if constexpr (Tile::kHasClusters) {
      __syncwarp();
      ptx::Barrier::arrive_at_twin_if(peer_empty_ + held_ * sizeof(ptx::Barrier),
                                      peer_empty_ != 0 && held_ != kNoStage);
    }
  }

  /// Runs the narrowest loop that covers the tokens. Transposed operands get fewer widths.
  template <class Run>
  static __device__ __forceinline__ void choose_body(const Work& work, Run run) {
    const int tokens = work.region.tokens;
    const bool mn_major_x = work.x_route == Route::mn_major;
    const bool mn_major_w = work.w_route == Route::mn_major;
    if constexpr (Operands::kAnyXRoute && Tile::kLayout.loads_transposed_x()) {
      if (mn_major_x) {
        if constexpr (kHasTransposedWeights) {
          if (mn_major_w) return run(Body<Tile::kTokens, true, true>{});
        }
        return run(Body<Tile::kTokens, true, false>{});
      }
    }
    if constexpr (kHasTransposedWeights) {
      if (mn_major_w) return choose_width<std::min(64, Tile::kTokens), true>(tokens, run);
    }
    choose_width<Tile::kWidthStep, false>(tokens, run);
  }

  /// A binary search among the multiples of `kStep` above `kLow`.
  template <int kStep, bool kMnMajorW, int kLow = 0, int kHigh = Tile::kTokens, class Run>
  static __device__ __forceinline__ void choose_width(int tokens, Run run) {
    constexpr int kMiddle = (kLow + kHigh) / kStep / 2 * kStep;
    if constexpr (kHigh - kLow == kStep) {
      run(Body<kHigh, false, kMnMajorW>{});
    } else if (tokens <= kMiddle) {
      choose_width<kStep, kMnMajorW, kLow, kMiddle>(tokens, run);
    } else {
      choose_width<kStep, kMnMajorW, kMiddle, kHigh>(tokens, run);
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
  Shared<Tile, Scheduler>& shared_;
  Seat seat_;
  Ring<Tile, Scheduler> ring_;
  std::uint32_t first_x_;  ///< As `ptx::tile_start`: a descriptor is then one instruction away.
  std::uint32_t first_w_;
  int held_ = 0;                  ///< The stage that was multiplied last.
  std::uint32_t peer_empty_ = 0;  ///< The first "empty" barrier of the block that this lane tells.
};

}  // namespace nybl::hopper

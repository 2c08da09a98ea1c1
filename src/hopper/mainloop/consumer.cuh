// A warpgroup that multiplies the pipeline's stages and stores the result. It writes global memory
// only after a stage is full, and so after the producer has waited for whatever else uses it.
#pragma once

#include "hopper/epilogue/exchange.cuh"
#include "hopper/epilogue/store.cuh"
#include "hopper/mainloop/pipeline.cuh"
#include "hopper/mainloop/policies.cuh"
#include "hopper/scheduler/head_start.cuh"

namespace nybl::hopper {

template <class Tile, class Operands, class Scheduler, class Reduction, class Epilogue>
class Consumer {
 public:
  __device__ Consumer(const GemmParams& params, SharedStorage<Tile, Scheduler>& shared,
                      ThreadCoord coord)
      : params_(params),
        shared_(shared),
        coord_(coord),
        pipeline_(shared, params),
        first_x_(ptx::uniform(ptx::tile_start(pipeline_.x()))),
        first_w_(ptx::uniform(ptx::tile_start(pipeline_.w() + Tile::slab_of(coord.warpgroup, 0)))) {
  }

  __device__ __forceinline__ void run() {
    ptx::warm_constants(params_, offsetof(GemmParams, inputs));
    const ClusterPlace place = cluster_place<Tile>(params_);
    if (coord_.lane > 0 && coord_.lane < place.size()) {
      peer_empty_ = ptx::mapa(shared_.empty, place.rank ^ coord_.lane);
    }
    for (shared_.first_work.wait(0);; pipeline_.wait_until_full()) {
      const Work work = pipeline_.work().uniform();
      if (work.k_blocks == kNoMoreWork) break;
      const int first_feature = Tile::first_feature(Tile::slab_of(coord_.warpgroup, 0));
      if (first_feature >= work.bounds.features || work.bounds.tokens == 0) {
        skip_stages(work);
      } else {
        compute(work);
      }
      if (work.is_last) break;
      if (Tile::kMayGather && params_.gives_head_start && report_ == Report::none) {
        report_ = Report::owed;
      }
    }
    report_first_work();
    if (is_in_cluster()) wait_for_peers();
    Store::wait_for_staging();
  }

 private:
  using Stored = typename Tile::Stored;
  using Store = TileStore<Stored, Epilogue>;
  /// A lone consumer has the registers to keep its store's addresses through the K loop.
  static constexpr bool kPreparesStore = Tile::kStoresThroughStage;
  static constexpr bool kHasTransposedWeights =
      Operands::kAnyWPath && Tile::kLayout.loads_transposed_w();
  /// These short pipelines wait on latency, so a stage should not stay until the next one arrives.
  static constexpr bool kReleasesEarly = Tile::kStoresThroughStage;
  /// The way to the kernel's end is cold code, and costs a small dense layer 2%.
  static constexpr bool kExitsEarly = Tile::kStoresThroughStage;
  static constexpr int kNoStage = kMaxStages;

  enum class Report { none, owed, made };

  /// A K loop later, its stores have ended and need no wait.
  __device__ __forceinline__ void report_first_work() {
    if (report_ != Report::owed) [[likely]]
      return;
    HeadStart::report_stored(*params_.progress);
    report_ = Report::made;
  }

  __device__ bool is_in_cluster() const { return cluster_place<Tile>(params_).size() > 1; }

  /// To arrive at a barrier of a block that has ended is a fault, and the cluster's own barrier
  /// may overtake those arrivals.
  __device__ __forceinline__ void wait_for_peers() {
#pragma unroll 1
    for (int stage = 0; stage < params_.stages; ++stage) {
      pipeline_.wait_until_empty();
      pipeline_.advance();
    }
  }

  __device__ __forceinline__ void compute(const Work& work) {
    Epilogue epilogue(params_, work, coord_.afresh());
    Store tile_store;
    if (kPreparesStore) tile_store = prepare_store(work);
    const bool exits = kExitsEarly && work.is_last && !is_in_cluster() && !params_.gives_head_start;
    typename Tile::Accumulators acc;
    multiply(acc, work);
    report_first_work();

    if (Reduction::reduce(params_, work, coord_.afresh(), acc, pipeline_.first_x())) {
      std::byte* staging =
          Tile::kStoresThroughStage ? pipeline_.w(held_)[0][0] : pipeline_.staging(0);
      const int staging_bytes = pipeline_.staging_bytes();
      if constexpr (Tile::kExchange != Exchange::none) {
        Store::wait_for_staging();
        exchange_halves<Tile>(acc, staging, staging_bytes, coord_.afresh());
      }
      if (Tile::kConsumers > 1) staging += coord_.warpgroup * staging_bytes;
      if (!kPreparesStore) tile_store = prepare_store(work);
      auto& sums = reinterpret_cast<typename Stored::Accumulators&>(acc);
      epilogue.prepare();
      tile_store.store(sums, epilogue, work, staging, staging_bytes, [&] {
        if (!exits) return;
        outlive_cluster<Tile>(params_, false);
        ptx::exit();
      });
    }
    __syncwarp();
    if (Tile::kStoresThroughStage && (!work.is_last || is_in_cluster())) {
      ptx::fence_proxy_async();
      release();
    }
  }

  __device__ __forceinline__ void multiply(typename Tile::Accumulators& acc, const Work& work) {
    Operands operands(params_, work, coord_.afresh());
    typename Tile::AccumulatorBits bits = {};
    pin<Tile::kTokens>(bits);
    const auto k_loop = [&]<class Loop>(Loop) {
      pipeline_.wait_until_full();
      multiply_stages<Loop>(operands, bits, work.k_blocks);
      pin<Loop::kWidth>(bits);
    };
    if (work.k_blocks == 0) {
      pipeline_.wait_until_full();
      hold();
    } else {
      choose_k_loop(work, k_loop);
    }
    if (!Tile::kStoresThroughStage) release();
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < Tile::kTokens / 2; ++i) {
        acc[slab][i] = __uint_as_float(bits[slab][i]);
      }
    }
    operands.finish(acc, work);
  }

  __device__ __forceinline__ Store prepare_store(const Work& work) const {
    TileBounds bounds = Reduction::stored_part(params_, work, coord_);
    if constexpr (Tile::kExchange == Exchange::between_consumers) {
      const int first_token = Stored::first_token_of(coord_.warpgroup, 0);
      bounds.token += first_token;
      bounds.tokens = min(bounds.tokens - first_token, Stored::kTokens);
    }
    return Store(Scheduler::output(params_, work), bounds, coord_.afresh());
  }

  __device__ Stage<Tile> stage_at(const Pipeline<Tile, Scheduler>& pipeline,
                                  int k_blocks_left) const {
    return {ptx::describe_tile(first_x_ + pipeline.stage() * (pipeline.x_bytes() / 16)),
            ptx::describe_tile(first_w_ + pipeline.stage() * (sizeof(typename Tile::StageW) / 16)),
            pipeline.w() + Tile::slab_of(coord_.warpgroup, 0),
            Tile::kKBlocks == 1 ? 1 : min(k_blocks_left, Tile::kKBlocks)};
  }

  /// A stage's wgmmas run on into the next stage, so `operands` say when the one before is free.
  /// If they look ahead, they also wait for the next; the last stage is its own next. The first
  /// stage is full already, and the last stays held.
  template <class Loop>
  __device__ __forceinline__ void multiply_stages(Operands& operands,
                                                  typename Tile::AccumulatorBits& bits, int left) {
    const auto stage = [&] { return stage_at(pipeline_, left); };
    const auto release_previous = [&] { release(); };
    const auto wait_for_next = [&] {
      const auto next = pipeline_.next_if(left > Tile::kKBlocks);
      next.wait_until_full();
      return stage_at(next, left - Tile::kKBlocks);
    };
    const auto move_on = [&] {
      hold();
      if ((left -= Tile::kKBlocks) <= 0) return false;
      if (!Operands::kLooksAhead) {
        wait_for_stage();
        operands.look_at(stage());
      }
      return true;
    };
    const auto multiply_usual = [&] {
      operands.template multiply<Loop>(bits, stage(), release_previous, wait_for_next);
      return move_on();
    };
    held_ = kNoStage;
    operands.look_at(stage());
    if constexpr (Operands::kHasRareStages) {
#pragma unroll 1
      for (bool has_more = true; has_more;) {
        if (operands.is_rare(stage())) {
          operands.template multiply_rare<Loop>(bits, stage(), release_previous, wait_for_next);
          has_more = move_on();
          continue;
        }
        // In a loop of their own, usual stages take one branch and not three.
#pragma unroll 1
        do {
          has_more = multiply_usual();
        } while (has_more & !operands.is_rare(stage()));
      }
    } else {
#pragma unroll 1
      while (multiply_usual()) {
      }
    }
    ptx::wgmma_wait_group<0>();
  }

  __device__ __forceinline__ void wait_for_stage() {
    if constexpr (kReleasesEarly) {
      if (pipeline_.is_full()) return;
      ptx::wgmma_wait_group<0>();
      release();
      held_ = kNoStage;
    }
    pipeline_.wait_until_full();
  }

  /// For a consumer with no part in this work.
  __device__ __forceinline__ void skip_stages(const Work& work) {
    int left = work.k_blocks;
#pragma unroll 1
    do {
      pipeline_.wait_until_full();
      hold();
      release();
    } while ((left -= Tile::kKBlocks) > 0);
  }

  __device__ __forceinline__ void hold() {
    held_ = pipeline_.stage();
    pipeline_.advance();
  }

  /// Every thread arrives here. Other blocks of the cluster write this stage too, and hear from
  /// one lane of each warp.
  __device__ __forceinline__ void release() {
    shared_.empty[held_].arrive_if(held_ != kNoStage);
    if constexpr (Tile::kHasClusters) {
      __syncwarp();
      ptx::Mbarrier::arrive_remote_if(peer_empty_ + held_ * sizeof(ptx::Mbarrier),
                                      peer_empty_ != 0 && held_ != kNoStage);
    }
  }

  /// Runs the narrowest loop that covers the tokens. Transposed operands get fewer widths.
  template <class Run>
  static __device__ __forceinline__ void choose_k_loop(const Work& work, Run run) {
    const int tokens = work.bounds.tokens;
    const bool mn_major_x = work.x_path == LoadPath::mn_major;
    const bool mn_major_w = work.w_path == LoadPath::mn_major;
    if constexpr (Operands::kAnyXPath && Tile::kLayout.loads_transposed_x()) {
      if (mn_major_x) {
        if constexpr (kHasTransposedWeights) {
          if (mn_major_w) return run(KLoop<Tile::kTokens, true, true>{});
        }
        return run(KLoop<Tile::kTokens, true, false>{});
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
      run(KLoop<kHigh, false, kMnMajorW>{});
    } else if (tokens <= kMiddle) {
      choose_width<kStep, kMnMajorW, kLow, kMiddle>(tokens, run);
    } else {
      choose_width<kStep, kMnMajorW, kMiddle, kHigh>(tokens, run);
    }
  }

  template <int kWidth>
  static __device__ __forceinline__ void pin(typename Tile::AccumulatorBits& acc) {
#pragma unroll
    for (int i = 0; i < Tile::kSlabs * kWidth / 2; ++i) {
      ptx::pin(acc[i % Tile::kSlabs][i / Tile::kSlabs]);
    }
  }

  const GemmParams& params_;
  SharedStorage<Tile, Scheduler>& shared_;
  ThreadCoord coord_;
  Pipeline<Tile, Scheduler> pipeline_;
  std::uint32_t first_x_;  ///< As `ptx::tile_start`: a descriptor is then one instruction away.
  std::uint32_t first_w_;
  Report report_ = Report::none;
  int held_ = 0;                  ///< The stage that was multiplied last.
  std::uint32_t peer_empty_ = 0;  ///< The first "empty" barrier of the block that this lane tells.
};

}  // namespace nybl::hopper

// Where the producer and the consumers meet: a pipeline of stages in shared memory, each with a
// barrier that says "full" and one that says "empty".
#pragma once

#include "hopper/mainloop/work.cuh"
#include "hopper/ptx/copy.cuh"

namespace nybl::hopper {

/// The start of a block's shared memory. The consumers' staging areas follow, then all stages'
/// activations, and then their weights.
template <class Tile, class Scheduler>
struct alignas(1024) SharedStorage {
  typename Scheduler::SharedStorage scheduler;
  Work works[kMaxStages];  ///< A work travels with its first stage.
  ptx::Mbarrier full[kMaxStages];
  ptx::Mbarrier empty[kMaxStages + 1];  ///< A consumer that holds no stage points at the last.
  /// The first work is known before its stage is full, so the consumers can get ready meanwhile.
  ptx::Mbarrier first_work;
};

/// One thread's place in the pipeline.
template <class Tile, class Scheduler>
class Pipeline {
 public:
  using Memory = SharedStorage<Tile, Scheduler>;
  static constexpr int kLeastStaging = Tile::kStoresThroughStage ? 0 : Tile::kStagingBytes;
  static_assert(sizeof(Memory) + Tile::kConsumers * kLeastStaging == Tile::kLayout.fixed_bytes);

  __device__ Pipeline(Memory& shared, const GemmParams& params)
      : shared_(shared),
        staging_bytes_(Tile::kStoresByTma ? params.staging_bytes : kLeastStaging),
        stages_(params.stages),
        x_bytes_(Tile::kFitsStages ? params.stage_tokens * kKBlockBytes
                                   : sizeof(typename Tile::StageX)) {}

  __device__ int staging_bytes() const { return staging_bytes_; }
  __device__ std::byte* staging(int consumer) const {
    return reinterpret_cast<std::byte*>(&shared_ + 1) + consumer * staging_bytes_;
  }
  __device__ std::byte* first_x() const { return staging(Tile::kConsumers); }
  __device__ int stage() const { return stage_; }
  __device__ unsigned x_bytes() const { return x_bytes_; }
  __device__ Work& work() const { return shared_.works[stage_]; }
  __device__ ptx::Mbarrier& full() const { return shared_.full[stage_]; }
  __device__ typename Tile::StageX& x() const {
    return *reinterpret_cast<typename Tile::StageX*>(first_x() + stage_ * x_bytes_);
  }
  __device__ typename Tile::StageW& w() const { return w(stage_); }
  __device__ typename Tile::StageW& w(int stage) const {
    return reinterpret_cast<typename Tile::StageW*>(first_x() + stages_ * x_bytes_)[stage];
  }

  __device__ bool is_full() const { return full().test_wait(phase_); }
  __device__ void wait_until_full() const { full().wait(phase_); }
  __device__ void wait_until_empty() const { shared_.empty[stage_].wait(phase_ ^ 1); }

  /// The next place, or this one again.
  __device__ Pipeline next_if(bool moves) const {
    Pipeline next = *this;
    next.advance(moves);
    return next;
  }

  __device__ void advance(int step = 1) {
    if ((stage_ += step) == stages_) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

 private:
  Memory& shared_;
  int staging_bytes_;
  int stages_;
  int x_bytes_;
  int stage_ = 0;
  std::uint32_t phase_ = 0;  ///< Its parity is all that a barrier can tell.
};

/// Every thread's last step: a block's shared memory must outlive the other blocks' use of it.
template <class Tile>
__device__ __forceinline__ void outlive_cluster(const GemmParams& params, bool multicasts) {
  if (multicasts || splits_in_cluster<Tile>(params)) ptx::barrier_cluster();
}

}  // namespace nybl::hopper

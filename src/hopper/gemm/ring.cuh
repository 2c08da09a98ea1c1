// Where the producer and the consumers meet: a ring of stages in shared memory, each with a
// barrier that says "full" and one that says "empty".
#pragma once

#include "hopper/gemm/work.cuh"
#include "hopper/ptx/copy.cuh"

namespace nybl::hopper {

/// The start of a block's shared memory. All stages' activations follow, and then their weights.
template <class Tile, class Scheduler>
struct alignas(1024) Shared {
  std::byte staging[Tile::kConsumers][Tile::kStoresThroughRing ? 16 : Tile::kStagingBytes];
  typename Scheduler::Shared scheduler;
  Work works[kMaxStages];  ///< A work travels with its first stage.
  ptx::Barrier full[kMaxStages];
  ptx::Barrier empty[kMaxStages + 1];  ///< A consumer that holds no stage points at the last.
  /// The first work is known before its stage is full, so the consumers can get ready meanwhile.
  ptx::Barrier first_work;
};

/// One thread's place in the ring.
template <class Tile, class Scheduler>
class Ring {
 public:
  using Memory = Shared<Tile, Scheduler>;
  static_assert(sizeof(Memory) == Tile::kLayout.fixed_bytes);

  __device__ Ring(Memory& shared, const GemmParams& params)
      : shared_(shared),
        stages_(params.stages),
        x_bytes_(Tile::kFitsStages ? params.stage_tokens * kChunkBytes
                                   : sizeof(typename Tile::StageX)) {}

  __device__ std::byte* first_x() const { return reinterpret_cast<std::byte*>(&shared_ + 1); }
  __device__ int stage() const { return stage_; }
  __device__ unsigned x_bytes() const { return x_bytes_; }
  __device__ Work& work() const { return shared_.works[stage_]; }
  __device__ ptx::Barrier& full() const { return shared_.full[stage_]; }
  __device__ typename Tile::StageX& x() const {
    return *reinterpret_cast<typename Tile::StageX*>(first_x() + stage_ * x_bytes_);
  }
  __device__ typename Tile::StageW& w() const { return w(stage_); }
  __device__ typename Tile::StageW& w(int stage) const {
    return reinterpret_cast<typename Tile::StageW*>(first_x() + stages_ * x_bytes_)[stage];
  }

  __device__ bool is_full() const { return full().has_ended(lap_); }
  __device__ void wait_until_full() const { full().wait(lap_); }
  __device__ void wait_until_empty() const { shared_.empty[stage_].wait(lap_ ^ 1); }

  /// The next place, or this one again.
  __device__ Ring next_if(bool moves) const {
    Ring next = *this;
    next.advance(moves);
    return next;
  }

  __device__ void advance(int step = 1) {
    if ((stage_ += step) == stages_) {
      stage_ = 0;
      lap_ ^= 1;
    }
  }

 private:
  Memory& shared_;
  int stages_;
  int x_bytes_;
  int stage_ = 0;
  std::uint32_t lap_ = 0;  ///< Its parity is all that a barrier can tell.
};

}  // namespace nybl::hopper

// The stages that one warp of the producer fills for one consumer.
#pragma once

#include "hopper/fused/ring.h"
#include "hopper/fused/walk.cuh"

namespace nybl::hopper {

/// Some k-blocks of a product. Its first also has the row factors, after the tiles.
struct WeightStage {
  int k_block;
  int k_blocks;
  int offset;  ///< In the ring.
  std::byte* tiles;
  int bytes;  ///< Of the tiles.
  bool has_factors;
  StageBarriers& barriers;
};

/// One thread's place in the pipeline.
template <class Tile>
class WeightPipeline {
 public:
  __device__ WeightPipeline(FusedStorage& shared, const FusedMemory& memory, int consumer)
      : barriers_(shared.barriers[consumer]),
        start_(shared.ring(memory, consumer)),
        ring_(memory.ring_bytes) {}

  template <class Visit>
  __device__ __forceinline__ void for_each_stage(const SlabProduct& product, int tile_bytes,
                                                 Visit visit) {
    const int step = Tile::kIsPacked ? Tile::kDeepest : product.step;
#pragma unroll 1
    for (int k_block = product.begin; k_block < product.end; k_block += step, ++count_) {
      const int k_blocks = Tile::kIsPacked ? min(product.end - k_block, step) : 1;
      const bool has_factors = Tile::kHasFactors && k_block == product.begin;
      const int bytes = k_blocks * tile_bytes;
      // A decoder may read as far as its format's largest tile would reach.
      const int offset =
          ring_.take(bytes + Tile::kSlabBytes - tile_bytes + (has_factors ? kFactorBytes : 0));
      visit(WeightStage{k_block, k_blocks, offset, start_ + offset, bytes, has_factors,
                        barriers_[count_ % kRingStages]});
    }
  }

  __device__ void wait_until_full(const WeightStage& stage) const {
    stage.barriers.full.wait(count_ / kRingStages % 2);
  }

  /// Until the stage has its room and its barriers to itself. Lane i remembers barrier i's stage.
  __device__ __forceinline__ void wait_until_empty(const WeightStage& stage, unsigned lane) {
#pragma unroll 1
    for (; freed_ != count_; ++freed_) {
      const unsigned oldest = __shfl_sync(ptx::kAllLanes, mark_, freed_ % kRingStages);
      const bool is_in_the_way = count_ - freed_ == kRingStages || ring_.has_reached(oldest);
      if (!__any_sync(ptx::kAllLanes, is_in_the_way)) break;
      barriers_[freed_ % kRingStages].empty.wait(freed_ / kRingStages % 2);
    }
    if (lane == count_ % kRingStages) mark_ = ring_.mark(stage.offset);
  }

 private:
  StageBarriers* barriers_;
  std::byte* start_;
  StageRing ring_;
  unsigned count_ = 0;  ///< Of the stages before this one,
  unsigned freed_ = 0;  ///< and of those that the producer knows to be free.
  unsigned mark_ = 0;
};

}  // namespace nybl::hopper

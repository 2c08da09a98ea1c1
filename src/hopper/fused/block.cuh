// What the producer and the consumers of a fused layer share: memory, and the order of the work.
#pragma once

#include "hopper/fused/params.h"
#include "hopper/fused/ring.h"
#include "hopper/mainloop/work.cuh"

namespace nybl::hopper {

/// What the operand policies see: one slab, on a share of an SM.
template <OperandKind kTileKind>
struct FusedTile {
  static constexpr OperandKind kKind = kTileKind;
  static constexpr bool kIsPacked = is_packed(kKind);
  static constexpr int kTokens = kGroupTokens;
  static constexpr int kConsumers = kFusedConsumers;
  static constexpr int kSlabs = 1;
  static constexpr int kDeepest = deepest_stage(kKind);
  /// A run may start in the middle of an FP8 block, whose scale would then change within a pair.
  static constexpr int kKBlocks = kKind == OperandKind::w8a16 ? 1 : kDeepest;
  static constexpr bool kDrainsStages = true;
  static constexpr int kSlabBytes = traits_of(kKind).slab_bytes;
  static constexpr int kBlocksPerSm = 2;
  static constexpr bool kHasFactors = has_row_factors(kKind);

  using AccumulatorBits = std::uint32_t[1][kTokens / 2];
  using Accumulators = float[1][kTokens / 2];

  static __device__ int tile_bytes(const FusedMatrix& matrix) {
    return is_int4(kKind) ? matrix.int4.tile_bytes : kSlabBytes;
  }
};

/// Which of a group's tokens a thread's sum `i` is for.
__device__ __forceinline__ int token_of_sum(int i, int lane) {
  return i / 4 * 8 + lane % 4 * 2 + i % 2;
}

struct alignas(16) Group {
  int rows[kGroupTokens];  ///< Of partial sums. While the pairs are sorted, their indices.
  int tokens[kGroupTokens];
  float weights[kGroupTokens];
  int expert;
  int size;
};

struct StageBarriers {
  ptx::Mbarrier full;
  ptx::Mbarrier empty;
};

/// The start of a block's shared memory. `FusedMemory` has the rest.
struct alignas(1024) FusedStorage {
  /// For each token that this block owns, every block's and every consumer's sums of a slice.
  float2 sums[kGroupTokens + 2][kFusedConsumers][kSlabRows / 2];
  Group groups[kMostRuns];  ///< From the worker's first on.
  StageBarriers barriers[kFusedConsumers][kRingStages];
  ptx::Mbarrier x_arrived;
  ptx::Mbarrier sums_arrived;
  ptx::Mbarrier h_arrived;

  /// The k-blocks of x, and then the slices of h.
  __device__ std::byte* tile(int index) {
    return reinterpret_cast<std::byte*>(this + 1) + index * kGroupTileBytes;
  }
  __device__ std::byte* ring(const FusedMemory& memory, int consumer) {
    return reinterpret_cast<std::byte*>(this) + memory.ring(consumer);
  }
};

static_assert(sizeof(FusedStorage) == kFusedFixedBytes);

/// One consumer's product of a slab.
struct SlabProduct {
  int matrix;
  int slab;
  int begin;  ///< Its first stage's first k-block,
  int end;    ///< and the end of its last's.
  int step;   ///< From stage to stage.

  __device__ bool is_down() const { return matrix == kDownMatrix; }
};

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

/// A place in the pipeline from one warp of the producer to one consumer.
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

/// The blocks of a cluster divide D: they have a part of gate's and up's K, and of down's rows.
template <class Tile>
class RunWalk {
 public:
  __device__ RunWalk(const FusedParams& params, int consumer) : consumer_(consumer) {
    const unsigned all = core::ceil_div<unsigned>(params.d, kSlabRows);
    const unsigned rank = __clusterRelativeBlockRank();
    begin_ = ptx::uniform(all * rank / params.cluster);
    end_ = ptx::uniform(all * (rank + 1) / params.cluster);
  }

  /// This block's part of D, in 64s.
  __device__ int begin() const { return begin_; }
  __device__ int end() const { return end_; }

  /// Calls `visit` with the run's products in order. Two consumers have gate and two have up, each
  /// for half of K. Then each has every fourth slab of down.
  template <class Visit>
  __device__ __forceinline__ void for_each_product(Run run, Visit visit) const {
    const int end = run.first_slice + run.slices;
    SlabProduct product = first_product(run);
#pragma unroll 1
    do {
      visit(product);
      if (product.is_down()) {
        product.slab += kFusedConsumers;
      } else if (++product.slab == end) {
        product = {kDownMatrix, begin_ + consumer_, run.first_slice, end, Tile::kDeepest};
      }
    } while (!product.is_down() || product.slab < end_);
  }

 private:
  /// Packed tiles are contiguous along K. Other k-blocks are dealt in turn, so that DRAM sees a
  /// row's neighbouring lines asked for together.
  __device__ SlabProduct first_product(Run run) const {
    const int matrix = consumer_ % 2, half = consumer_ / 2, middle = (begin_ + end_ + 1) >> 1;
    if (!Tile::kIsPacked) return {matrix, run.first_slice, begin_ + half, end_, 2};
    return {matrix, run.first_slice, half == 0 ? begin_ : middle, half == 0 ? middle : end_,
            Tile::kDeepest};
  }

  int consumer_;
  int begin_;
  int end_;
};

}  // namespace nybl::hopper

// What the producer and the consumers of a fused layer share: memory, and the order of the work.
#pragma once

#include "hopper/fused/params.h"
#include "hopper/mainloop/work.cuh"

namespace nybl::hopper {

/// What the operand policies see: one slab, on a share of an SM.
template <OperandKind kTileKind>
struct FusedTile {
  static constexpr OperandKind kKind = kTileKind;
  static constexpr FusedStage kStage{kKind};
  static constexpr bool kIsPacked = is_packed(kKind);
  static constexpr int kTokens = kGroupTokens;
  static constexpr int kSlabs = 1;
  /// A run may start in the middle of an FP8 block, whose scale would then change within a pair.
  static constexpr int kKBlocks = kKind == OperandKind::w8a16 ? 1 : kStage.k_blocks;
  static constexpr bool kDrainsStages = true;
  static constexpr int kSlabBytes = kStage.slab_bytes;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kDepth = kStage.k_blocks;
  static constexpr int kStageBytes = kStage.bytes();
  static constexpr int kFirstWeights = kStage.weights(0);
  static constexpr int kFirstFactors = kStage.factors(0);
  static constexpr bool kHasFactors = kStage.has_factors;

  using AccumulatorBits = std::uint32_t[1][kTokens / 2];
  using Accumulators = float[1][kTokens / 2];

  static __device__ int weights_of(int consumer) {
    return kFirstWeights + consumer * kDepth * kSlabBytes;
  }
  static __device__ int factors_of(int consumer) {
    return kFirstFactors + consumer * kSlabRows * sizeof(float);
  }
  static __device__ int tile_bytes(const FusedMatrix& matrix) {
    return is_int4(kKind) ? matrix.int4.tile_bytes : kSlabBytes;
  }
};

/// Which of a group's tokens a thread's sum `i` is for.
__device__ __forceinline__ int token_of_sum(int i, int lane) {
  return i / 4 * 8 + lane % 4 * 2 + i % 2;
}

struct Group {
  int expert;
  int size;
  int pairs[kGroupTokens];
  int tokens[kGroupTokens];
  float weights[kGroupTokens];
};

/// The start of a block's shared memory. A run's h follows, and then the stages.
struct alignas(1024) FusedStorage {
  /// For each token that this block owns, every block's and every consumer's sums of a slice.
  float2 sums[kGroupTokens + 2][kFusedConsumers][kSlabRows / 2];
  Group groups[kMostRuns];  ///< From the worker's first on.
  ptx::Mbarrier full[kMaxStages];
  ptx::Mbarrier empty[kMaxStages];
  ptx::Mbarrier sums_arrived;
  ptx::Mbarrier h_arrived;

  __device__ std::byte* hidden(int slice) {
    return reinterpret_cast<std::byte*>(this + 1) + slice * kGroupTileBytes;
  }
};

static_assert(sizeof(FusedStorage) == kFusedFixedBytes);

/// One thread's place in the pipeline.
template <class Tile>
class FusedPipeline {
 public:
  __device__ FusedPipeline(FusedStorage& shared, const FusedParams& params)
      : shared_(shared), first_(shared.hidden(params.hidden_slices)), stages_(params.stages) {}

  __device__ std::byte* stage() const { return first_ + stage_ * Tile::kStageBytes; }
  __device__ ptx::Mbarrier& full() const { return shared_.full[stage_]; }
  __device__ ptx::Mbarrier& empty() const { return shared_.empty[stage_]; }
  __device__ void wait_until_full() const { full().wait(phase_); }
  __device__ void wait_until_empty() const { empty().wait(phase_ ^ 1); }

  __device__ void advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

 private:
  FusedStorage& shared_;
  std::byte* first_;
  int stages_;
  int stage_ = 0;
  std::uint32_t phase_ = 0;
};

/// One consumer's product of a slab. All four take the same number of stages.
struct SlabProduct {
  int matrix;
  int slab;
  int begin;   ///< The first stage's first k-block,
  int end;     ///< and the end of the last's.
  int step;    ///< The k-blocks of a stage,
  int offset;  ///< and where this consumer's start among them. At or past `end` it has none.

  __device__ bool is_down() const { return matrix == kDownMatrix; }
};

/// The blocks of a cluster divide D: they have a part of gate's and up's K, and of down's rows.
template <class Tile>
class RunWalk {
 public:
  __device__ RunWalk(const FusedParams& params, int consumer) : consumer_(consumer) {
    const unsigned all = core::ceil_div<unsigned>(params.d, kSlabRows);
    const unsigned rank = __clusterRelativeBlockRank();
    begin_ = all * rank / params.cluster;
    end_ = all * (rank + 1) / params.cluster;
  }

  /// Calls `visit` with the run's products in order. Two consumers have gate and two have up, each
  /// for every other part of K. Then each has every fourth slab of down.
  template <class Visit>
  __device__ __forceinline__ void for_each_product(Run run, Visit visit) const {
    const int end = run.first_slice + run.slices;
    const int products = run.slices + core::ceil_div<unsigned>(end_ - begin_, kFusedConsumers);
#pragma unroll 1
    for (int i = 0; i < products; ++i) {
      const int slab = begin_ + (i - run.slices) * kFusedConsumers + consumer_;
      visit(i < run.slices ? SlabProduct{consumer_ % 2, run.first_slice + i, begin_, end_,
                                         2 * Tile::kDepth, consumer_ / 2 * Tile::kDepth}
                           : SlabProduct{kDownMatrix, slab, run.first_slice, end, Tile::kDepth,
                                         slab < end_ ? 0 : end});
    }
  }

 private:
  int consumer_;
  int begin_;
  int end_;
};

}  // namespace nybl::hopper

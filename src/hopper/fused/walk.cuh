// The order of a run's products, which the producer and the consumers follow alike.
#pragma once

#include "hopper/fused/block.cuh"

namespace nybl::hopper {

/// One consumer's product of a slab.
struct SlabProduct {
  int matrix;
  int slab;
  int begin;  ///< Its first stage's first k-block,
  int end;    ///< and the end of its last's.
  int step;   ///< From stage to stage.

  __device__ bool is_down() const { return matrix == kDownMatrix; }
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

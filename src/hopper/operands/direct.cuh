// BF16 or FP16 on both sides: the tensor cores read both straight from the stage.
#pragma once

#include "hopper/operands/swizzled_loader.cuh"

namespace nybl::hopper {

/// Starts a stage's wgmmas, and waits for those of the stage before.
template <ptx::MmaType kType, class Loop, class Tile>
__device__ __forceinline__ void multiply_from_shared(typename Tile::AccumulatorBits& acc,
                                                     const Stage<Tile>& stage) {
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4 * Tile::kKBlocks; ++i) {
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      ptx::Wgmma<Loop::kWidth>::template from_shared<kType, Loop::kMnMajorW, Loop::kMnMajorX>(
          acc[slab], ptx::advance_k<Loop::kMnMajorW>(stage.w_tile(slab, i / 4), i % 4),
          ptx::advance_k<Loop::kMnMajorX>(stage.x_tile(i / 4), i % 4));
    }
  }
  ptx::wgmma_commit_group();
  ptx::wgmma_wait_group<1>();
}

template <class Tile, ptx::MmaType kType>
class DirectOperands : public OperandDefaults {
 public:
  using Activations = SwizzledActivations<Tile, 64>;
  using Weights = SwizzledWeights<Tile, 64>;
  static constexpr bool kMapsWeights = true;
  static constexpr bool kAnyXPath = true;
  static constexpr bool kAnyWPath = true;

  __device__ DirectOperands(const GemmParams&, const Work&, ThreadCoord) {}
  __device__ DirectOperands(const Int4Layout&, ThreadCoord) {}

  template <class Loop, class Release, class Next>
  __device__ __forceinline__ void multiply(typename Tile::AccumulatorBits& acc,
                                           const Stage<Tile>& stage, Release release_previous,
                                           Next) {
    multiply_from_shared<kType, Loop>(acc, stage);
    release_previous();
  }

  __device__ void finish(typename Tile::Accumulators&, const Work&) {}
};

}  // namespace nybl::hopper

// BF16 or FP16 on both sides: the tensor cores read both straight from the stage.
#pragma once

#include "hopper/gemm/stage_loader.cuh"

namespace nybl::hopper {

/// Starts a stage's wgmmas, and waits for those of the stage before.
template <ptx::MmaType kType, class Body, class Tile>
__device__ __forceinline__ void multiply_from_shared(typename Tile::Accumulators& sums,
                                                     const Stage<Tile>& stage) {
  ptx::mma_fence();
#pragma unroll
  for (int i = 0; i < 4 * Tile::kChunks; ++i) {
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      ptx::Mma<Body::kWidth>::template from_shared<kType, Body::kMnMajorW, Body::kMnMajorX>(
          sums[slab], ptx::advance_k<Body::kMnMajorW>(stage.w_tile(slab, i / 4), i % 4),
          ptx::advance_k<Body::kMnMajorX>(stage.x_tile(i / 4), i % 4));
    }
  }
  ptx::mma_commit();
  ptx::mma_wait<1>();
}

template <class Tile, ptx::MmaType kType>
class Operands16Bit {
 public:
  using Activations = SwizzledActivations<Tile, 64>;
  using Weights = SwizzledWeights<Tile, 64>;
  static constexpr bool kMapsWeights = true;
  static constexpr bool kLooksAhead = false;
  static constexpr bool kAnyXRoute = true;
  static constexpr bool kAnyWRoute = true;

  __device__ Operands16Bit(const GemmParams&, const Work&, Seat) {}

  template <class Body, class Release, class Next>
  __device__ __forceinline__ void multiply(typename Tile::Accumulators& sums,
                                           const Stage<Tile>& stage, Release release_previous,
                                           Next) {
    multiply_from_shared<kType, Body>(sums, stage);
    release_previous();
  }

  __device__ void finish(typename Tile::Sums&, const Work&) {}
};

}  // namespace nybl::hopper

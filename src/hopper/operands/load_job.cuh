#pragma once

#include "hopper/mainloop/work.cuh"
#include "hopper/ptx/copy.cuh"

namespace nybl::hopper {

/// What one warp loads for a work. An operand's two warps take every other box.
struct LoadJob {
  const GemmParams& params;
  const Work& work;
  Input x;
  Input w;  ///< The matrix that holds this warp's slabs.
  int weight_group;
  ClusterPlace place;
  int half;
  int lane;

  /// How many of the first `boxes` are this warp's.
  __device__ int own(int boxes) const { return work.k_blocks == 0 ? 0 : (boxes + 1 - half) >> 1; }

  template <class Tile>
  __device__ int own_slabs() const {
    return own((work.bounds.features + kSlabRows - 1) / kSlabRows * Tile::kMatrices);
  }

  __device__ std::uint64_t weight_policy() const {
    return params.streams_weights ? ptx::kEvictFirst : ptx::kEvictNormal;
  }
};

}  // namespace nybl::hopper

#pragma once

#include "hopper/mainloop/work.cuh"
#include "hopper/ptx/copy.cuh"

namespace nybl::hopper {

/// What a loader's loop would have to test in every stage. By default there is nothing.
struct LoadOptions {
  ClusterPlace place{};
  LoadPath x_path = LoadPath::k_major;
  LoadPath w_path = LoadPath::k_major;
  int log_x_terms = 0;
  int last_x_box_rows = 0;

  __device__ bool are_default() const {
    return place.size() == 1 && x_path == LoadPath::k_major && w_path == LoadPath::k_major &&
           log_x_terms == 0 && last_x_box_rows == 0;
  }
};

/// What one warp loads for a work. An operand's two warps take every other box.
struct LoadJob {
  const GemmParams& params;
  const Work& work;
  Input x;
  Input w;  ///< The matrix that holds this warp's slabs.
  int weight_group;
  LoadOptions options;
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

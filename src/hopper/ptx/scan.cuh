// Sums across a warp and a block.
#pragma once

#include "hopper/ptx/sync.cuh"

namespace nybl::hopper {

__device__ __forceinline__ float warp_sum(float value) {
  for (int distance = 16; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(ptx::kAllLanes, value, distance);
  }
  return value;
}

/// Each lane gets the sum over all lanes up to its own.
template <class T>
__device__ __forceinline__ T warp_scan(T value, int lane) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T below = __shfl_up_sync(ptx::kAllLanes, value, distance);
    if (lane >= distance) value += below;
  }
  return value;
}

struct BlockScan {
  int before;  ///< The sum over all earlier threads.
  int total;
};

/// The whole block calls this, and meets once within it.
__device__ __forceinline__ BlockScan block_scan(int value, int (&warp_totals)[32]) {
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const int in_warp = warp_scan(value, lane);
  if (lane == 31) warp_totals[warp] = in_warp;
  __syncthreads();
  const int total = lane < blockDim.x / 32 ? warp_totals[lane] : 0;
  return {__reduce_add_sync(ptx::kAllLanes, lane < warp ? total : 0) + in_warp - value,
          __reduce_add_sync(ptx::kAllLanes, total)};
}

}  // namespace nybl::hopper

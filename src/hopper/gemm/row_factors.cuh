// An 8-bit operand leaves out one factor for each row (see convert/fold.cu).
#pragma once

#include "hopper/gemm/work.cuh"

namespace nybl::hopper {

/// The factor of this thread's first or second row in one of its slabs.
template <class Tile>
__device__ __forceinline__ float weight_factor(const GemmParams& params, const Work& work,
                                               Seat seat, int slab, int half) {
  const int among_all = Tile::slab_of(seat.warpgroup, slab);
  const int row = Tile::first_feature(among_all) + seat.row() + 8 * half;
  return params.w_factors[Tile::matrix(Tile::kTrade != Trade::none ? among_all : slab)]
                         [std::int64_t{work.group} * params.n + work.region.feature +
                          min(row, work.region.features - 1)];
}

/// Sets each sum to `value(slab, i)` times its two factors.
template <class Tile, class Value>
__device__ __forceinline__ void apply_factors(typename Tile::Sums& sums, const GemmParams& params,
                                              const Work& work, Seat seat,
                                              const float (&w_factors)[Tile::kSlabs][2],
                                              Value value) {
  // Each lane fetches one token in 32, and the lanes then trade: that takes far fewer registers.
  float x_factors[Tile::kTokens / 32];
#pragma unroll
  for (int step = 0; step < Tile::kTokens / 32; ++step) {
    x_factors[step] =
        params.x_factors[work.region.token + min(32 * step + seat.lane, work.region.tokens - 1)];
  }
#pragma unroll
  for (int i = 0; i < Tile::kTokens / 2; ++i) {
    const int token = i / 4 * 8 + i % 2;
    const float x_factor =
        __shfl_sync(ptx::kAllLanes, x_factors[token / 32], token % 32 + seat.lane % 4 * 2);
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      sums[slab][i] = value(slab, i) * w_factors[slab][i / 2 % 2] * x_factor;
    }
  }
}

}  // namespace nybl::hopper

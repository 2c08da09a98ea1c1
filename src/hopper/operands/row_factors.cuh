// An operand may leave out one factor for each row (see convert/fold.cu and scaled_layout.h).
#pragma once

#include "hopper/mainloop/work.cuh"

namespace nybl::hopper {

/// Where the factor of this thread's first or second row in one of its slabs is.
template <class Tile>
__device__ __forceinline__ const float& weight_factor(const GemmParams& params, const Work& work,
                                                      ThreadCoord coord, int slab, int half) {
  constexpr bool kIsInPackedRun = !is_8_bit(Tile::kKind);
  const std::int64_t each_group =
      kIsInPackedRun ? params.inputs[kW].group_stride / std::int64_t{sizeof(float)} : params.n;
  const int among_all = Tile::slab_of(coord.warpgroup, slab);
  const int row = Tile::first_feature(among_all) + coord.row() + 8 * half;
  return params.w_factors[Tile::matrix(Tile::kExchange != Exchange::none ? among_all : slab)]
                         [std::int64_t{work.group} * each_group + work.bounds.feature +
                          min(row, work.bounds.features - 1)];
}

/// Sets each sum to `value(slab, i)` times its two factors.
template <class Tile, class Value>
__device__ __forceinline__ void apply_factors(typename Tile::Accumulators& acc,
                                              const GemmParams& params, const Work& work,
                                              ThreadCoord coord,
                                              const float (&w_factors)[Tile::kSlabs][2],
                                              Value value) {
  // Each lane fetches one token in 32, and the lanes then exchange: that takes far fewer registers.
  float x_factors[Tile::kTokens / 32];
#pragma unroll
  for (int step = 0; step < Tile::kTokens / 32; ++step) {
    x_factors[step] =
        params.x_factors[work.bounds.token + min(32 * step + coord.lane, work.bounds.tokens - 1)];
  }
#pragma unroll
  for (int i = 0; i < Tile::kTokens / 2; ++i) {
    const int token = i / 4 * 8 + i % 2;
    const float x_factor =
        __shfl_sync(ptx::kAllLanes, x_factors[token / 32], token % 32 + coord.lane % 4 * 2);
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      acc[slab][i] = value(slab, i) * w_factors[slab][i / 2 % 2] * x_factor;
    }
  }
}

}  // namespace nybl::hopper

// An operand may leave out one factor for each row (see convert/fold.cu and scaled_layout.h).
#pragma once

#include "hopper/mainloop/work.cuh"

namespace nybl::hopper {

/// Where the factor of this thread's first or second row in one of its slabs is.
template <class Tile>
__device__ __forceinline__ const float& weight_factor(const GemmParams& params, const Work& work,
                                                      ThreadCoord coord, int slab, int half) {
  constexpr bool kIsInPackedRun = is_packed(Tile::kKind);
  const std::int64_t each_group =
      kIsInPackedRun ? params.inputs[kW].group_stride / std::int64_t{sizeof(float)} : params.n;
  const int among_all = Tile::slab_of(coord.warpgroup, slab);
  const int row = Tile::first_feature(among_all) + coord.row() + 8 * half;
  return params.w_factors[Tile::matrix(Tile::kExchange != Exchange::none ? among_all : slab)]
                         [std::int64_t{work.group} * each_group + work.bounds.feature +
                          min(row, work.bounds.features - 1)];
}

/// The factors of a tile's tokens. Each lane holds one in 32, and lends it out.
template <class Tile>
class TokenFactors {
 public:
  __device__ __forceinline__ void load(const GemmParams& params, const Work& work,
                                       ThreadCoord coord) {
#pragma unroll
    for (int step = 0; step < Tile::kTokens / 32; ++step) {
      of_lane_[step] = params.x_factors[work.bounds.token + min(32 * step + lent_token(coord.lane),
                                                                work.bounds.tokens - 1)];
    }
  }

  /// Sets each sum of the first `tokens` to `value(slab, i)` times its two factors.
  template <class Value>
  __device__ __forceinline__ void apply(typename Tile::Accumulators& acc,
                                        const float (&w_factors)[Tile::kSlabs][2], int tokens,
                                        Value value) const {
#pragma unroll
    for (int i = 0; i < Tile::kTokens / 2; ++i) {
      if (i > 0 && i % 32 == 0 && 2 * i >= tokens) break;
      const float x_factor = lent_value(of_lane_[i / 16], i % 16);
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        acc[slab][i] = value(slab, i) * w_factors[slab][i / 2 % 2] * x_factor;
      }
    }
  }

 private:
  float of_lane_[Tile::kTokens / 32] = {};
};

/// Multiplies a slab's sums between wgmmas. None of its own may be in flight.
template <int kWidth, int kCount>
__device__ __forceinline__ void scale_sums(std::uint32_t (&acc)[kCount], float ratio) {
#pragma unroll
  for (int i = 0; i < kWidth / 2; ++i) {
    ptx::pin(acc[i]);
    acc[i] = __float_as_uint(__uint_as_float(acc[i]) * ratio);
    ptx::pin(acc[i]);
  }
}

}  // namespace nybl::hopper

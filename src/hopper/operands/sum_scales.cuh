// The parts of weights' scales that a decoder leaves out, and that meet the sums instead.
#pragma once

#include "hopper/operands/row_factors.cuh"

namespace nybl::hopper {

/// Sums are kept in units of the significand of the scale at hand. Changing units costs one
/// multiplication of each, and needs no second set of accumulators.
template <class Tile, class Decoder>
class SumScales {
 public:
  /// `factor_of(slab, half)` gives that of the thread's first or second row in a slab.
  template <class FactorOf>
  __device__ __forceinline__ void load_rows(FactorOf factor_of) {
#pragma unroll
    for (int i = 0; i < 2 * Tile::kSlabs; ++i) rows_[i / 2][i % 2] = factor_of(i / 2, i % 2);
  }

  __device__ auto& rows(int slab) const { return rows_[slab]; }

  /// To those of one half of each slab's packed `tile(slab)`. No wgmma may be in flight.
  template <int kWidth, class TileOf>
  __device__ __forceinline__ void change_units(typename Tile::AccumulatorBits& acc, TileOf tile,
                                               int half, ThreadCoord coord) {
    if constexpr (Decoder::kHasSignificands) {
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        const float next = Decoder::load_significand(tile(slab), coord.thread(), half);
        // An exact 1 keeps a row's bits the same in tiles that come here more often.
        const float ratio = next == units_[slab] ? 1 : units_[slab] * ptx::rcp_approx(next);
        units_[slab] = next;
        scale_sums<kWidth>(acc[slab], ratio);
      }
    }
  }

  __device__ __forceinline__ void finish(typename Tile::Accumulators& acc) const {
    if constexpr (Decoder::kHasRowFactors) {
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
#pragma unroll
        for (int i = 0; i < Tile::kTokens / 2; ++i) {
          // Not contracted: how a sum is then added must not depend on the tile.
          acc[slab][i] = __fmul_rn(acc[slab][i], rows_[slab][i / 2 % 2] * units_[slab]);
        }
      }
    }
  }

 private:
  float rows_[Tile::kSlabs][2] = {};
  float units_[2] = {Decoder::kFactorUnit, Decoder::kFactorUnit};
};

}  // namespace nybl::hopper

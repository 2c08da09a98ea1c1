// INT8 or FP8 on both sides, with one factor for each row of either (see convert/fold.cu).
#pragma once

#include "hopper/operands/direct.cuh"
#include "hopper/operands/row_factors.cuh"

namespace nybl::hopper {

template <class Tile, ptx::MmaType kType>
class RowScaledOperands : public OperandDefaults {
 public:
  using Activations = SwizzledActivations<Tile, 128>;
  using Weights = SwizzledWeights<Tile, 128>;
  static constexpr bool kMapsWeights = true;

  // The consumers promote at different times, so that one of them keeps the tensor cores busy.
  __device__ RowScaledOperands(const GemmParams& params, const Work&, ThreadCoord coord)
      : params_(params), coord_(coord), until_promotion_(kPromotionKBlocks >> coord.warpgroup) {}

  template <class Loop, class Release, class Next>
  __device__ __forceinline__ void multiply(typename Tile::AccumulatorBits& acc,
                                           const Stage<Tile>& stage, Release release_previous,
                                           Next) {
    if (kPromotes && until_promotion_-- == 0) {
      promote<Loop::kWidth>(acc);
      until_promotion_ = kPromotionKBlocks - 1;
    }
    multiply_from_shared<kType, Loop>(acc, stage);
    release_previous();
  }

  /// Turns the accumulators into floats of their true size.
  __device__ __forceinline__ void finish(typename Tile::Accumulators& acc, const Work& work) {
    if (work.group < 0) return;
    const ThreadCoord coord = coord_.afresh();
    float w_factors[Tile::kSlabs][2];
#pragma unroll
    for (int i = 0; i < 2 * Tile::kSlabs; ++i) {
      w_factors[i / 2][i % 2] = kUnit * weight_factor<Tile>(params_, work, coord, i / 2, i % 2);
    }
    TokenFactors<Tile> x_factors;
    x_factors.load(params_, work, coord);
    x_factors.apply(acc, w_factors, work.bounds.tokens, [&](int slab, int i) {
      const float sum = acc[slab][i];
      return kPromotes ? sum + promoted(slab, i) : __int2float_rn(__float_as_int(sum));
    });
  }

 private:
  static constexpr bool kPromotes = kType == ptx::MmaType::e4m3;
  static constexpr int kPromotionKBlocks = 16;
  /// INT8 operands each hold a quarter of what their factors assume.
  static constexpr float kUnit = kPromotes ? 1 : 16;

  __device__ __forceinline__ float promoted(int slab, int i) const {
    const std::uint32_t pair = promoted_[slab][i / 2];
    return __uint_as_float(i % 2 == 0 ? pair << 16 : pair & 0xFFFF0000U);
  }

  /// FP8 tensor cores drop addends far below the running sum. There are no registers for a second
  /// FP32 sum, so each sum's leading 16 bits are put aside, and only the small rest runs on.
  template <int kWidth>
  __device__ __forceinline__ void promote(typename Tile::AccumulatorBits& acc) {
    ptx::wgmma_wait_group<0>();
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; i += 2) {
        ptx::pin(acc[slab][i]);
        ptx::pin(acc[slab][i + 1]);
        const float even = __uint_as_float(acc[slab][i]) + promoted(slab, i);
        const float odd = __uint_as_float(acc[slab][i + 1]) + promoted(slab, i + 1);
        promoted_[slab][i / 2] = __byte_perm(__float_as_uint(even), __float_as_uint(odd), 0x7632);
        acc[slab][i] = __float_as_uint(even - promoted(slab, i));
        acc[slab][i + 1] = __float_as_uint(odd - promoted(slab, i + 1));
        ptx::pin(acc[slab][i]);
        ptx::pin(acc[slab][i + 1]);
      }
    }
  }

  const GemmParams& params_;
  ThreadCoord coord_;
  int until_promotion_;
  std::uint32_t promoted_[Tile::kSlabs][Tile::kTokens / 4] = {};
};

}  // namespace nybl::hopper

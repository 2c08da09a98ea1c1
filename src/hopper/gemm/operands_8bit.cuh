// INT8 or FP8 on both sides, with one factor for each row of either (see convert/fold.cu).
#pragma once

#include "hopper/gemm/operands_16bit.cuh"
#include "hopper/gemm/row_factors.cuh"

namespace nybl::hopper {

template <class Tile, ptx::MmaType kType>
class Operands8Bit {
 public:
  using Activations = SwizzledActivations<Tile, 128>;
  using Weights = SwizzledWeights<Tile, 128>;
  static constexpr bool kMapsWeights = true;
  static constexpr bool kLooksAhead = false;
  static constexpr bool kAnyXRoute = false;
  static constexpr bool kAnyWRoute = false;

  // The consumers promote at different times, so that one of them keeps the tensor cores busy.
  __device__ Operands8Bit(const GemmParams& params, const Work&, Seat seat)
      : params_(params), seat_(seat), until_promotion_(kPromotionChunks >> seat.warpgroup) {}

  template <class Body, class Release, class Next>
  __device__ __forceinline__ void multiply(typename Tile::Accumulators& sums,
                                           const Stage<Tile>& stage, Release release_previous,
                                           Next) {
    if (kPromotes && until_promotion_-- == 0) {
      promote<Body::kWidth>(sums);
      until_promotion_ = kPromotionChunks - 1;
    }
    multiply_from_shared<kType, Body>(sums, stage);
    release_previous();
  }

  /// Turns the sums into floats of their true size.
  __device__ __forceinline__ void finish(typename Tile::Sums& sums, const Work& work) {
    if (work.group < 0) return;
    const Seat seat = seat_.afresh();
    float w_factors[Tile::kSlabs][2];
#pragma unroll
    for (int i = 0; i < 2 * Tile::kSlabs; ++i) {
      w_factors[i / 2][i % 2] = kUnit * weight_factor<Tile>(params_, work, seat, i / 2, i % 2);
    }
    apply_factors<Tile>(sums, params_, work, seat, w_factors, [&](int slab, int i) {
      const float sum = sums[slab][i];
      return kPromotes ? sum + promoted(slab, i) : __int2float_rn(__float_as_int(sum));
    });
  }

 private:
  static constexpr bool kPromotes = kType == ptx::MmaType::e4m3;
  static constexpr int kPromotionChunks = 16;
  /// INT8 operands each hold a quarter of what their factors assume.
  static constexpr float kUnit = kPromotes ? 1 : 16;

  __device__ __forceinline__ float promoted(int slab, int i) const {
    const std::uint32_t pair = promoted_[slab][i / 2];
    return __uint_as_float(i % 2 == 0 ? pair << 16 : pair & 0xFFFF0000U);
  }

  /// FP8 tensor cores drop addends far below the running sum. There are no registers for a second
  /// FP32 sum, so each sum's leading 16 bits are put aside, and only the small rest runs on.
  template <int kWidth>
  __device__ __forceinline__ void promote(typename Tile::Accumulators& sums) {
    ptx::mma_wait<0>();
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; i += 2) {
        ptx::pin(sums[slab][i]);
        ptx::pin(sums[slab][i + 1]);
        const float even = __uint_as_float(sums[slab][i]) + promoted(slab, i);
        const float odd = __uint_as_float(sums[slab][i + 1]) + promoted(slab, i + 1);
        promoted_[slab][i / 2] = __byte_perm(__float_as_uint(even), __float_as_uint(odd), 0x7632);
        sums[slab][i] = __float_as_uint(even - promoted(slab, i));
        sums[slab][i + 1] = __float_as_uint(odd - promoted(slab, i + 1));
        ptx::pin(sums[slab][i]);
        ptx::pin(sums[slab][i + 1]);
      }
    }
  }

  const GemmParams& params_;
  Seat seat_;
  int until_promotion_;
  std::uint32_t promoted_[Tile::kSlabs][Tile::kTokens / 4] = {};
};

}  // namespace nybl::hopper

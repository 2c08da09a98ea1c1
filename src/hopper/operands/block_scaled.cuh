// Packed FP8 weights against activations rounded to FP8. A thread's words are wgmma's A registers
// as they lie, and each k-block has one scale for a warp's rows.
#pragma once

#include "hopper/operands/fp8_decoder.cuh"
#include "hopper/operands/packed_loader.cuh"
#include "hopper/operands/row_factors.cuh"

namespace nybl::hopper {

/// The scale in whose units a slab's sums are kept, so that they need no second set of registers.
class SumUnit {
 public:
  struct Change {
    float ratio;         ///< For the sums so far.
    std::uint32_t mask;  ///< For the block's weights.
  };

  /// A block that lies far below an earlier one is left out, or the sums could overflow.
  __device__ __forceinline__ Change move_to(SplitScale scale) {
    constexpr int kReach = 60;
    const int first = scale.powers >> 7 & 0xFF;
    const int exponent = first + (scale.powers >> 23);
    if (first == 0 || exponent < top_ - kReach) return {1, 0};
    const float next =
        first == 0xFF ? NAN : copysignf(scale.significand, core::float_of(scale.powers << 16));
    const float power = __int_as_float(max(exponent_ - exponent + 127, 0) << 23);
    const float ratio = significand_ * ptx::rcp_approx(next) * power;
    significand_ = next;
    exponent_ = exponent;
    top_ = max(top_, exponent);
    return {ratio, ~0U};
  }

  __device__ float value() const { return ldexpf(significand_, exponent_ - 2 * 127 - 120); }

 private:
  float significand_ = 1;
  int exponent_ = 0;  ///< The sum of the fields of `SplitScale::powers`.
  int top_ = 0;
};

template <class Tile>
class BlockScaledOperands : public OperandDefaults {
 public:
  using Activations = SwizzledActivations<Tile, 128>;
  using Weights = PackedWeights<Tile>;
  static constexpr bool kLooksAhead = true;

  __device__ __forceinline__ BlockScaledOperands(const GemmParams& params, const Work& work,
                                                 ThreadCoord coord)
      : coord_(coord), k_left_(params.k - work.first_k_block * 2 * kPackedSide) {
    if (work.group < 0) return;
    ptx::griddepcontrol_wait();
    x_factors_.load(params, work, coord);
#pragma unroll
    for (int i = 0; i < 2 * Tile::kSlabs; ++i) {
      w_factors_[i / 2][i % 2] = weight_factor<Tile>(params, work, coord, i / 2, i % 2);
    }
  }

  __device__ __forceinline__ void look_at(const Stage<Tile>& stage) {
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const uint2 scale =
          ptx::ld_shared_v2(stage.slabs[slab][0] + SplitScale::offset(coord_.thread(), 0));
      changes_[slab] = units_[slab].move_to({scale.x, core::float_of(scale.y)});
    }
  }

  /// Sums cannot change units while their wgmmas are in flight. The other consumer fills the gap.
  template <class Loop, class Release, class Next>
  __device__ __forceinline__ void multiply(typename Tile::AccumulatorBits& acc,
                                           const Stage<Tile>& stage, Release release_previous,
                                           Next next) {
    release_previous();
    // Past the row's end the activations are 0, but stale bytes could be NaN.
    const int second_tile = k_left_ > kPackedSide ? kFp8TileBytes : 0;
    k_left_ -= 2 * kPackedSide;
    Fragment fragments[4][Tile::kSlabs];
    for_each_wgmma([&](int step, int slab) {
      const uint4 words = ptx::ld_shared_v4(stage.slabs[slab][0] + step / 2 * second_tile +
                                            step % 2 * kFp8CodeBytes / 2 + 16 * coord_.thread());
#pragma unroll
      for (int i = 0; i < 4; ++i) fragments[step][slab][i] = word_of(words, i);
    });
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      scale_sums<Loop::kWidth>(acc[slab], changes_[slab].ratio);
    }
    const std::uint32_t masks = changes_[0].mask & changes_[Tile::kSlabs - 1].mask;
    if (__any_sync(ptx::kAllLanes, masks == 0)) [[unlikely]] {
      for_each_wgmma([&](int step, int slab) {
        for (std::uint32_t& word : fragments[step][slab]) ptx::pin(word &= changes_[slab].mask);
      });
    }
    ptx::wgmma_fence();
    for_each_wgmma([&](int step, int slab) {
      ptx::Wgmma<Loop::kWidth>::template from_registers<ptx::MmaType::e4m3, false>(
          acc[slab], fragments[step][slab], ptx::advance_k<false>(stage.x_tile(0), step));
    });
    ptx::wgmma_commit_group();
    look_at(next());
    ptx::wgmma_wait_group<0>();
  }

  __device__ __forceinline__ void finish(typename Tile::Accumulators& acc, const Work& work) {
    if (work.group < 0) return;
#pragma unroll
    for (int i = 0; i < 2 * Tile::kSlabs; ++i) w_factors_[i / 2][i % 2] *= units_[i / 2].value();
    x_factors_.apply(acc, w_factors_, work.bounds.tokens,
                     [&](int slab, int i) { return acc[slab][i]; });
  }

 private:
  static_assert(Tile::kKBlocks == 1);

  template <class Visit>
  static __device__ __forceinline__ void for_each_wgmma(Visit visit) {
#pragma unroll
    for (int i = 0; i < 4 * Tile::kSlabs; ++i) visit(i / Tile::kSlabs, i % Tile::kSlabs);
  }

  ThreadCoord coord_;
  int k_left_;
  SumUnit::Change changes_[Tile::kSlabs];
  SumUnit units_[Tile::kSlabs];
  TokenFactors<Tile> x_factors_;
  float w_factors_[Tile::kSlabs][2] = {};
};

}  // namespace nybl::hopper

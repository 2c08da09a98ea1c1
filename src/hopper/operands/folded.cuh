// Packed MXFP4 weights against activations rounded to FP8. Each thread folds its share of the
// weights into wgmma's A registers, so there is no 8-bit copy of them.
#pragma once

#include "hopper/operands/fold_packed.h"
#include "hopper/operands/mxfp4_decoder.cuh"
#include "hopper/operands/packed_loader.cuh"
#include "hopper/operands/row_factors.cuh"

namespace nybl::hopper {

template <class Tile>
class FoldedOperands : public OperandDefaults {
 public:
  using Activations = SwizzledActivations<Tile, 128>;
  using Weights = PackedWeights<Tile>;
  static constexpr bool kLooksAhead = true;

  __device__ __forceinline__ FoldedOperands(const GemmParams& params, const Work& work,
                                            ThreadCoord coord)
      : coord_(coord), k_left_(params.k - work.first_k_block * 2 * kPackedSide) {
    if (work.group < 0) return;
    x_factors_.load(params, work, coord);  // Its gate has waited for the previous kernel.
#pragma unroll
    for (int i = 0; i < 2 * Tile::kSlabs; ++i) {
      const float factor = weight_factor<Tile>(params, work, coord, i / 2, i % 2);
      to_level_[i / 2][i % 2] = kLevelOfFactor - (__float_as_int(factor) >> 23);
    }
  }

  __device__ __forceinline__ void look_at(const Stage<Tile>& stage) {
    share_ = Mxfp4Decoder::load_share(stage.slabs[0][0], coord_.thread());
  }

  template <class Loop, class Release, class Next>
  __device__ __forceinline__ void multiply(typename Tile::AccumulatorBits& acc,
                                           const Stage<Tile>& stage, Release release_previous,
                                           Next next) {
    // Past the row's end the activations are 0, but stale bytes could fold to NaN.
    const int second_tile = k_left_ > kPackedSide ? kPackedTileBytes : 0;
    k_left_ -= 2 * kPackedSide;
    const auto load_share = [&](int i) {
      return Mxfp4Decoder::load_share(stage.slabs[i / 2][0] + i % 2 * second_tile, coord_.thread());
    };
#pragma unroll
    for (int i = 0; i < 2 * Tile::kSlabs; ++i) {
      const int slab = i / 2;
      const int packed_tile = i % 2;
      std::uint32_t fragments[2][4];
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const std::uint32_t level =
            __dp4a(share_.scales, 1U << 8 * index, to_level_[slab][index % 2]);
        const EightBytes bytes = fold_word(word_of(share_.codes, index), level);
        ptx::pin(fragments[index / 2][index % 2] = bytes.first);
        ptx::pin(fragments[index / 2][index % 2 + 2] = bytes.second);
      }
      if (i + 1 < 2 * Tile::kSlabs) {
        share_ = load_share(i + 1);
      } else {
        look_at(next());
      }
      ptx::wgmma_fence();
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        ptx::Wgmma<Loop::kWidth>::template from_registers<ptx::MmaType::e4m3, false>(
            acc[slab], fragments[block],
            ptx::advance_k<false>(stage.x_tile(0), 2 * packed_tile + block));
      }
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
      last_.remember(fragments);
      if (i == 0) release_previous();
    }
  }

  __device__ __forceinline__ void finish(typename Tile::Accumulators& acc, const Work& work) {
    last_.tie_together(work.bounds.token);
    if (work.group < 0) return;
    float w_factors[Tile::kSlabs][2];
#pragma unroll
    for (int i = 0; i < 2 * Tile::kSlabs; ++i) {
      w_factors[i / 2][i % 2] = __uint_as_float((kLevelOfFactor - to_level_[i / 2][i % 2]) << 23);
    }
    x_factors_.apply(acc, w_factors, work.bounds.tokens,
                     [&](int slab, int i) { return acc[slab][i]; });
  }

 private:
  static_assert(Tile::kKBlocks == 1);
  static constexpr int kLevelOfFactor = kTopLevel - kHeadroom;

  ThreadCoord coord_;
  int k_left_;
  Mxfp4Decoder::Share share_;
  TokenFactors<Tile> x_factors_;
  ptx::LastFragments<2> last_;
  std::uint32_t to_level_[Tile::kSlabs][2] = {};  ///< What to add to a scale byte of each row.
};

}  // namespace nybl::hopper

// Packed weights against 16-bit activations. Weights keep their format in the stage, and each
// thread decodes its own share into wgmma's A registers.
#pragma once

#include "hopper/operands/decoder.cuh"
#include "hopper/operands/packed_loader.cuh"
#include "hopper/operands/sum_scales.cuh"

namespace nybl::hopper {

template <class Tile, DecoderPolicy Decoder>
class DecodedOperands : public OperandDefaults {
 public:
  using Activations = SwizzledActivations<Tile, 64>;
  using Weights = PackedWeights<Tile>;
  /// Where no more than one other consumer could hide a stage's start.
  static constexpr bool kLooksAhead =
      Tile::kTokens >= 32 ? Tile::kBlocksPerSm == 1 : Tile::kConsumers == 1 && Tile::kKBlocks > 1;
  static constexpr bool kAnyXPath = true;
  static constexpr bool kHasRareStages = true;

  __device__ __forceinline__ DecodedOperands(const Int4Layout& int4, ThreadCoord coord)
      : coord_(coord), tile_bytes_(packed_tile_bytes<Tile>(int4)), decoder_(make_decoder(int4)) {}

  /// The K loop hides these loads.
  __device__ __forceinline__ DecodedOperands(const GemmParams& params, const Work& work,
                                             ThreadCoord coord)
      : DecodedOperands(params.int4, coord) {
    if constexpr (Decoder::kHasRowFactors) {
      if (work.k_blocks == 0) return;
      if (!params.weights_are_settled) ptx::griddepcontrol_wait();
      load_row_factors([&](int slab, int half) {
        return __ldcg(&weight_factor<Tile>(params, work, coord, slab, half));
      });
    }
  }

  template <class FactorOf>
  __device__ __forceinline__ void load_row_factors(FactorOf factor_of) {
    sum_scales_.load_rows(factor_of);
  }

  /// Every warp looks at all the scales, since a warpgroup must agree on its wgmmas.
  __device__ __forceinline__ void look_at(const Stage<Tile>& stage) {
    share_ = load_share(stage, 0, 0);
    // Each tile has as many lanes. A stage that drains may have no room for its last tiles.
    const int lane = Tile::kDrainsStages ? min(coord_.lane, 32 / kPackedTiles * stage.k_blocks - 1)
                                         : coord_.lane;
    scales_ = Decoder::template load_scales<kPackedTiles>(stage.slabs[0][0], lane);
  }

  /// Of the stage last looked at.
  __device__ __forceinline__ bool is_rare(const Stage<Tile>& stage) const {
    const bool has_rare_scale = decoder_.has_rare_scale(scales_);
    return (Decoder::kLoadsScales ? __any_sync(ptx::kAllLanes, has_rare_scale) : has_rare_scale) |
           !is_whole(stage);
  }

  template <class Loop, class Release, class Next>
  __device__ __forceinline__ void multiply(typename Tile::AccumulatorBits& acc,
                                           const Stage<Tile>& stage, Release release_previous,
                                           Next next) {
    if (Tile::kDrainsStages && stage.k_blocks < Tile::kKBlocks)
      return multiply_short<Loop>(acc, stage);
    multiply_whole<Loop, false>(acc, stage, release_previous, next);
  }

  template <class Loop, class Release, class Next>
  __device__ __forceinline__ void multiply_rare(typename Tile::AccumulatorBits& acc,
                                                const Stage<Tile>& stage, Release release_previous,
                                                Next next) {
    if constexpr (kUnrollsRareScales) {
      if (is_whole(stage)) return multiply_whole<Loop, true>(acc, stage, release_previous, next);
    }
#pragma unroll 1
    for (int k_block = 0; k_block < stage.k_blocks; ++k_block) {
      if constexpr (Decoder::kSplits) {
        if (decoder_.has_rare_scale(scales_)) {
          multiply_split<Loop>(acc, stage, k_block);
          continue;
        }
      }
#pragma unroll
      for (int half = 0; half < 2; half += kRareHalves) {
        change_units<Loop>(acc, stage, k_block, half);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          multiply_packed<Loop, true, true>(
              acc[slab], load_share(stage, k_block, slab), stage.x_tile(k_block), half, [] {},
              [] {});
        }
        ptx::wgmma_wait_group<0>();  // Or this rare loop would tie up registers of its own.
      }
    }
    release_previous();
    if (kLooksAhead) look_at(next());
  }

  __device__ void finish(typename Tile::Accumulators& acc, const Work& work) {
    if (kLeavesFragments) last_.tie_together(work.bounds.token);
    sum_scales_.finish(acc);
  }

 private:
  using Share = typename Decoder::Share;
  static constexpr int kSlabs = Tile::kSlabs;
  static constexpr int kPackedTiles = kSlabs * Tile::kKBlocks;
  /// Two slabs on half an SM have no registers to spare, and ptxas would serialise their wgmmas.
  static constexpr bool kLoadsEarly = kSlabs == 1 || Tile::kBlocksPerSm == 1 || kLooksAhead;
  static constexpr int kHalvesAtOnce = kPackedTiles > 1 ? 2 : 1;

  /// Sums cannot change units while a wgmma is in flight. The other consumer fills the gap.
  static constexpr bool kDrains = Decoder::kHasSignificands;
  static constexpr bool kLeavesFragments = !kDrains && !Tile::kDrainsStages;
  static constexpr int kRareHalves = kDrains ? 1 : 2;
  /// Narrow tiles wait on the decoder, and have few loops to compile.
  static constexpr bool kUnrollsRareScales =
      Decoder::kLoadsScales && kLeavesFragments && Tile::kTokens <= 32;
  static constexpr auto kType = Decoder::kGivesF16 ? ptx::MmaType::f16 : ptx::MmaType::bf16;

  static __device__ Decoder make_decoder(const Int4Layout& int4) {
    if constexpr (std::is_empty_v<Decoder>) {
      return {};
    } else {
      return Decoder(int4);
    }
  }

  __device__ const std::byte* tile(const Stage<Tile>& stage, int k_block, int slab) const {
    return stage.slabs[slab][0] + k_block * tile_bytes_;
  }

  __device__ Share load_share(const Stage<Tile>& stage, int k_block, int slab) const {
    return Decoder::relative_to(decoder_.load_share(tile(stage, k_block, slab), coord_.thread()),
                                sum_scales_.rows(slab));
  }

  /// Registers take turns, so a stage can be cut short only if none stay in flight after it.
  static __device__ bool is_whole(const Stage<Tile>& stage) {
    return Tile::kDrainsStages || stage.k_blocks == Tile::kKBlocks;
  }

  template <class Loop>
  __device__ __forceinline__ void change_units(typename Tile::AccumulatorBits& acc,
                                               const Stage<Tile>& stage, int k_block, int half) {
    sum_scales_.template change_units<Loop::kWidth>(
        acc, [&](int slab) { return tile(stage, k_block, slab); }, half, coord_);
  }

  template <class Loop, bool kAnyScale, class Release, class Next>
  __device__ __forceinline__ void multiply_whole(typename Tile::AccumulatorBits& acc,
                                                 const Stage<Tile>& stage, Release release_previous,
                                                 Next next) {
    change_units<Loop>(acc, stage, 0, 0);  // Without a rare scale they hold for the stage.
#pragma unroll
    for (int i = 0; i < kPackedTiles; ++i) {
      const auto load_next = [&] {
        if (i + 1 < kPackedTiles) {
          share_ = load_share(stage, (i + 1) / kSlabs, (i + 1) % kSlabs);
        } else if (kLooksAhead) {
          look_at(next());
        }
      };
      multiply_packed<Loop, kAnyScale, false>(acc[i % kSlabs], share_, stage.x_tile(i / kSlabs), 0,
                                              load_next, [&] {
                                                if (i == 0) release_previous();
                                              });
    }
    if (!kLeavesFragments) ptx::wgmma_wait_group<0>();
  }

  /// One tile at a time: ptxas keeps registers for good if they are in flight at a branch.
  template <class Loop>
  __device__ __forceinline__ void multiply_short(typename Tile::AccumulatorBits& acc,
                                                 const Stage<Tile>& stage) {
    int k_block = 0;
#pragma unroll 1
    do {
      const auto load_next = [&] {
        share_ = load_share(stage, min(k_block + 1, stage.k_blocks - 1), 0);
      };
      multiply_packed<Loop, false, false>(acc[0], share_, stage.x_tile(k_block), 0, load_next,
                                          [] {});
      ptx::wgmma_wait_group<0>();
    } while (++k_block < stage.k_blocks);
  }

  /// Both terms of a weight meet the same x.
  template <class Loop>
  __device__ __forceinline__ void multiply_split(typename Tile::AccumulatorBits& acc,
                                                 const Stage<Tile>& stage, int k_block) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Share share = load_share(stage, k_block, slab);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Fragment fragments[4];
        decoder_.decode_split(fragments, share, half);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          ptx::Wgmma<Loop::kWidth>::template from_registers<kType, Loop::kMnMajorX>(
              acc[slab], fragments[i],
              ptx::advance_k<Loop::kMnMajorX>(stage.x_tile(k_block), 2 * half + i % 2));
        }
        ptx::wgmma_commit_group();
        ptx::wgmma_wait_group<0>();  // There are no registers for another half.
      }
    }
  }

  /// A tile is decoded while the tensor cores read the one before. Its registers then take turns
  /// with that one's, so a stage of one tile goes by halves.
  template <class Loop, bool kAnyScale, bool kIsRare, class LoadNext, class Release>
  __device__ __forceinline__ void multiply_packed(std::uint32_t (&acc)[Tile::kTokens / 2],
                                                  const Share& share, std::uint64_t x_tile,
                                                  int first_half, LoadNext load_next,
                                                  Release earlier_tiles_done) {
    constexpr int kBatch = kIsRare ? 1 : kHalvesAtOnce;
    Fragment fragments[4];
#pragma unroll
    for (int done = 0; done < (kIsRare ? kRareHalves : 2); done += kBatch) {
      const int first = first_half + done;
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        decoder_.template decode<kAnyScale>(fragments + 2 * (first + i), share, first + i);
      if (kLoadsEarly && first + kBatch == 2) load_next();
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < 2 * kBatch; ++step) {
        ptx::Wgmma<Loop::kWidth>::template from_registers<kType, Loop::kMnMajorX>(
            acc, fragments[2 * first + step],
            ptx::advance_k<Loop::kMnMajorX>(x_tile, 2 * first + step));
      }
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
      if (first == 0) earlier_tiles_done();
    }
    if (!kIsRare && kLeavesFragments) last_.remember(fragments + 4 - 2 * kHalvesAtOnce);
    if (!kLoadsEarly) load_next();
  }

  ThreadCoord coord_;
  int tile_bytes_;
  Decoder decoder_;
  SumScales<Tile, Decoder> sum_scales_;
  Share share_;
  uint4 scales_;
  ptx::LastFragments<2 * kHalvesAtOnce> last_;
};

}  // namespace nybl::hopper

// Packed weights against BF16 activations. Weights keep their format in the stage, and each thread
// decodes its own share into wgmma's A registers.
#pragma once

#include <concepts>

#include "hopper/operands/packed_loader.cuh"

namespace nybl::hopper {

/// All that the K loop knows of a format.
// clang-format off
template <class D>
concept DecoderPolicy = requires(const std::byte* tile, ThreadCoord coord, typename D::Share share,
                                 std::uint32_t (*fragments)[4], int half) {
  /// What one thread decodes of a packed tile.
  { D::Share::of(tile, coord) } -> std::same_as<typename D::Share>;
  /// Whether a stage needs `decode<true>`, which takes any scale and may be slower.
  { D::has_rare_scale(D::template load_scales<1>(tile, coord.lane)) } -> std::same_as<bool>;
  /// Fills two fragments, for one half of the tile's k.
  D::template decode<false>(fragments, share, half);
};
// clang-format on

template <class Tile, DecoderPolicy Decoder>
class DecodedOperands {
 public:
  using Activations = SwizzledActivations<Tile, 64>;
  using Weights = PackedWeights<Tile>;
  static constexpr bool kMapsWeights = false;
  static constexpr bool kLooksAhead = Tile::kTokens >= 32 && Tile::kBlocksPerSm == 1;
  static constexpr bool kAnyXPath = true;
  static constexpr bool kAnyWPath = false;

  __device__ DecodedOperands(const GemmParams&, const Work&, ThreadCoord coord) : coord_(coord) {}

  /// Starts the loads that a stage's first wgmma waits for. Every warp looks at all the scales,
  /// since a warpgroup must agree on its wgmmas.
  __device__ __forceinline__ void look_ahead(const Stage<Tile>& stage) {
    share_ = load_share(stage, 0, 0);
    scales_ = Decoder::template load_scales<kPackedTiles>(stage.slabs[0][0], coord_.lane);
  }

  template <class Loop, class Release, class Next>
  __device__ __forceinline__ void multiply(typename Tile::AccumulatorBits& acc,
                                           const Stage<Tile>& stage, Release release_previous,
                                           Next next) {
    if (!kLooksAhead) look_ahead(stage);
    if (!has_rare_scale() && stage.k_blocks == Tile::kKBlocks) [[likely]] {
#pragma unroll
      for (int i = 0; i < kPackedTiles; ++i) {
        const auto load_next = [&] {
          if (i + 1 < kPackedTiles) {
            share_ = load_share(stage, (i + 1) / kSlabs, (i + 1) % kSlabs);
          } else if (kLooksAhead) {
            look_ahead(next());
          }
        };
        multiply_packed<Loop, false>(acc[i % kSlabs], share_, stage.x_tile(i / kSlabs), load_next,
                                     [&] {
                                       if (i == 0) release_previous();
                                     });
      }
      return;
    }
#pragma unroll 1
    for (int k_block = 0; k_block < stage.k_blocks; ++k_block) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        multiply_packed<Loop, true>(
            acc[slab], load_share(stage, k_block, slab), stage.x_tile(k_block), [] {}, [] {});
      }
      ptx::wgmma_wait_group<0>();  // Or this rare loop would tie up registers of its own.
    }
    release_previous();
    if (kLooksAhead) look_ahead(next());
  }

  __device__ void finish(typename Tile::Accumulators&, const Work& work) {
    last_.tie_together(work.bounds.token);
  }

 private:
  using Share = typename Decoder::Share;
  static constexpr int kSlabs = Tile::kSlabs;
  static constexpr int kPackedTiles = kSlabs * Tile::kKBlocks;
  /// Two slabs on half an SM have no registers to spare, and ptxas would serialise their wgmmas.
  static constexpr bool kLoadsEarly = kSlabs == 1 || Tile::kBlocksPerSm == 1;
  static constexpr int kHalvesAtOnce = Tile::kTokens <= 64 && kPackedTiles > 1 ? 2 : 1;

  __device__ Share load_share(const Stage<Tile>& stage, int k_block, int slab) const {
    return Share::of(stage.slabs[slab][k_block], coord_);
  }

  __device__ bool has_rare_scale() const {
    return __any_sync(ptx::kAllLanes, Decoder::has_rare_scale(scales_));
  }

  /// Half a tile is decoded while the tensor cores read the half before. Narrow wgmmas are short
  /// beside the fence and the wait, and leave registers free, so they take both halves at once.
  template <class Loop, bool kAnyScale, class LoadNext, class Release>
  __device__ __forceinline__ void multiply_packed(std::uint32_t (&acc)[Tile::kTokens / 2],
                                                  const Share& share, std::uint64_t x_tile,
                                                  LoadNext load_next, Release earlier_tiles_done) {
    constexpr int kBatch = kAnyScale ? 1 : kHalvesAtOnce;
    std::uint32_t fragments[4][4];
#pragma unroll
    for (int first = 0; first < 2; first += kBatch) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        Decoder::template decode<kAnyScale>(fragments + 2 * (first + i), share, first + i);
      if (kLoadsEarly && first + kBatch == 2) load_next();
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < 2 * kBatch; ++step) {
        ptx::Wgmma<Loop::kWidth>::template from_registers<ptx::MmaType::bf16, Loop::kMnMajorX>(
            acc, fragments[2 * first + step],
            ptx::advance_k<Loop::kMnMajorX>(x_tile, 2 * first + step));
      }
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
      if (first == 0) earlier_tiles_done();
    }
    if (!kAnyScale) last_.remember(fragments + 4 - 2 * kHalvesAtOnce);
    if (!kLoadsEarly) load_next();
  }

  ThreadCoord coord_;
  Share share_;
  uint4 scales_;
  ptx::LastFragments<2 * kHalvesAtOnce> last_;
};

}  // namespace nybl::hopper

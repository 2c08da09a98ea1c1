// Packed MXFP4 weights against BF16 activations. Weights stay at four bits in the stage, and each
// thread decodes its own share into wgmma's A registers.
#pragma once

#include "hopper/decode.cuh"
#include "hopper/gemm/patch_loader.cuh"

namespace nybl::hopper {

template <class Tile>
class OperandsMxfp4 {
 public:
  using Activations = SwizzledActivations<Tile, 64>;
  using Weights = PatchWeights<Tile>;
  static constexpr bool kMapsWeights = false;
  static constexpr bool kLooksAhead = Tile::kTokens >= 32 && Tile::kBlocksPerSm == 1;
  static constexpr bool kAnyXRoute = true;
  static constexpr bool kAnyWRoute = false;

  __device__ OperandsMxfp4(const GemmParams&, const Work&, Seat seat) : seat_(seat) {}

  /// Starts the loads that a stage's first wgmma waits for. Every warp looks at all the scales,
  /// since a warpgroup must agree on its wgmmas.
  __device__ __forceinline__ void look_ahead(const Stage<Tile>& stage) {
    const unsigned lane = seat_.lane;
    share_ = load_share(stage, 0, 0);
    scales_ = ptx::load_vector_now(stage.slabs[0][0] + lane / 8 % kPatches * kPatchBytes +
                                   kPatchCodeBytes + lane % 8 * 16);
  }

  template <class Body, class Release, class Next>
  __device__ __forceinline__ void multiply(typename Tile::Accumulators& sums,
                                           const Stage<Tile>& stage, Release release_previous,
                                           Next next) {
    if (!kLooksAhead) look_ahead(stage);
    if (!has_large_scale() && stage.chunks == Tile::kChunks) [[likely]] {
#pragma unroll
      for (int i = 0; i < kPatches; ++i) {
        const auto load_next = [&] {
          if (i + 1 < kPatches) {
            share_ = load_share(stage, (i + 1) / kSlabs, (i + 1) % kSlabs);
          } else if (kLooksAhead) {
            look_ahead(next());
          }
        };
        multiply_patch<Body, false>(sums[i % kSlabs], share_, stage.x_tile(i / kSlabs), load_next,
                                    [&] {
                                      if (i == 0) release_previous();
                                    });
      }
      return;
    }
#pragma unroll 1
    for (int chunk = 0; chunk < stage.chunks; ++chunk) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        multiply_patch<Body, true>(
            sums[slab], load_share(stage, chunk, slab), stage.x_tile(chunk), [] {}, [] {});
      }
      ptx::mma_wait<0>();  // Or this rare loop would tie up registers of its own.
    }
    release_previous();
    if (kLooksAhead) look_ahead(next());
  }

  __device__ void finish(typename Tile::Sums&, const Work& work) {
    last_.tie_together(work.region.token);
  }

 private:
  static constexpr int kSlabs = Tile::kSlabs;
  static constexpr int kPatches = kSlabs * Tile::kChunks;
  /// Two slabs on half an SM have no registers to spare, and ptxas would serialise their wgmmas.
  static constexpr bool kLoadsEarly = kSlabs == 1 || Tile::kBlocksPerSm == 1;
  static constexpr int kBlocksAtOnce = Tile::kTokens <= 64 && kPatches > 1 ? 2 : 1;
  static_assert(kPatches <= 4, "a warp checks four patches' scales with one load");

  __device__ PatchShare load_share(const Stage<Tile>& stage, int chunk, int slab) const {
    return PatchShare::of(stage.slabs[slab][chunk], seat_);
  }

  __device__ bool has_large_scale() const {
    return __any_sync(ptx::kAllLanes,
                      (scales_.x | scales_.y | scales_.z | scales_.w) & 0x80808080U);
  }

  /// Extracted pairs are 2^126 too small. Up to byte 127 a scale has room to make up for that, so
  /// one multiplication does it all; larger scales take two.
  template <bool kAnyScale>
  static __device__ __forceinline__ void decode_block(std::uint32_t (*fragments)[4],
                                                      const PatchShare& share, int block) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = 2 * block + half;
      // A row's two factors are worked out side by side, and the multiplication picks one for free.
      const std::uint32_t both =
          __byte_perm(share.scales, 0, 0x4240 + 0x0101 * half) * 0x80 + 0x3F003F00U;
      const std::uint32_t factor = kAnyScale
                                       ? scale_pair(__byte_perm(share.scales, 0, 0x4440 + index))
                                       : repeat_half(both, block);
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const std::uint32_t pair = extract_pair(share.word(index), p);
        std::uint32_t& fragment = fragments[p / 2][p % 2 * 2 + half];
        fragment = multiply_pairs(kAnyScale ? normalize_pair(pair) : pair, factor);
        ptx::pin(fragment);
      }
    }
  }

  /// A batch of MX blocks is decoded while the tensor cores read the one before. Narrow wgmmas are
  /// short beside the fence and the wait, and leave registers free, so they take both blocks at
  /// once.
  template <class Body, bool kAnyScale, class LoadNext, class Release>
  __device__ __forceinline__ void multiply_patch(std::uint32_t (&sums)[Tile::kTokens / 2],
                                                 const PatchShare& share, std::uint64_t x_tile,
                                                 LoadNext load_next, Release earlier_patches_done) {
    constexpr int kBatch = kAnyScale ? 1 : kBlocksAtOnce;
    std::uint32_t fragments[4][4];
#pragma unroll
    for (int first = 0; first < 2; first += kBatch) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        decode_block<kAnyScale>(fragments + 2 * (first + i), share, first + i);
      if (kLoadsEarly && first + kBatch == 2) load_next();
      ptx::mma_fence();
#pragma unroll
      for (int step = 0; step < 2 * kBatch; ++step) {
        ptx::Mma<Body::kWidth>::template from_registers<ptx::MmaType::bf16, Body::kMnMajorX>(
            sums, fragments[2 * first + step],
            ptx::advance_k<Body::kMnMajorX>(x_tile, 2 * first + step));
      }
      ptx::mma_commit();
      ptx::mma_wait<1>();
      if (first == 0) earlier_patches_done();
    }
    if (!kAnyScale) last_.remember(fragments + 4 - 2 * kBlocksAtOnce);
    if (!kLoadsEarly) load_next();
  }

  Seat seat_;
  PatchShare share_;
  uint4 scales_;
  ptx::LastFragments<2 * kBlocksAtOnce> last_;
};

}  // namespace nybl::hopper

// Packed MXFP4 (see packed_layout.h) to BF16.
#pragma once

#include "hopper/operands/decoder.cuh"
#include "hopper/operands/mxfp4_pairs.cuh"

namespace nybl::hopper {

struct Mxfp4Decoder : DecoderDefaults {
  static constexpr bool kLoadsScales = true;

  struct Share {
    uint4 codes;
    std::uint32_t scales;
  };

  static __device__ Share load_share(const std::byte* tile, unsigned thread) {
    return {ptx::ld_shared_v4(tile + 16 * thread),
            ptx::ld_shared(tile + kPackedCodeBytes + first_of_quad(thread))};
  }

  /// One lane's part of the scales of `kTiles` packed tiles.
  template <int kTiles>
  static __device__ __forceinline__ uint4 load_scales(const std::byte* tiles, unsigned lane) {
    static_assert(kTiles <= 4, "a warp reads them with one load");
    constexpr unsigned kLanes = 32 / kTiles;
    const std::byte* own =
        tiles + lane / kLanes * kPackedTileBytes + kPackedCodeBytes + lane % kLanes * 4 * kTiles;
    if constexpr (kTiles == 4) return ptx::ld_shared_v4(own);
    if constexpr (kTiles == 1) return {ptx::ld_shared(own), 0, 0, 0};
    const uint2 eight = ptx::ld_shared_v2(own);
    return {eight.x, eight.y, 0, 0};
  }

  /// Only a byte above 128 loses its top bit when 127 is added.
  static __device__ bool has_rare_scale(uint4 scales) {
    const auto lost = [](std::uint32_t four) { return four & ~(four + 0x7F7F7F7FU); };
    return ((lost(scales.x) | lost(scales.y) | lost(scales.z) | lost(scales.w)) & 0x80808080U) != 0;
  }

  /// Extracted pairs are 2^126 too small. Up to byte 128 a scale has room to make up for that, so
  /// one multiplication does it all; larger scales take two.
  template <bool kAnyScale>
  static __device__ __forceinline__ void decode(Fragment* fragments, const Share& share,
                                                int block) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = 2 * block + half;
      // A row's two factors are worked out side by side.
      const std::uint32_t both =
          __byte_perm(share.scales, 0, 0x4240 + 0x0101 * half) * 0x80 + 0x3F003F00U;
      const std::uint32_t factor = kAnyScale
                                       ? scale_pair(__byte_perm(share.scales, 0, 0x4440 + index))
                                       : ptx::repeat_half(both, block);
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const std::uint32_t pair = extract_pair(word_of(share.codes, index), p);
        std::uint32_t& fragment = fragments[p / 2][p % 2 * 2 + half];
        fragment = ptx::mul_bf16x2(kAnyScale ? normalize_pair(pair) : pair, factor);
        ptx::pin(fragment);
      }
    }
  }
};

}  // namespace nybl::hopper

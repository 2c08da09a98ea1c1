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
            ptx::ld_shared(tile + kPackedCodeBytes + (thread & ~3U))};
  }

  /// One lane's part of the scales of `kTiles` packed tiles.
  template <int kTiles>
  static __device__ __forceinline__ uint4 load_scales(const std::byte* tiles, unsigned lane) {
    static_assert(kTiles <= 4, "a warp reads them with one load");
    return ptx::ld_shared_v4(tiles + lane / 8 % kTiles * kPackedTileBytes + kPackedCodeBytes +
                             lane % 8 * 16);
  }

  static __device__ bool has_rare_scale(uint4 scales) {
    return ((scales.x | scales.y | scales.z | scales.w) & 0x80808080U) != 0;
  }

  /// That quick test also takes byte 128 to be rare.
  static __device__ bool confirms_rare_scale(uint4 scales) {
    const auto above_128 = [](std::uint32_t four) {
      return ((four & 0x7F7F7F7FU) + 0x7F7F7F7FU) & four;
    };
    return has_rare_scale(
        {above_128(scales.x), above_128(scales.y), above_128(scales.z), above_128(scales.w)});
  }

  /// Extracted pairs are 2^126 too small. Up to byte 128 a scale has room to make up for that, so
  /// one multiplication does it all; larger scales take two.
  template <bool kAnyScale>
  static __device__ __forceinline__ void decode(Fragment* fragments, const Share& share, int block,
                                                int /*term*/) {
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

// Packed MXFP4 to FP16, for rows whose scales span at most `kF16Span`.
//
// Scales are taken relative to their row's largest, so that weights come out as tiny BF16 numbers
// with an exponent field below 31. Moved up by three bits, those are FP16 numbers.
#pragma once

#include "hopper/convert/tier.h"
#include "hopper/operands/mxfp4_decoder.cuh"

namespace nybl::hopper {

struct Mxfp4F16Decoder : DecoderDefaults {
  static constexpr bool kGivesF16 = true;
  static constexpr bool kHasRowFactors = true;
  /// A row's largest scale comes out as 2^13.
  static constexpr float kFactorUnit = 1.0F / (1 << (13 - kHeadroom));

  using Share = Mxfp4Decoder::Share;

  static __device__ Share load_share(const std::byte* tile, unsigned thread) {
    return Mxfp4Decoder::load_share(tile, thread);
  }

  /// Turns each scale into a level from 0 to 30. A block of zeros may have any scale.
  static __device__ Share relative_to(Share share, const float (&row_factors)[2]) {
    const auto lowest = [&](int row) {
      return (core::bits_of(row_factors[row]) >> 23) + kHeadroom - kF16Span;
    };
    share.scales = __vsubus4(share.scales, (lowest(0) | lowest(1) << 8) * 0x10001U) & 0x1F1F1F1FU;
    return share;
  }

  template <bool kAnyScale>
  static __device__ __forceinline__ void decode(Fragment* fragments, const Share& share,
                                                int block) {
    constexpr std::uint32_t kMoved = 0x7FF87FF8U;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::uint32_t both =
          __byte_perm(share.scales, 0, 0x4240 + 0x0101 * half) * 0x80 + bf16_power(-3) * 0x10001U;
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const std::uint32_t tiny = ptx::mul_bf16x2(
            extract_pair(word_of(share.codes, 2 * block + half), p), ptx::repeat_half(both, block));
        std::uint32_t& fragment = fragments[p / 2][p % 2 * 2 + half];
        fragment = ptx::select_bits(kMoved, tiny << 3, tiny);
        ptx::pin(fragment);
      }
    }
  }
};

}  // namespace nybl::hopper

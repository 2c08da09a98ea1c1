// All that the K loop knows of a packed format.
#pragma once

#include <concepts>
#include <cstddef>

#include "hopper/operands/scaled_layout.h"
#include "hopper/ptx/load.cuh"
#include "hopper/ptx/math.cuh"

namespace nybl::hopper {

/// wgmma's A registers for 16 k: pairs of k in the first row and the second, then those 8 k on.
using Fragment = std::uint32_t[4];

// Version 14 cannot lay out concepts.
// clang-format off
template <class D>
concept DecoderPolicy = requires(const D decoder, const std::byte* tile, unsigned thread,
                                 typename D::Share share, Fragment* fragments, int half) {
  /// What one thread decodes of a packed tile.
  { decoder.load_share(tile, thread) } -> std::same_as<typename D::Share>;
  /// Fills two fragments, for one half of the tile's k.
  decoder.template decode<false>(fragments, share, half);
  /// Whether a stage needs `decode<true>`, which takes any scale and may be slower.
  { decoder.has_rare_scale(D::template load_scales<1>(tile, thread)) } -> std::same_as<bool>;
  decoder.template decode<true>(fragments, share, half);
};
// clang-format on

/// What a decoder need not say.
struct DecoderDefaults {
  static constexpr bool kGivesF16 = false;
  static constexpr bool kLoadsScales = false;  ///< Whether `has_rare_scale` depends on the data.
  /// Whether fragments leave out a factor for each row; see scaled_layout.h.
  static constexpr bool kHasRowFactors = false;
  static constexpr float kFactorUnit = 1;  ///< What that factor is to be multiplied by.
  /// Whether they leave out one from 1 to 2 that changes along K, which `load_significand` gives.
  static constexpr bool kHasSignificands = false;

  /// Whether rare scales need `decode_split`, which gives each weight as a sum of two terms.
  static constexpr bool kSplits = false;

  template <int kTiles>
  static __device__ uint4 load_scales(const std::byte*, unsigned) {
    return {};
  }
  static __device__ bool has_rare_scale(uint4) { return false; }

  /// Given the factors of the thread's two rows.
  template <class Share>
  static __device__ Share relative_to(Share share, const float (&)[2]) {
    return share;
  }
};

__device__ __forceinline__ std::uint32_t word_of(uint4 words, int index) {
  const std::uint32_t all[] = {words.x, words.y, words.z, words.w};
  return all[index];
}

/// Opaque, or the compiler moves each tile's offset inside the mask, at two instructions a tile.
__device__ __forceinline__ unsigned first_of_quad(unsigned thread) {
  return ptx::and_or(thread, ~3U, 0);
}

/// Bytes 1 and 3, or 0 and 2, as a BF16 pair that is 2^120 too small. NaN comes out finite.
__device__ __forceinline__ std::uint32_t e4m3_pair(std::uint32_t word, bool even_bytes) {
  return ptx::widen_signed_bytes(word, even_bytes ? 0 : 1) << 4 & 0x87F087F0U;
}

/// 2^exponent as a BF16.
NYBL_HOST_DEVICE constexpr std::uint32_t bf16_power(int exponent) { return (127U + exponent) << 7; }

}  // namespace nybl::hopper

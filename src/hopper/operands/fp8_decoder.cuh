// Packed FP8. For each half of k a thread has four words, one for each of two rows and two steps of
// 16 k, in the order of `folded_k`. A `SplitScale` for each 32 × 32 follows.
//
// A value times a scale is no BF16, but a value times the scale's power of two is. What is left of
// the scale, from 1 to 2, meets the sums. One scale for each row is the row's factor instead.
#pragma once

#include "hopper/operands/decoder.cuh"

namespace nybl::hopper {

struct SplitScale {
  /// Two BF16, whose product is the scale's power of two times 2^120. The second is usually 1.
  std::uint32_t powers;
  /// Negative where the second is not, or where it changes within 128 k.
  float significand;

  static __device__ SplitScale of(float scale) {
    constexpr std::uint32_t kOne = bf16_power(0) << 16;
    const std::uint32_t sign = core::bits_of(scale) >> 16 & 0x8000;
    const std::uint32_t magnitude = core::bits_of(scale) & ~(1U << 31);
    if (magnitude == 0) return {kOne | sign, 1};
    if (magnitude >= core::kInfinityBits) return {kOne | sign | bf16_power(128), 1};
    const int lift = magnitude >> 23 == 0 ? 32 : 0;
    const std::uint32_t bits = core::bits_of(lift == 0 ? scale : scale * 0x1p32F);
    const int exponent = static_cast<int>(bits >> 23 & 0xFF) - 127 - lift + 120;
    const int first = exponent < 127 ? exponent : 127;
    return {bf16_power(exponent - first) << 16 | sign | bf16_power(first),
            core::float_of((bits & 0x7FFFFFU) | core::bits_of(1))};
  }

  /// Where the tile has the one for these rows and this half of k.
  static __device__ int offset(unsigned thread, int half) {
    return kFp8CodeBytes + (thread / 64 * 2 + half) * sizeof(SplitScale);
  }
};

/// Where pair `p` of 32 k lies in its word.
__device__ constexpr bool is_in_even_bytes(int p) { return p == 1 || p == 2; }

struct Fp8Packing {
  static constexpr int kCodeBits = 8;

  static __device__ void put_pair(std::uint32_t* words, int half, int row, int p,
                                  std::uint32_t first, std::uint32_t second) {
    words[4 * half + p / 2 * 2 + row] |= (first | second << 16) << (is_in_even_bytes(p) ? 0 : 8);
  }

  static __device__ std::uint32_t get_pair(const std::uint32_t* words, int half, int row, int p) {
    const std::uint32_t pair = words[4 * half + p / 2 * 2 + row] >> (is_in_even_bytes(p) ? 0 : 8);
    return (pair & 0xFF) | (pair >> 8 & 0xFF00);
  }

  static __device__ void put_scales(std::byte* tile, const core::Matrix& w, TileThread place) {
    const int half = place.thread % 64;
    if (half >= 2) return;
    const core::Index at = place.at(0, 32 * half);
    SplitScale scale = block_scale(w, at);
    const float first = block_scale(w, {at.group, at.row, at.col / 128 * 128}).significand;
    if (scale.significand != first || scale.powers >> 16 != bf16_power(0)) scale.significand *= -1;
    *reinterpret_cast<SplitScale*>(tile + SplitScale::offset(place.thread, half)) = scale;
  }

  /// They are all kept after the tiles.
  static __device__ void get_scales(const std::byte*, const core::Matrix&, TileThread,
                                    const core::Destination&) {}

  static __device__ float row_factor(const core::Matrix& w, core::Index row) {
    return has_row_scales(w) ? scale_at(w, row) : 1;
  }

 private:
  static __device__ bool has_row_scales(const core::Matrix& w) {
    return w.scaling.block.rows == 1 && w.rows > 1;
  }

  static __device__ float scale_at(const core::Matrix& w, core::Index at) {
    return core::BlockCodec(w, core::block_of(w.scaling, clamped(w, at))).scale();
  }

  static __device__ SplitScale block_scale(const core::Matrix& w, core::Index at) {
    return SplitScale::of(has_row_scales(w) ? 1 : scale_at(w, at));
  }
};

struct Fp8Decoder : DecoderDefaults {
  static constexpr bool kLoadsScales = true;
  static constexpr bool kHasRowFactors = true;
  static constexpr bool kHasSignificands = true;

  struct Share {
    uint4 codes[2];
    std::uint32_t powers[2];
  };

  static __device__ Share load_share(const std::byte* tile, unsigned thread) {
    return {{ptx::ld_shared_v4(tile + 16 * thread),
             ptx::ld_shared_v4(tile + kFp8CodeBytes / 2 + 16 * thread)},
            {ptx::ld_shared(tile + SplitScale::offset(thread, 0)),
             ptx::ld_shared(tile + SplitScale::offset(thread, 1))}};
  }

  static __device__ float load_significand(const std::byte* tile, unsigned thread, int half) {
    const std::byte* scale = tile + SplitScale::offset(thread, half);
    return core::float_of(ptx::ld_shared(scale + offsetof(SplitScale, significand)) & ~(1U << 31));
  }

  template <int kTiles>
  static __device__ __forceinline__ uint4 load_scales(const std::byte* tiles, unsigned lane) {
    return {ptx::ld_shared(tiles + lane / 4 % kTiles * kFp8TileBytes + kFp8CodeBytes +
                           lane % 4 * sizeof(SplitScale) + offsetof(SplitScale, significand)),
            0, 0, 0};
  }

  static __device__ bool has_rare_scale(uint4 scales) { return scales.x >> 31 != 0; }

  template <bool kAnyScale>
  static __device__ __forceinline__ void decode(Fragment* fragments, const Share& share, int half) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const std::uint32_t word = word_of(share.codes[half], i / 4 * 2 + i % 2);
      std::uint32_t& fragment = fragments[i / 4][i % 4];
      fragment = ptx::mul_bf16x2(e4m3_pair(word, is_in_even_bytes(i / 2)),
                                 ptx::repeat_half(share.powers[half], 0));
      if (kAnyScale) fragment = ptx::mul_bf16x2(fragment, ptx::repeat_half(share.powers[half], 1));
      ptx::pin(fragment);
    }
  }
};

}  // namespace nybl::hopper

// Packed NVFP4. Codes lie as MXFP4's do. Each quad of threads then has a word of scales for each
// half of k, whose byte 2s + h is for its row h and the half's block s.
//
// A scale's sign is moved to its codes, which halves the work of widening it. Code times scale is
// exact in BF16. The global scale is the row's factor.
#pragma once

#include "hopper/operands/decoder.cuh"

namespace nybl::hopper {

/// Fragments are this many binades too small, so that a scale's factor is a finite BF16.
inline constexpr int kNvfp4Headroom = 8;

struct Nvfp4Packing {
  static constexpr int kCodeBits = 4;

  static __device__ void put_pair(std::uint32_t* words, int half, int row, int p,
                                  std::uint32_t first, std::uint32_t second) {
    words[2 * half + row] |= deposit_pair(pair_of_byte(first | second << 4), p);
  }

  /// As the format stores it.
  static __device__ std::uint32_t get_pair(const std::uint32_t* words, int half, int row, int p) {
    return byte_of_pair(extract_pair(words[2 * half + row], p));
  }

  /// What a pair of codes differs by from the format's own, given the matrix or given the tile.
  static __device__ std::uint32_t moved_signs(const core::Matrix& w, core::Index at) {
    return signs_for(core::element<std::byte>(w.scales, core::block_of(w.scaling, clamped(w, at))));
  }

  static __device__ std::uint32_t moved_signs(const std::byte* tile, TileThread place, int half,
                                              int row, int p) {
    return signs_for(tile[kPackedCodeBytes + 8 * place.quad() + 4 * half + p / 2 * 2 + row]);
  }

  static __device__ void put_scales(std::byte* tile, const core::Matrix& w, TileThread place) {
    for_each_scale(place, [&](int offset, core::Index at) {
      tile[offset] = core::element<std::byte>(w.scales, core::block_of(w.scaling, clamped(w, at)));
    });
  }

  static __device__ void get_scales(const std::byte* tile, const core::Matrix& w, TileThread place,
                                    const core::Destination& out) {
    for_each_scale(place, [&](int offset, core::Index at) {
      if (!is_inside(w, at)) return;
      core::element<std::byte>(out.scales, core::block_of(w.scaling, at)) = tile[offset];
    });
  }

  static __device__ float row_factor(const core::Matrix& w, core::Index row) {
    return core::element<float>(w.global_scales, {0, 0, row.group}) * (1 << kNvfp4Headroom);
  }

 private:
  static __device__ std::uint32_t signs_for(std::byte scale) {
    return std::to_integer<unsigned>(scale) >> 7 == 0 ? 0 : 0x88;
  }

  template <class Visit>
  static __device__ void for_each_scale(TileThread place, Visit visit) {
    for (int row = 0; row < 2; ++row) {
      visit(kPackedCodeBytes + 2 * place.thread + row, place.at(row, place.thread % 4 * 16));
    }
  }
};

struct Nvfp4Decoder : DecoderDefaults {
  static constexpr bool kHasRowFactors = true;

  struct Share {
    uint4 codes;
    uint2 scales;
  };

  static __device__ Share load_share(const std::byte* tile, unsigned thread) {
    return {ptx::ld_shared_v4(tile + 16 * thread),
            ptx::ld_shared_v2(tile + kPackedCodeBytes + 2 * first_of_quad(thread))};
  }

  template <bool kAnyScale>
  static __device__ __forceinline__ void decode(Fragment* fragments, const Share& share, int half) {
    // Scales come 2^120 too small and codes 2^126, which takes two steps to make up for.
    constexpr std::uint32_t kStep = bf16_power((120 + 126 - kNvfp4Headroom) / 2) * 0x10001U;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const std::uint32_t four = half == 0 ? share.scales.x : share.scales.y;
      const std::uint32_t scales = (row == 0 ? four << 4 : four >> 4) & 0x07F007F0U;
      const std::uint32_t factors = ptx::mul_bf16x2(ptx::mul_bf16x2(scales, kStep), kStep);
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        std::uint32_t& fragment = fragments[p / 2][p % 2 * 2 + row];
        fragment = ptx::mul_bf16x2(extract_pair(word_of(share.codes, 2 * half + row), p),
                                   ptx::repeat_half(factors, p / 2));
        ptx::pin(fragment);
      }
    }
  }
};

}  // namespace nybl::hopper

// How `pack` stores MXFP4 weights: in the order in which wgmma wants them in registers.
//
// A matrix is cut into packed tiles of 64 rows × 64 k, zero-padded, and stored [group][row][k], so
// that a stage is one contiguous copy. A packed tile holds four words of codes for each thread of a
// warpgroup, then a word of four scales for each quad of threads. Thread t owns rows r = 16·(t/32)
// + t%32/4 and r + 8. Its word, or scale byte, 2b + h belongs to row r + 8h and to the packed
// tile's block b, and pair p of that word is k = 32b + 8p + 2·(t%4) and the k after it.
//
// A group's tiles are followed by its rows' factors, their spans, and the widest of those;
// see convert/tier.h.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"

namespace nybl::hopper {

inline constexpr int kPackedSide = 64;
inline constexpr int kPackedCodeBytes = kPackedSide * kPackedSide / 2;
inline constexpr int kPackedTileBytes = kPackedCodeBytes + kPackedSide * 2;

struct PackedGrid {
  std::int64_t down;
  std::int64_t across;

  NYBL_HOST_DEVICE PackedGrid(std::int64_t rows, std::int64_t cols)
      : down((rows + kPackedSide - 1) >> 6), across((cols + kPackedSide - 1) >> 6) {}

  NYBL_HOST_DEVICE std::int64_t offset(std::int64_t group, std::int64_t tile_row,
                                       std::int64_t tile_col) const {
    return group * bytes() + (tile_row * across + tile_col) * kPackedTileBytes;
  }

  NYBL_HOST_DEVICE std::int64_t factors() const { return down * across * kPackedTileBytes; }
  NYBL_HOST_DEVICE std::int64_t spans() const { return factors() + down * kPackedSide * 4; }
  NYBL_HOST_DEVICE std::int64_t widest_span() const { return spans() + down * kPackedSide * 2; }
  /// Of a group, in whole cache lines.
  NYBL_HOST_DEVICE std::int64_t bytes() const { return widest_span() + 128; }
};

/// Where a code's bits lie in a BF16 pair that holds its value times 2^-126, subnormals included.
inline constexpr std::uint32_t kPairBits = 0x81C081C0U;

/// Pairs 0 to 2 lie whole in a packed word, at rotations that interlock. Pair 3 has the bits left:
/// from the lowest, its upper exponent bit, sign, mantissa and lower exponent bit.
inline constexpr std::uint32_t kScatteredBits = 0x001B001BU;

/// Pair `p` of a packed word. All four take 8 instructions.
NYBL_HOST_DEVICE constexpr std::uint32_t extract_pair(std::uint32_t word, int p) {
  const std::uint32_t rotated = word >> 6 | word << 26;
  switch (p) {
    case 0:
      return rotated & kPairBits;
    case 1:
      return rotated << 3 & kPairBits;
    case 2:
      return word & kPairBits;
    default:  // Three shifts at once. No two copies meet, so nothing carries.
      return (word & kScatteredBits) * (1U << 3 | 1U << 8 | 1U << 14) & kPairBits;
  }
}

/// The inverse of `extract_pair`.
NYBL_HOST_DEVICE constexpr std::uint32_t deposit_pair(std::uint32_t pair, int p) {
  switch (p) {
    case 0:
      return pair << 6 | pair >> 26;
    case 1:
      return pair << 3 | pair >> 29;
    case 2:
      return pair;
    default:
      return (pair >> 3 & 0x00180018U) | (pair >> 8 & 0x00010001U) | (pair >> 14 & 0x00020002U);
  }
}

/// The pair for a plain byte of two codes.
NYBL_HOST_DEVICE constexpr std::uint32_t pair_of_byte(std::uint32_t byte) {
  return (byte * 0x1001U & 0x000F000FU) * 0x1040U & kPairBits;
}

/// The pair for codes `p` and `p + 4` of a plain word.
NYBL_HOST_DEVICE constexpr std::uint32_t plain_pair(std::uint32_t word, int p) {
  return (word >> p / 2 * 8 & 0x000F000FU << p % 2 * 4) * (0x1040U >> p % 2 * 4) & kPairBits;
}

/// Which pair of a row of activations meets that pair of a row's `word`; see plain_mxfp4.cuh.
NYBL_HOST_DEVICE constexpr std::int64_t interleaved_pair(std::int64_t word, int p) {
  return word / 16 * 64 + word % 4 * 16 + 4 * p + word / 4 % 4;
}

NYBL_HOST_DEVICE constexpr std::uint32_t byte_of_pair(std::uint32_t pair) {
  const std::uint32_t codes = (pair >> 6 | pair >> 12) & 0x000F000FU;
  return (codes | codes >> 12) & 0xFFU;
}

}  // namespace nybl::hopper

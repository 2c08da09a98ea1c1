// From a word of packed MXFP4 (see packed_layout.h) to eight E4M3 values, without loss.
#pragma once

#include <cstdint>

#include "hopper/convert/tier.h"
#include "hopper/operands/packed_layout.h"

namespace nybl::hopper {

/// The level of a row's largest scale. Down to level 0, every code is a normal E4M3.
inline constexpr int kTopLevel = 11;

/// Nibble i of `selectors` picks byte i of the result from the eight in `low` and `high`.
NYBL_HOST_DEVICE std::uint32_t prmt(std::uint32_t low, std::uint32_t high,
                                    std::uint32_t selectors) {
  std::uint32_t picked = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selectors));
#else
  for (int i = 0; i < 4; ++i) {
    const std::uint32_t index = selectors >> 4 * i & 7;
    picked |= ((index < 4 ? low : high) >> index % 4 * 8 & 0xFF) << 8 * i;
  }
#endif
  return picked;
}

/// Each byte's low nibble from `low`, and its high one from `high`. The compiler takes two steps.
NYBL_HOST_DEVICE std::uint32_t join_nibbles(std::uint32_t low, std::uint32_t high) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, 0x0F0F0F0F, 0xE4;" : "+r"(low) : "r"(high));
  return low;
#else
  return (low & 0x0F0F0F0FU) | (high & 0xF0F0F0F0U);
#endif
}

struct EightBytes {
  std::uint32_t first;
  std::uint32_t second;
};

/// The codes' values times 2^(level − 5). Zeros stay zeros at any level.
NYBL_HOST_DEVICE EightBytes fold_word(std::uint32_t word, std::uint32_t level) {
  constexpr std::uint32_t kSigns = 0x80808080U;
  const std::uint32_t small = 0x14100800U + level * 0x08080800U;              // 0, 0.5, 1, 1.5
  const std::uint32_t large = 0x24201C18U + level * 0x08080808U;              // 2, 3, 4, 6
  const std::uint32_t last = (word & kScatteredBits) * (1U << 9 | 1U << 14);  // In top nibbles.
  // A nibble each for pairs 1 and 0, at their even k and then at their odd k; and so for 2 and 3.
  const std::uint32_t magnitudes =
      prmt(join_nibbles(word >> 1, word), join_nibbles(word << 2, last), 0x7531) & 0x77777777U;
  return {prmt(small, large, magnitudes) | (prmt(word << 5, word << 2, 0x4062) & kSigns),
          prmt(small, large, magnitudes >> 16) | (prmt(word, last, 0x7351) & kSigns)};
}

/// `fold_word` leaves a block's k out of order, so the activations follow. This is the k that
/// wgmma finds at `place` of the 32.
NYBL_HOST_DEVICE constexpr int folded_k(int place) {
  const int pair = place < 16 ? 1 - place % 2 : 2 + place % 2;
  return 8 * pair + place / 4 % 4 * 2 + place / 2 % 2;
}

}  // namespace nybl::hopper

// A model of cpu/isa/matrix_instructions.h, after the pseudocode in Intel's manual: the order of
// its sums, subnormals read and written as zeros, and a trap where the processor would fault.
#pragma once

#include <xmmintrin.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "formats/small_floats.h"

namespace nybl::cpu::micro {
namespace {

struct TileFile {
  std::uint8_t header[16];
  std::uint16_t row_bytes[16];
  std::uint8_t rows[16];
  std::uint32_t words[8][16][16];
};

thread_local TileFile tiles;

inline void require(bool condition) {
  if (!condition) __builtin_trap();
}

/// Sets MXCSR's FTZ and DAZ. The barriers keep the arithmetic in between.
struct FlushSubnormals {
  FlushSubnormals() {
    _mm_setcsr(0x9FC0);
    asm volatile("" : : : "memory");
  }
  ~FlushSubnormals() {
    asm volatile("" : : : "memory");
    _mm_setcsr(saved);
  }
  unsigned saved = _mm_getcsr();
};

/// sums[i] += a[i·step]·b[i] for one half of each of 16 words, rounded once.
[[gnu::noinline]] inline void add_products(float* sums, const std::uint32_t* a, int step,
                                           const std::uint32_t* b, int half) {
  const auto value = [=](std::uint32_t word) -> double {
    return __builtin_bit_cast(float, word >> 16 * half << 16);
  };
  for (int i = 0; i < 16; ++i)
    sums[i] = static_cast<float>(sums[i] + value(a[i * step]) * value(b[i]));
}

template <class Floats, class Words>
[[gnu::noinline]] Floats vdpbf16ps(Floats sums, Words a, Words b) {
  const FlushSubnormals mode;
  for (const int half : {1, 0}) {
    add_products(reinterpret_cast<float*>(&sums), reinterpret_cast<std::uint32_t*>(&a), 1,
                 reinterpret_cast<std::uint32_t*>(&b), half);
  }
  return sums;
}

template <class Floats>
[[gnu::noinline]] Floats vcvtne2ps2bf16(Floats high, Floats low) {
  std::uint32_t words[32];
  std::memcpy(words, &low, sizeof low);
  std::memcpy(words + 16, &high, sizeof high);
  std::uint16_t halves[32];
  for (int i = 0; i < 32; ++i) {
    const std::uint32_t magnitude = words[i] & 0x7FFFFFFFU;
    halves[i] = magnitude < 0x800000U     ? words[i] >> 16 & 0x8000U
                : magnitude > 0x7F800000U ? words[i] >> 16 | 0x40U
                                          : (words[i] + 0x7FFFU + (words[i] >> 16 & 1U)) >> 16;
  }
  return __builtin_bit_cast(Floats, halves);
}

/// FP32 holds any product of two FP16 numbers, and rounding a difference through it changes
/// nothing.
template <class Halves, class Operation>
[[gnu::noinline]] Halves in_f16(Halves a, Halves b, const Operation& operation) {
  for (int i = 0; i < 32; ++i) {
    a[i] = core::F16::narrow(operation(core::F16::widen(a[i]), core::F16::widen(b[i])), false);
  }
  return a;
}

template <class Halves>
Halves vsubph(Halves a, Halves b) {
  return in_f16(a, b, [](float first, float second) { return first - second; });
}

template <class Halves>
Halves vmulph(Halves a, Halves b) {
  return in_f16(a, b, [](float first, float second) { return first * second; });
}

inline void tilerelease() { tiles = {}; }

inline void ldtilecfg(const void* config) {
  tiles = {};
  std::memcpy(&tiles, config, 64);
  for (int i = 0; i < 16; ++i) {
    require(tiles.header[i] == (i == 0 ? 1 : 0));
    require(tiles.rows[i] <= (i < 8 ? 16 : 0) && tiles.row_bytes[i] <= (i < 8 ? 64 : 0));
  }
}

template <int kTile>
void tileloadd(const void* source, std::int64_t stride) {
  require(tiles.rows[kTile] > 0);
  for (int row = 0; row < tiles.rows[kTile]; ++row) {
    std::memcpy(tiles.words[kTile][row], static_cast<const std::byte*>(source) + row * stride,
                tiles.row_bytes[kTile]);
  }
}

template <int kTile>
void tileloaddt1(const void* source, std::int64_t stride) {
  tileloadd<kTile>(source, stride);
}

template <int kTile>
void tilestored(void* target, std::int64_t stride) {
  require(tiles.rows[kTile] > 0);
  for (int row = 0; row < tiles.rows[kTile]; ++row) {
    std::memcpy(static_cast<std::byte*>(target) + row * stride, tiles.words[kTile][row],
                tiles.row_bytes[kTile]);
  }
}

template <int kTile>
void tilezero() {
  require(tiles.rows[kTile] > 0);
  std::memset(tiles.words[kTile], 0, sizeof tiles.words[kTile]);
}

template <int kSums, int kA, int kB>
void require_shapes() {
  require(tiles.rows[kSums] > 0 && tiles.rows[kSums] == tiles.rows[kA] &&
          tiles.row_bytes[kA] == 4 * tiles.rows[kB] &&
          tiles.row_bytes[kSums] == tiles.row_bytes[kB]);
}

template <int kSums, int kA, int kB>
void tdpbssd() {
  require_shapes<kSums, kA, kB>();
  for (int row = 0; row < tiles.rows[kSums]; ++row) {
    const auto* a = reinterpret_cast<const std::int8_t*>(tiles.words[kA][row]);
    for (int k = 0; k < tiles.row_bytes[kA]; ++k) {
      const auto* b = reinterpret_cast<const std::int8_t*>(tiles.words[kB][k / 4]);
      for (int i = 0; i < 16; ++i) tiles.words[kSums][row][i] += a[k] * b[4 * i + k % 4];
    }
  }
}

template <int kSums, int kA, int kB>
void tdpbf16ps() {
  require_shapes<kSums, kA, kB>();
  const FlushSubnormals mode;
  for (int row = 0; row < tiles.rows[kSums]; ++row) {
    float halves[2][16] = {};
    for (int step = 0; step < 2 * tiles.rows[kB]; ++step) {
      add_products(halves[step % 2], &tiles.words[kA][row][step / 2], 0, tiles.words[kB][step / 2],
                   step % 2);
    }
    for (int i = 0; i < 16; ++i) {
      std::uint32_t& sum = tiles.words[kSums][row][i];
      sum = __builtin_bit_cast(std::uint32_t,
                               __builtin_bit_cast(float, sum) + (halves[0][i] + halves[1][i]));
    }
  }
}

}  // namespace
}  // namespace nybl::cpu::micro

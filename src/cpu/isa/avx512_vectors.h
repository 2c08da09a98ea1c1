// What all the sets with AVX-512 share.
#pragma once

#include <cstdint>

#include "cpu/isa/avx512_intrinsics.h"
#include "cpu/micro/vectors.h"

namespace nybl::cpu::micro {
namespace {

struct Avx512Vectors {
  using Floats [[gnu::vector_size(64)]] = float;
  using Ints [[gnu::vector_size(64)]] = std::int32_t;
  using Words [[gnu::vector_size(64)]] = std::uint32_t;
  using Bytes [[gnu::vector_size(64)]] = std::uint8_t;

  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static Floats permute(Floats values, Words indices) {
    return _mm512_maskz_permutexvar_ps(0xFFFF, as<__m512i>(indices), values);
  }

  static Words shuffle(Words table, Words indices) {
    return as<Words>(_mm512_shuffle_epi8(as<__m512i>(table), as<__m512i>(indices)));
  }

  static Words interleave(Words low, Words high, int half) {
    return as<Words>(half == 0 ? _mm512_unpacklo_epi8(as<__m512i>(low), as<__m512i>(high))
                               : _mm512_unpackhi_epi8(as<__m512i>(low), as<__m512i>(high)));
  }
};

}  // namespace
}  // namespace nybl::cpu::micro

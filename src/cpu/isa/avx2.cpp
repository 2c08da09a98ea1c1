// AVX2 with FMA.
#include <immintrin.h>

#include "cpu/micro/table.h"

namespace nybl::cpu {
namespace {

using micro::as;

struct Avx2 {
  using Floats [[gnu::vector_size(32)]] = float;
  using Ints [[gnu::vector_size(32)]] = std::int32_t;
  using Words [[gnu::vector_size(32)]] = std::uint32_t;
  using UnsignedShorts [[gnu::vector_size(32)]] = std::uint16_t;

  static constexpr int kVectors = 2;
  static constexpr int kFloatRows = 6;
  static constexpr int kIntegerRows = 4;
  static constexpr int kOffset = 12;  // One side of a byte product must be unsigned.

  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static Floats code_values(Words codes) {
    const Floats magnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    return as<Floats>(as<Words>(_mm256_permutevar8x32_ps(magnitudes, as<__m256i>(codes))) |
                      (codes << 28 & micro::kSignBit));
  }

  static Words doubled_values(Words codes) {
    const auto table = as<__m256i>(micro::doubled_code_table<Words>(kOffset));
    return as<Words>(_mm256_shuffle_epi8(table, as<__m256i>(codes)));
  }

  // Each half word sums half a block. It may wrap on the way, but ends at most at 16·12·127.
  static Ints dot(Ints sums, Words weights, Words x) {
    const __m256i pairs = _mm256_maddubs_epi16(as<__m256i>(weights), as<__m256i>(x));
    return micro::in_register(as<Ints>(as<UnsignedShorts>(sums) + as<UnsignedShorts>(pairs)));
  }
  static Ints total(Ints sums) {
    return as<Ints>(_mm256_madd_epi16(as<__m256i>(sums), _mm256_set1_epi16(1)));
  }
  static std::int32_t start(int first, int second) {
    return -kOffset * second * 0x10000 | (-kOffset * first & 0xFFFF);
  }
};

}  // namespace

constinit const Kernels avx2_kernels = micro::make_kernels<Avx2>();

}  // namespace nybl::cpu

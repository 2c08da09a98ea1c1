// AVX2 with FMA.
#include <immintrin.h>

#include "cpu/micro/one_row.h"
#include "cpu/micro/table.h"

namespace nybl::cpu {
namespace {

using micro::as;

struct Avx2 {
  using Floats [[gnu::vector_size(32)]] = float;
  using Ints [[gnu::vector_size(32)]] = std::int32_t;
  using Words [[gnu::vector_size(32)]] = std::uint32_t;
  using Bytes [[gnu::vector_size(32)]] = std::uint8_t;
  using UnsignedShorts [[gnu::vector_size(32)]] = std::uint16_t;

  static constexpr int kVectors = 2;
  static constexpr int kFloatRows = 6;
  static constexpr int kIntegerRows = 4;
  static constexpr int kOffset = 12;  // One side of a byte product must be unsigned.

  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static Words shuffle(Words table, Words indices) {
    return as<Words>(_mm256_shuffle_epi8(as<__m256i>(table), as<__m256i>(indices)));
  }

  static Words interleave(Words low, Words high, int half) {
    return as<Words>(half == 0 ? _mm256_unpacklo_epi8(as<__m256i>(low), as<__m256i>(high))
                               : _mm256_unpackhi_epi8(as<__m256i>(low), as<__m256i>(high)));
  }

  // Byte shuffles look up the two bytes of each value as BF16. All eight calls for one vector share
  // them, which leaves about three instructions for each.
  static Floats code_values(Words words, int index) {
    using micro::Bytes16;
    constexpr Bytes16 kLow = {0, 0, 0x80, 0xC0, 0, 0x40, 0x80, 0xC0,
                              0, 0, 0x80, 0xC0, 0, 0x40, 0x80, 0xC0};
    constexpr Bytes16 kHigh = {0,    0x3F, 0x3F, 0x3F, 0x40, 0x40, 0x40, 0x40,
                               0x80, 0xBF, 0xBF, 0xBF, 0xC0, 0xC0, 0xC0, 0xC0};
    const Words codes = micro::by_halves<Avx2>(words) >> index % 2 * 4 & 0x0F0F0F0FU;
    const Words pairs = interleave(shuffle(micro::repeated<Words>(kLow), codes),
                                   shuffle(micro::repeated<Words>(kHigh), codes), index / 4);
    return micro::bf16_value<Floats>(pairs, index % 4 / 2);
  }

  static Floats e4m3_values(Words words, int index) {
    return micro::bf16_value<Floats>(micro::e4m3_pairs<Avx2>(words, index / 2), index % 2);
  }

  static Floats lifted_code_values(Words words, int index) {
    const Words doubled =
        shuffle(micro::doubled_code_table<Words>(0), words >> index % 2 * 4 & 0x0F0F0F0FU);
    const Words to_top = (Words{0, 4, 8, 12, 0, 4, 8, 12} + index / 2) << 24 | 0x808080U;
    const Words top = index / 2 == 0   ? doubled << 24
                      : index / 2 == 3 ? doubled & 0xFF000000U
                                       : shuffle(doubled, to_top);
    return __builtin_convertvector(as<Ints>(top), Floats);
  }

  static bool any(Ints mask) { return _mm256_movemask_ps(as<__m256>(mask)) != 0; }

  static Words doubled_values(Words codes) {
    return shuffle(micro::doubled_code_table<Words>(kOffset), codes);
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

constinit const Kernels avx2_kernels = micro::make_kernels<Avx2>(micro::OneRow<Avx2>::run);

}  // namespace nybl::cpu

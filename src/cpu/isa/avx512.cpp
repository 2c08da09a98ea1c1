// AVX-512 with VNNI.
#include "cpu/isa/avx512_vectors.h"
#include "cpu/micro/table.h"

namespace nybl::cpu {
namespace {

using micro::as;

struct Avx512 : micro::Avx512Vectors {
  static constexpr int kVectors = 4;
  static constexpr int kFloatRows = 6;
  static constexpr int kIntegerRows = 3;
  static constexpr int kOffset = 12;  // One side of a byte product must be unsigned.

  static Floats code_values(Words words, int index) {
    const Floats values = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.F, -0.5, -1, -1.5, -2, -3, -4, -6};
    return permute(values, words >> 4 * index);
  }

  static Floats e4m3_values(Words words, int index) {
    return micro::bf16_value<Floats>(micro::e4m3_pairs<Avx512>(words, index / 2), index % 2);
  }

  static Words doubled_values(Words codes) {
    return shuffle(micro::doubled_code_table<Words>(kOffset), codes);
  }

  static Ints dot(Ints sums, Words weights, Words x) {
    return as<Ints>(_mm512_dpbusd_epi32(as<__m512i>(sums), as<__m512i>(weights), as<__m512i>(x)));
  }
  static Ints total(Ints sums) { return sums; }
  static std::int32_t start(int first, int second) { return -kOffset * (first + second); }
};

}  // namespace

constinit const Kernels avx512_kernels = micro::make_kernels<Avx512>();

}  // namespace nybl::cpu

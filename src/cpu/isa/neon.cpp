// Arm NEON with the dot product extension.
#include <arm_neon.h>

#include "cpu/micro/table.h"

namespace nybl::cpu {
namespace {

using micro::as;

struct Neon {
  using Floats [[gnu::vector_size(16)]] = float;
  using Ints [[gnu::vector_size(16)]] = std::int32_t;
  using Words [[gnu::vector_size(16)]] = std::uint32_t;

  static constexpr int kVectors = 4;
  static constexpr int kFloatRows = 5;
  static constexpr int kIntegerRows = 3;

  static Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

  static Floats code_values(Words words, int index) {
    // Each code goes to its word's top byte, where its doubled value is a fixed-point number.
    return vcvtq_n_f32_s32(as<Ints>(doubled_values((words >> 4 * index & 15U) << 24)), 25);
  }

  static Floats e4m3_values(Words words, int index) {
    return micro::e4m3_value<Floats>(words >> 8 * index);
  }

  static Words doubled_values(Words codes) {
    const auto table = as<int8x16_t>(micro::doubled_code_table<Words>(0));
    return as<Words>(vqtbl1q_s8(table, as<uint8x16_t>(codes)));
  }

  static Ints dot(Ints sums, Words weights, Words x) {
    return vdotq_s32(sums, as<int8x16_t>(weights), as<int8x16_t>(x));
  }
  static Ints total(Ints sums) { return sums; }
  static std::int32_t start(int /*first*/, int /*second*/) { return 0; }
};

}  // namespace

constinit const Kernels neon_kernels = micro::make_kernels<Neon>();

}  // namespace nybl::cpu

// Any processor: 128-bit vectors, which the compiler maps to whatever the baseline has.
#include "cpu/micro/table.h"

namespace nybl::cpu {
namespace {

using micro::as;

struct Portable {
  using Floats [[gnu::vector_size(16)]] = float;
  using Ints [[gnu::vector_size(16)]] = std::int32_t;
  using Words [[gnu::vector_size(16)]] = std::uint32_t;
  using Shorts [[gnu::vector_size(16)]] = std::int16_t;
  using UnsignedShorts [[gnu::vector_size(16)]] = std::uint16_t;
  using Bytes [[gnu::vector_size(16)]] = std::int8_t;

  static constexpr int kVectors = 4;
  static constexpr int kFloatRows = 2;
  static constexpr int kIntegerRows = 2;

  static Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
  static Floats code_values(Words words, int index) {
    return micro::code_value<Floats>(words >> 4 * index);
  }
  static Floats e4m3_values(Words words, int index) {
    return micro::e4m3_value<Floats>(words >> 8 * index);
  }
  static Words doubled_values(Words codes) {
    return as<Words>(micro::doubled_codes(as<Bytes>(codes)));
  }

  // Half a block's sum is at most 16·12·127, so each half word can hold one.
  static Ints dot(Ints sums, Words weights, Words x) {
    const auto low = [](Words bytes) { return as<Shorts>(as<UnsignedShorts>(bytes) << 8) >> 8; };
    const auto high = [](Words bytes) { return as<Shorts>(bytes) >> 8; };
    return as<Ints>(as<Shorts>(sums) + low(weights) * low(x) + high(weights) * high(x));
  }
  static Ints total(Ints sums) { return (as<Ints>(as<Words>(sums) << 16) >> 16) + (sums >> 16); }
  static std::int32_t start(int /*first*/, int /*second*/) { return 0; }
};

}  // namespace

constinit const Kernels portable_kernels = micro::make_kernels<Portable>();

}  // namespace nybl::cpu

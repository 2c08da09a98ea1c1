#include "support/floats.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace nybl::support {
namespace {

/// A 16-bit IEEE-style format.
struct Half {
  int fraction_bits;
  int bias;

  int infinity() const { return (2 * bias + 1) << fraction_bits; }

  double decode(std::uint16_t bits) const {
    const int magnitude = bits & 0x7FFF;
    if (magnitude > infinity()) return std::numeric_limits<double>::quiet_NaN();
    const int exponent = std::max(magnitude >> fraction_bits, 1);
    const int significand = magnitude - ((exponent - 1) << fraction_bits);
    const double value = magnitude == infinity()
                             ? std::numeric_limits<double>::infinity()
                             : std::ldexp(significand, exponent - bias - fraction_bits);
    return bits == magnitude ? value : -value;
  }

  std::uint16_t encode(double value) const {
    if (std::isnan(value)) return 0x7FFF;
    const double magnitude = std::min(std::abs(value), std::ldexp(1.0, bias + 1));
    const int exponent = std::max(std::ilogb(magnitude), 1 - bias);
    // The significand's leading one, or a carry out of it, adds to the exponent field.
    const auto significand = std::lrint(std::ldexp(magnitude, fraction_bits - exponent));
    const auto bits = ((exponent + bias - 1) << fraction_bits) + significand;
    return static_cast<std::uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0));
  }
};

constexpr Half kBf16{.fraction_bits = 7, .bias = 127};
constexpr Half kF16{.fraction_bits = 10, .bias = 15};

template <class T>
T read(const void* element) {
  T value{};
  std::memcpy(&value, element, sizeof value);
  return value;
}

template <class T>
void write(void* element, T value) {
  std::memcpy(element, &value, sizeof value);
}

}  // namespace

double load(const void* element, DType dtype) {
  switch (dtype) {
    case DType::bf16:
      return kBf16.decode(read<std::uint16_t>(element));
    case DType::f16:
      return kF16.decode(read<std::uint16_t>(element));
    case DType::f32:
      return read<float>(element);
    case DType::f64:
      return read<double>(element);
    case DType::i32:
      return read<std::int32_t>(element);
    case DType::i64:
      return static_cast<double>(read<std::int64_t>(element));
    case DType::u8:
      return read<std::uint8_t>(element);
    case DType::mxfp4:
    case DType::fp8:
    case DType::nvfp4:
    case DType::int4:
      break;
  }
  throw Error("load: expected the type of a tensor");
}

void store(void* element, DType dtype, double value) {
  switch (dtype) {
    case DType::bf16:
      return write(element, kBf16.encode(value));
    case DType::f16:
      return write(element, kF16.encode(value));
    case DType::f32:
      return write(element, static_cast<float>(value));
    case DType::f64:
      return write(element, value);
    case DType::i32:
      return write(element, static_cast<std::int32_t>(value));
    case DType::i64:
      return write(element, static_cast<std::int64_t>(value));
    case DType::u8:
      return write(element, static_cast<std::uint8_t>(value));
    case DType::mxfp4:
    case DType::fp8:
    case DType::nvfp4:
    case DType::int4:
      break;
  }
  throw Error("store: expected the type of a tensor");
}

double round_to(DType dtype, double value) {
  std::uint64_t element = 0;
  store(&element, dtype, value);
  return load(&element, dtype);
}

}  // namespace nybl::support

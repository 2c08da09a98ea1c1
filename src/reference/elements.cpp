#include "reference/elements.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <variant>

#include "formats/table.h"

namespace nybl::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

std::int64_t offset(const Tensor& tensor, const Dims& index) {
  std::int64_t result = 0;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    result += index[kMaxRank - tensor.rank + dim] * tensor.strides[dim];
  }
  return result;
}

template <class T>
T at(const Tensor& tensor, const Dims& index) {
  return static_cast<const T*>(tensor.data)[offset(tensor, index)];
}

template <class T>
void put(const MutableTensor& tensor, const Dims& index, T value) {
  static_cast<T*>(tensor.data)[offset(tensor, index)] = value;
}

double from_f16(std::uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  double magnitude =
      exponent == 0 ? fraction * 0x1p-24 : (1024 + fraction) * 0x1p-25 * (1U << exponent);
  if (exponent == 31) magnitude = fraction == 0 ? kInfinity : kNan;
  return bits >> 15 != 0 ? -magnitude : magnitude;
}

/// The bits of a 16-bit float with this many fraction bits.
std::uint16_t to_half(double value, int fraction_bits) {
  if (std::isnan(value)) return 0x7FFF;
  const int bias = (1 << (14 - fraction_bits)) - 1;
  const int infinity = (2 * bias + 1) << fraction_bits;
  const int exponent = std::clamp(std::ilogb(value), 1 - bias, bias);
  // Floats count up with their bits: whole binades first, then steps within this one.
  const double steps = std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent));
  const double bits = std::min<double>(((exponent + bias - 1) << fraction_bits) + steps, infinity);
  return static_cast<std::uint16_t>(bits + (std::signbit(value) ? 0x8000 : 0));
}

/// The byte at `position` of a matrix that is read in row-major order.
std::uint8_t shuffled_byte(const Tensor& tensor, std::int64_t group, std::int64_t position) {
  const std::int64_t length = tensor.shape[tensor.rank - 1];
  return at<std::uint8_t>(tensor, {group, position / length, position % length});
}

std::uint8_t code_byte(const MXFP4& q, std::int64_t group, std::int64_t row, std::int64_t byte) {
  if (!q.preshuffled) return at<std::uint8_t>(q.codes, {group, row, byte});
  const std::int64_t blocks = q.codes.shape[q.codes.rank - 1] / 16;
  return shuffled_byte(q.codes, group,
                       ((row / 16 * blocks + byte / 16) * 16 + row % 16) * 16 + byte % 16);
}

std::uint8_t scale_byte(const MXFP4& q, std::int64_t group, std::int64_t row, std::int64_t block) {
  if (!q.preshuffled) return at<std::uint8_t>(q.scales, {group, row, block});
  const std::int64_t tile = row / 32 * (q.scales.shape[q.scales.rank - 1] / 8) + block / 8;
  const std::int64_t word = (tile * 4 + block % 4) * 16 + row % 16;
  return shuffled_byte(q.scales, group, (word * 2 + block % 8 / 4) * 2 + row % 32 / 16);
}

int nibble(const Tensor& codes, std::int64_t group, std::int64_t row, std::int64_t col) {
  return at<std::uint8_t>(codes, {group, row, col / 2}) >> (col % 2 * 4) & 15;
}

// Each kind of operand has these two, or `std::visit` does not compile.

Dims extents_of(const Tensor& tensor) {
  Dims result{1, 1, 1};
  std::copy_n(tensor.shape.begin(), tensor.rank, result.end() - tensor.rank);
  return result;
}

void decode_row(const Tensor& tensor, std::int64_t group, std::int64_t row, std::span<double> out) {
  for (std::int64_t col = 0; col < std::ssize(out); ++col) {
    out[col] = load(tensor, {group, row, col});
  }
}

/// Two codes to a byte.
Dims extents_of(const auto& q) requires requires { q.codes; }
{
  Dims result = extents_of(q.codes);
  result[2] *= 2;
  return result;
}

void decode_row(const MXFP4& q, std::int64_t group, std::int64_t row, std::span<double> out) {
  double scale = 0;
  for (std::int64_t col = 0; col < std::ssize(out); ++col) {
    if (col % 32 == 0) {
      const int byte = scale_byte(q, group, row, col / 32);
      scale = byte == 255 ? kNan : std::ldexp(1.0, byte - 127);
    }
    const int code = code_byte(q, group, row, col / 2) >> (col % 2 * 4) & 15;
    const double magnitude = kCodeValues[code & 7] * scale;
    out[col] = (magnitude >= 0x1p128 ? kInfinity : magnitude) * (code < 8 ? 1 : -1);
  }
}

Dims extents_of(const FP8& q) { return extents_of(q.values); }

void decode_row(const FP8& q, std::int64_t group, std::int64_t row, std::span<double> out) {
  double scale = 0;
  for (std::int64_t col = 0; col < std::ssize(out); ++col) {
    if (col % q.block.cols == 0) {
      scale = fp8_scale(q.scales, {group, row / q.block.rows, col / q.block.cols});
    }
    out[col] = from_e4m3(at<std::uint8_t>(q.values, {group, row, col})) * scale;
  }
}

void decode_row(const NVFP4& q, std::int64_t group, std::int64_t row, std::span<double> out) {
  const double global_scale = load(q.global_scale, {0, 0, group});
  double scale = 0;
  for (std::int64_t col = 0; col < std::ssize(out); ++col) {
    if (col % 16 == 0) scale = from_e4m3(at<std::uint8_t>(q.scales, {group, row, col / 16}));
    const int code = nibble(q.codes, group, row, col);
    out[col] = kCodeValues[code & 7] * (code < 8 ? 1 : -1) * scale * global_scale;
  }
}

void decode_row(const INT4& q, std::int64_t group, std::int64_t row, std::span<double> out) {
  if (out.empty()) return;
  const std::int64_t length = std::ssize(out) / extents_of(q.scales)[2];
  for (std::int64_t first = 0; first < std::ssize(out); first += length) {
    const Dims index{group, row, first / length};
    const int zero = q.zeros ? at<std::uint8_t>(*q.zeros, index) % 128 : 8;
    double values[16];
    for (int code = 0; code < 16; ++code) {
      values[code] = rounded((code - zero) * load(q.scales, index), q.scales.dtype);
    }
    for (std::int64_t col = first; col < first + length; ++col) {
      out[col] = values[nibble(q.codes, group, row, col)];
    }
  }
}

// The checks have refused these.
Dims extents_of(const Packed&) { core::unknown_case(); }
void decode_row(const Packed&, std::int64_t, std::int64_t, std::span<double>) {
  core::unknown_case();
}

}  // namespace

double load(const Tensor& tensor, const Dims& index) {
  switch (tensor.dtype) {
    case DType::bf16:
      return std::bit_cast<float>(std::uint32_t{at<std::uint16_t>(tensor, index)} << 16);
    case DType::f16:
      return from_f16(at<std::uint16_t>(tensor, index));
    case DType::f32:
      return at<float>(tensor, index);
    case DType::i32:
      return at<std::int32_t>(tensor, index);
    case DType::i64:
      return static_cast<double>(at<std::int64_t>(tensor, index));
    case DType::f64:
      return at<double>(tensor, index);
    case DType::u8:
      return at<std::uint8_t>(tensor, index);
    case DType::mxfp4:
    case DType::fp8:
    case DType::nvfp4:
    case DType::int4:
      break;
  }
  core::unknown_case();
}

void store(const MutableTensor& tensor, const Dims& index, double value) {
  switch (tensor.dtype) {
    case DType::bf16:
      return put(tensor, index, to_half(value, 7));
    case DType::f16:
      return put(tensor, index, to_half(value, 10));
    case DType::f32:
      return put(tensor, index, static_cast<float>(value));
    case DType::i32:
      return put(tensor, index, static_cast<std::int32_t>(value));
    case DType::u8:
      return put(tensor, index, static_cast<std::uint8_t>(value));
    case DType::i64:
      return put(tensor, index, static_cast<std::int64_t>(value));
    case DType::f64:
      return put(tensor, index, value);
    case DType::mxfp4:
    case DType::fp8:
    case DType::nvfp4:
    case DType::int4:
      break;
  }
  core::unknown_case();
}

double rounded(double value, DType dtype) {
  alignas(double) std::byte room[sizeof(double)];
  const MutableTensor cell(room, dtype, {}, {});
  store(cell, {}, value);
  return load(cell, {});
}

double from_e4m3(int byte) {
  const int exponent = byte >> 3 & 15;
  const int fraction = byte & 7;
  if (exponent == 15 && fraction == 7) return kNan;
  const double magnitude =
      exponent == 0 ? fraction * 0x1p-9 : (8 + fraction) * 0x1p-10 * (1U << exponent);
  return byte >> 7 != 0 ? -magnitude : magnitude;
}

double fp8_scale(const Tensor& scales, const Dims& index) {
  const double stored = load(scales, index);
  if (scales.dtype == DType::f32) return stored;
  return stored == 255 ? kNan : std::ldexp(1.0, static_cast<int>(stored) - 127);
}

Dims extents(const Operand& operand) {
  return std::visit([](const auto& kind) { return extents_of(kind); }, operand);
}

void load_row(const Operand& operand, std::int64_t group, std::int64_t row, std::span<double> out) {
  std::visit([&](const auto& kind) { decode_row(kind, group, row, out); }, operand);
}

}  // namespace nybl::reference

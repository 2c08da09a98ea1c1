// The checks that all operations share. Passing them costs no allocation and builds no string.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory_resource>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/backend.h"
#include "core/limits.h"
#include "core/overlap.h"
#include "core/problem.h"

namespace nybl::core {

class Types {
 public:
  constexpr Types(std::initializer_list<DType> dtypes) {
    for (const DType dtype : dtypes) *this = with(dtype);
  }

  constexpr Types with(DType dtype) const {
    Types result = *this;
    result.bits_ |= 1U << static_cast<unsigned>(dtype);
    return result;
  }

  constexpr bool contains(DType dtype) const {
    const auto index = static_cast<unsigned>(dtype);
    return index < kCapacity && (bits_ >> index & 1U) != 0;
  }

  constexpr Types with_quantized() const {
    Types result = *this;
    for (const FormatRow& row : kFormats) {
      if (row.is_quantized()) result = result.with(row.dtype);
    }
    return result;
  }

  static constexpr unsigned kCapacity = 32;

 private:
  std::uint32_t bits_ = 0;
};

inline constexpr Types kFloats{DType::bf16, DType::f16, DType::f32};

/// An expected dimension: any size up to `limit`, unless `size` is given.
struct Dim {
  const char* symbol = "";
  std::optional<std::int64_t> size{};
  std::int64_t limit = kMaxDimension;
};

struct Shape {
  int rank = 0;
  std::array<Dim, kMaxRank> dims{};

  Shape(std::initializer_list<Dim> inner) : Shape(std::nullopt, inner) {}
  Shape(const std::optional<Dim>& leading, std::initializer_list<Dim> inner) {
    if (leading) dims[rank++] = *leading;
    for (const Dim& dim : inner) dims[rank++] = dim;
  }
};

inline constexpr Dim kAnyExperts{"E", std::nullopt, kMaxExperts};

inline bool is_empty(const Dims& dims, int rank) {
  for (int dim = 0; dim < rank; ++dim) {
    if (dims[dim] == 0) return true;
  }
  return false;
}

template <class Void>
BasicArray<Void> array_of(const BasicTensor<Void>& tensor) {
  const auto stride = [&](int from_end) {
    return from_end <= tensor.rank ? tensor.strides[tensor.rank - from_end] : 0;
  };
  return {tensor.data, tensor.dtype, stride(3), stride(2), stride(1)};
}

enum class Purpose : std::uint8_t {
  call,
  query,      ///< For sizes and configs, which look at no pointer and no stride.
  reference,  ///< Unpacked operands in host memory; outputs may be f64.
};

/// Checks one call's arguments one by one, and at the end against each other.
class Arguments {
 public:
  Arguments(const char* operation, Purpose purpose);

  const char* operation() const { return operation_; }
  Purpose purpose() const { return purpose_; }
  Device device() const { return device_; }
  const Backend& backend() const;

  [[noreturn]] void fail(Name name, const std::string& expected, const std::string& got) const;

  /// The first argument sets the device, and the others must be on it.
  void expect_device(Name name, Device device);
  void expect_type(Name name, DType dtype, Types types) const;
  void expect_shape(Name name, const Dims& dims, int rank, const Shape& shape) const;
  /// For an enumeration whose last value is `last`.
  template <class Enum>
  void expect_known(Name name, Enum value, Enum last) const {
    if (value > last) fail(name, "a named value", std::to_string(static_cast<int>(value)));
  }

  Array input(Name name, const Tensor& tensor, Types types, const Shape& shape);
  MutableArray output(Name name, const MutableTensor& tensor, Types types, const Shape& shape);
  MutableArray float_output(Name name, const MutableTensor& tensor, const Shape& shape);

  /// `shape` counts elements, also for four-bit formats. These are defined in operands.cpp.
  Matrix matrix(Name name, const Tensor& tensor, Types types, const Shape& shape);
  Matrix matrix(Name name, const Packed& packed, Types types, const Shape& shape);
  Matrix matrix(Name name, const Operand& operand, Types types, const Shape& shape);
  Destination quantized_output(Name name, const MutableMXFP4& q, const Shape& shape);
  Destination quantized_output(Name name, const MutableScaled& q, const Shape& shape);

  /// Plain bytes, of which the call touches the first `needed`.
  void memory(Name name, const void* data, std::size_t needed, std::size_t alignment, bool written);
  Buffer buffer(Name name, Buffer given, std::size_t needed);

  /// For an input that the output takes the place of.
  void allow_overwriting(std::string_view name);
  void expect_no_overlap();
  /// The last check before a launch.
  Call finish(const Context& context, std::size_t workspace_bytes = 0);
  /// In its place, for `explain`.
  Call dry_run(Stream stream, std::vector<Step>& steps) const;

 private:
  void view(Name name, const Tensor& tensor, Types types, const Shape& shape, bool written);
  void record(Name name, const Tensor& tensor, std::size_t alignment, bool written);
  Matrix quantized(Name name, const MXFP4& q, Types types, const Shape& shape, bool written);
  Matrix quantized(Name name, const FP8& q, Types types, const Shape& shape, bool written);
  Matrix quantized(Name name, const NVFP4& q, Types types, const Shape& shape, bool written);
  Matrix quantized(Name name, const INT4& q, Types types, const Shape& shape, bool written);
  Matrix nibbles(Name name, Format format, const Tensor& codes, const Shape& shape, bool written);
  Array per_block(Name name, const Tensor& tensor, Types types, const Matrix& q, int rank,
                  bool written);
  void expect_valid(Name name, const Matrix& q) const;
  void expect_shuffled(Name name, const Tensor& tensor, std::int64_t rows, std::int64_t cols,
                       std::int64_t row_multiple, std::int64_t col_multiple) const;

  const char* operation_;
  Purpose purpose_;
  std::optional<Name> first_;
  Device device_;

  // Only a list of problems outgrows the room on the stack.
  static constexpr std::size_t kUsualRegions = 20;
  alignas(Region) std::array<std::byte, kUsualRegions * sizeof(Region)> room_;
  std::pmr::monotonic_buffer_resource resource_{room_.data(), room_.size()};
  std::pmr::vector<Region> regions_{&resource_};
};

}  // namespace nybl::core

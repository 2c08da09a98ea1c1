// Where each stored element of a matrix lies, for every kind of storage.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "cpu/kernels.h"

namespace nybl::cpu {

/// One group's float elements, code bytes or scale bytes.
struct Plane {
  enum class Order : std::uint8_t { strided, shuffled_codes, shuffled_scales, panels };

  const std::byte* data = nullptr;
  Order order = Order::strided;
  int element_bytes = 1;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t row_stride = 0;  ///< In bytes. For panels, from one panel to the next.
  std::int64_t col_stride = 0;  ///< In bytes.

  bool has_dense_rows() const { return order == Order::strided && col_stride == element_bytes; }

  std::int64_t offset(std::int64_t row, std::int64_t col) const {
    switch (order) {
      case Order::strided:
        return row * row_stride + col * col_stride;
      case Order::shuffled_codes:
        return core::shuffled_code_offset(row, col, row_stride);
      case Order::shuffled_scales:
        return core::shuffled_scale_offset(row, col, row_stride);
      case Order::panels:
        break;
    }
    return row / kPanelRows * row_stride + row % kPanelRows * kWordBytes +
           offset_in_panel(col * element_bytes);
  }

  /// Where a byte of a panel's first row lies.
  static std::int64_t offset_in_panel(std::int64_t byte) {
    return byte / kWordBytes * kLineBytes + byte % kWordBytes;
  }
};

Plane plane_of(const core::Array& array, std::int64_t group);
Plane values_of(const core::Matrix& matrix, std::int64_t group);
Plane scales_of(const core::Matrix& matrix, std::int64_t group);

inline std::int64_t block_count(std::int64_t elements) {
  return core::ceil_div(elements, kBlockElements);
}

/// Whether the format has a plane of scales, with a byte for each block.
inline bool has_scales(Format format) {
  switch (format) {
    case Format::bf16:
    case Format::f16:
    case Format::f32:
      return false;
    case Format::mxfp4:
      return true;
  }
  core::unknown_case();
}

/// The stored elements of one block: floats, or bytes of two codes.
inline std::int64_t block_cols(Format format) {
  return core::row_of(format).stored_cols(kBlockElements);
}

inline int block_bytes(Format format) {
  return kBlockElements * core::row_of(format).element_bits / 8;
}

/// A packed group is its panels of values, then those of scales. Rows are padded with zeros to
/// whole slabs, and columns to whole blocks.
struct PackedLayout {
  explicit PackedLayout(const core::Matrix& matrix);

  std::int64_t panels;
  std::int64_t value_stride;
  std::int64_t scale_stride;

  std::int64_t scales_offset() const { return panels * value_stride; }
  std::int64_t group_bytes() const { return panels * (value_stride + scale_stride); }
};

/// The bytes of a panel whose rows have `row_bytes` bytes.
inline std::int64_t panel_bytes(std::int64_t row_bytes) {
  return core::ceil_div(row_bytes, kWordBytes) * kLineBytes;
}

}  // namespace nybl::cpu

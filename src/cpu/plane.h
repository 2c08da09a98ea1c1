// Where each stored element of a matrix lies, for every kind of storage.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "cpu/kernels.h"

namespace nybl::cpu {

/// One group's float elements, code bytes, scales or zero points.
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

inline bool is_packed(const core::Matrix& w) { return w.storage == core::Storage::packed; }

Plane plane_of(const core::Array& array, std::int64_t group);
Plane values_of(const core::Matrix& matrix, std::int64_t group);
Plane scales_of(const core::Matrix& matrix, std::int64_t group);
Plane zeros_of(const core::Matrix& matrix, std::int64_t group);

inline bool has_global_scale(Format format) { return format == Format::nvfp4; }
/// 1 where the format has none.
float global_scale_of(const core::Matrix& matrix, std::int64_t group);

inline std::int64_t block_count(std::int64_t elements) {
  return core::ceil_div(elements, kBlockElements);
}

inline bool has_scales(Format format) { return core::row_of(format).is_quantized(); }
inline bool is_scaled(Format format) { return core::row_of(format).is_scaled; }

/// Of any format that has scales.
inline Scaling scaling_of(const core::Matrix& matrix) {
  return is_scaled(matrix.format) ? matrix.scaling : Scaling{{1, kBlockElements}};
}

/// The stored elements of one block: floats, or bytes of two codes.
inline std::int64_t block_cols(Format format) {
  return core::row_of(format).stored_cols(kBlockElements);
}

inline int block_bytes(Format format) {
  return kBlockElements * core::row_of(format).element_bits / 8;
}

/// Where a plane lies in a packed group, with no data.
struct PackedPlane : Plane {
  std::int64_t start = 0;
  std::int64_t end = 0;
};

/// A packed group is its values, scales, zeros and global scale, each in whole lines. Panels are
/// padded with zeros to whole slabs and blocks. FP8's scales, which rows share, stay a matrix.
struct PackedLayout {
  explicit PackedLayout(const core::Matrix& matrix);

  std::int64_t panels;
  PackedPlane values;
  PackedPlane scales;
  PackedPlane zeros;
  std::int64_t group_bytes;

  std::int64_t global_scale_start() const { return zeros.end; }
};

/// The bytes of a panel whose rows have `row_bytes` bytes.
inline std::int64_t panel_bytes(std::int64_t row_bytes) {
  return core::ceil_div(row_bytes, kWordBytes) * kLineBytes;
}

}  // namespace nybl::cpu

#include "cpu/plane.h"

#include <cstring>

namespace nybl::cpu {
namespace {

// These planes have their sizes only.

Plane value_grid(const core::Matrix& matrix) {
  const core::FormatRow& format = core::row_of(matrix.format);
  return {.element_bytes = core::byte_size(format.stored_as),
          .rows = matrix.rows,
          .cols = format.stored_cols(matrix.cols)};
}

Plane scale_grid(const core::Matrix& matrix) {
  if (!has_scales(matrix.format)) return {};
  const Scaling scaling = scaling_of(matrix);
  return {.element_bytes = core::byte_size(scaling.dtype),
          .rows = core::ceil_div(matrix.rows, scaling.block.rows),
          .cols = core::ceil_div(matrix.cols, scaling.block.cols)};
}

Plane zero_grid(const core::Matrix& matrix) {
  if (!matrix.scaling.has_zeros) return {};
  Plane grid = scale_grid(matrix);
  grid.element_bytes = 1;
  return grid;
}

PackedPlane in_panels(Plane grid, std::int64_t panels, std::int64_t cols, std::int64_t start) {
  grid.order = Plane::Order::panels;
  grid.row_stride = panel_bytes(cols * grid.element_bytes);
  return {grid, start, start + panels * grid.row_stride};
}

PackedPlane in_rows(Plane grid, std::int64_t start) {
  grid.col_stride = grid.element_bytes;
  grid.row_stride = grid.cols * grid.element_bytes;
  return {grid, start, start + core::round_up(grid.rows * grid.row_stride, kLineBytes)};
}

Plane packed_plane(const core::Matrix& matrix, std::int64_t group,
                   PackedPlane PackedLayout::*part) {
  const PackedLayout layout(matrix);
  PackedPlane plane = layout.*part;
  plane.data =
      static_cast<const std::byte*>(matrix.values.data) + group * layout.group_bytes + plane.start;
  return static_cast<const Plane&>(plane);
}

Plane plain_plane(const core::Array& array, std::int64_t group, const Plane& grid) {
  Plane plane = plane_of(array, group);
  plane.rows = grid.rows;
  plane.cols = grid.cols;
  return plane;
}

}  // namespace

PackedLayout::PackedLayout(const core::Matrix& matrix)
    : panels(core::ceil_div(matrix.rows, kSlabFeatures) * kSlabPanels) {
  values = in_panels(value_grid(matrix), panels,
                     block_count(matrix.cols) * block_cols(matrix.format), 0);
  const Plane grid = scale_grid(matrix);
  scales = matrix.format == Format::fp8 ? in_rows(grid, values.end)
                                        : in_panels(grid, panels, grid.cols, values.end);
  zeros =
      in_panels(zero_grid(matrix), panels, matrix.scaling.has_zeros ? grid.cols : 0, scales.end);
  group_bytes = zeros.end + (has_global_scale(matrix.format) ? kLineBytes : 0);
}

Plane plane_of(const core::Array& array, std::int64_t group) {
  const int bytes = core::byte_size(array.dtype);
  return {.data = static_cast<const std::byte*>(array.data) + array.offset(group, 0, 0) * bytes,
          .element_bytes = bytes,
          .row_stride = array.row_stride * bytes,
          .col_stride = array.col_stride * bytes};
}

Plane values_of(const core::Matrix& matrix, std::int64_t group) {
  if (is_packed(matrix)) return packed_plane(matrix, group, &PackedLayout::values);
  Plane plane = plain_plane(matrix.values, group, value_grid(matrix));
  if (matrix.storage == core::Storage::preshuffled) plane.order = Plane::Order::shuffled_codes;
  return plane;
}

Plane scales_of(const core::Matrix& matrix, std::int64_t group) {
  if (is_packed(matrix)) return packed_plane(matrix, group, &PackedLayout::scales);
  Plane plane = plain_plane(matrix.scales, group, scale_grid(matrix));
  if (matrix.storage == core::Storage::preshuffled) plane.order = Plane::Order::shuffled_scales;
  return plane;
}

Plane zeros_of(const core::Matrix& matrix, std::int64_t group) {
  return is_packed(matrix) ? packed_plane(matrix, group, &PackedLayout::zeros)
                           : plain_plane(matrix.zeros, group, zero_grid(matrix));
}

float global_scale_of(const core::Matrix& matrix, std::int64_t group) {
  if (!has_global_scale(matrix.format)) return 1;
  if (!is_packed(matrix)) {
    const core::Array& scales = matrix.global_scales;
    return static_cast<const float*>(scales.data)[scales.offset(0, 0, group)];
  }
  const PackedLayout layout(matrix);
  float scale = 0;
  std::memcpy(&scale,
              static_cast<const std::byte*>(matrix.values.data) + group * layout.group_bytes +
                  layout.global_scale_start(),
              sizeof scale);
  return scale;
}

}  // namespace nybl::cpu

#include "cpu/plane.h"

namespace nybl::cpu {
namespace {

Plane packed_plane(const core::Matrix& matrix, std::int64_t group, bool scales) {
  const PackedLayout layout(matrix);
  return {.data = static_cast<const std::byte*>(matrix.values.data) + group * layout.group_bytes() +
                  (scales ? layout.scales_offset() : 0),
          .order = Plane::Order::panels,
          .element_bytes = core::byte_size(core::row_of(matrix.format).stored_as),
          .row_stride = scales ? layout.scale_stride : layout.value_stride};
}

}  // namespace

PackedLayout::PackedLayout(const core::Matrix& matrix)
    : panels(core::ceil_div(matrix.rows, kSlabFeatures) * kSlabPanels),
      value_stride(panel_bytes(block_count(matrix.cols) * block_bytes(matrix.format))),
      scale_stride(has_scales(matrix.format) ? panel_bytes(block_count(matrix.cols)) : 0) {}

Plane plane_of(const core::Array& array, std::int64_t group) {
  const int bytes = core::byte_size(array.dtype);
  return {.data = static_cast<const std::byte*>(array.data) + array.offset(group, 0, 0) * bytes,
          .element_bytes = bytes,
          .row_stride = array.row_stride * bytes,
          .col_stride = array.col_stride * bytes};
}

Plane values_of(const core::Matrix& matrix, std::int64_t group) {
  Plane plane = matrix.storage == core::Storage::packed ? packed_plane(matrix, group, false)
                                                        : plane_of(matrix.values, group);
  if (matrix.storage == core::Storage::preshuffled) plane.order = Plane::Order::shuffled_codes;
  plane.rows = matrix.rows;
  plane.cols = core::row_of(matrix.format).stored_cols(matrix.cols);
  return plane;
}

Plane scales_of(const core::Matrix& matrix, std::int64_t group) {
  Plane plane = matrix.storage == core::Storage::packed ? packed_plane(matrix, group, true)
                                                        : plane_of(matrix.scales, group);
  if (matrix.storage == core::Storage::preshuffled) plane.order = Plane::Order::shuffled_scales;
  plane.rows = matrix.rows;
  plane.cols = block_count(matrix.cols);
  return plane;
}

}  // namespace nybl::cpu

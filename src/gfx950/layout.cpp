#include "gfx950/layout.h"

#include "formats/mxfp4.h"

namespace nybl::gfx950 {
namespace {

using core::ceil_div;

constexpr int kPairScaleBytes = kPairRows * kStepBlocks;

std::uint64_t address_of(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }

/// Reads the strides off a function from a row and an item to their offset.
template <class Offset>
Layout layout_from(const void* data, int block_items, Offset at) {
  return {.address = address_of(data),
          .pair_stride = at(kPairRows, 0),
          .fragment_stride = at(kFragmentRows, 0),
          .row_stride = at(1, 0),
          .step_stride = at(0, kStepBlocks * block_items),
          .half_stride = at(0, kHalfBlocks * block_items),
          .block_stride = at(0, block_items),
          .item_stride = at(0, 1)};
}

template <class Array>
Layout strided(const Array& array, int block_items) {
  return layout_from(array.data, block_items, [&](int row, int item) {
    return array.offset(0, row, item) * core::byte_size(array.dtype);
  });
}

template <class Arrays>
Placement strided(const Arrays& arrays, const Extent& extent) {
  return {extent, strided(arrays.values, extent.is_float() ? kWordElements : kBlockBytes),
          strided(arrays.scales, 1)};
}

Layout shuffled_codes(const core::Array& codes) {
  return layout_from(codes.data, kBlockBytes, [&](int row, int byte) {
    return core::shuffled_code_offset(row, byte, codes.row_stride);
  });
}

Layout shuffled_scales(const void* data, std::int64_t row_blocks) {
  return layout_from(data, 1, [&](int row, int block) {
    return core::shuffled_scale_offset(row, block, row_blocks);
  });
}

std::int64_t packed_value_bytes(const Extent& extent) {
  const int step_elements = kStepBlocks * (extent.is_float() ? kWordElements : kBlockElements);
  return ceil_div(extent.k, step_elements) * extent.rows * kStepBytes;
}

}  // namespace

bool Extent::is_float() const {
  switch (format) {
    case core::Format::bf16:
    case core::Format::f16:
    case core::Format::f32:
      return true;
    case core::Format::mxfp4:
    case core::Format::fp8:
    case core::Format::nvfp4:
    case core::Format::int4:
      return false;
  }
  core::unknown_case();
}

Placement Placement::slice(std::int64_t first, std::int64_t count) const {
  Placement result = *this;
  result.values.address += values.offset(first, 0);
  result.scales.address += scales.offset(first, 0);
  result.rows = count;
  return result;
}

Placement placement_of(const core::Matrix& matrix) {
  switch (matrix.storage) {
    case core::Storage::strided:
      return strided(matrix, extent_of(matrix));
    case core::Storage::preshuffled:
      return {extent_of(matrix), shuffled_codes(matrix.values),
              shuffled_scales(matrix.scales.data, matrix.scales.row_stride), true};
    case core::Storage::packed:
      return packed_at(matrix.values.data, extent_of(matrix));
  }
  core::unknown_case();
}

Placement placement_of(const core::Destination& out, const Extent& extent) {
  return strided(out, extent);
}

Placement packed_at(const void* storage, const Extent& extent) {
  Layout values = layout_from(storage, kBlockBytes, [&](int row, int byte) {
    return (byte / kStepBytes * extent.rows + row) * kStepBytes + byte % kStepBytes;
  });
  if (extent.is_float()) values.item_stride = kBlockBytes / kWordElements;
  Layout scales = shuffled_scales(storage, kStepBlocks);
  scales.address += packed_value_bytes(extent);
  scales.step_stride = ceil_div(extent.rows, kPairRows) * kPairScaleBytes;
  return {extent, values, scales, true, true};
}

std::size_t packed_bytes(const Extent& extent) {
  const std::int64_t pairs = extent.is_float() ? 0 : ceil_div(extent.rows, kPairRows);
  return packed_value_bytes(extent) + ceil_div(extent.k, kStepElements) * pairs * kPairScaleBytes;
}

FloatType float_type(DType dtype) {
  switch (core::format_of(dtype)) {
    case core::Format::bf16:
      return FloatType::bf16;
    case core::Format::f16:
      return FloatType::f16;
    case core::Format::f32:
      return FloatType::f32;
    case core::Format::mxfp4:
    case core::Format::fp8:
    case core::Format::nvfp4:
    case core::Format::int4:
      break;
  }
  core::unknown_case();
}

}  // namespace nybl::gfx950

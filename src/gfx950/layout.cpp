#include "gfx950/layout.h"

#include <algorithm>

#include "formats/mxfp4.h"
#include "gfx950/launch.h"

namespace nybl::gfx950 {
namespace {

using core::ceil_div;

std::uint64_t address_of(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }

/// `bytes` is the number of columns that one block takes.
template <class Array>
Layout strided(const Array& array, int bytes) {
  return {.address = address_of(array.data),
          .fragment_stride = kFragmentRows * array.row_stride,
          .row_stride = array.row_stride,
          .step_stride = kStepBlocks * bytes * array.col_stride,
          .block_stride = bytes * array.col_stride,
          .byte_stride = array.col_stride};
}

template <class Arrays>
Placement strided(const Arrays& arrays, std::int64_t rows, std::int64_t k) {
  return {strided(arrays.values, kBlockBytes), strided(arrays.scales, 1), Content::scales, rows, k};
}

Layout shuffled_codes(const core::Array& codes) {
  const auto at = [&](int row, int byte) {
    return core::shuffled_code_offset(row, byte, codes.row_stride);
  };
  return {address_of(codes.data), at(kFragmentRows, 0), at(1, 0),
          at(0, kStepBytes),      at(0, kBlockBytes),   at(0, 1)};
}

Layout shuffled_scales(std::uint64_t address, std::int64_t row_blocks) {
  return {address, kScaleRows * row_blocks, 0, kScaleGroupBytes, 0, 0};
}

void relayout(RelayoutArguments arguments, const core::Call& call) {
  constexpr std::int64_t kMaxWorkgroups = 1024;  // Enough to fill the device; they loop.
  const std::int64_t patches = ceil_div(std::int64_t{arguments.rows}, kPatchRows) *
                               ceil_div(std::int64_t{arguments.padded_cols}, kPatchCols);
  if (patches == 0) return;
  arguments.workgroups = std::min(patches, kMaxWorkgroups);
  launch(CodeObject::relayout, "nybl_relayout", {arguments.workgroups}, &arguments, call);
}

void copy_codes(const Placement& from, const Placement& to, const core::Call& call) {
  const auto rows = static_cast<std::int32_t>(from.rows);
  const auto bytes = static_cast<std::int32_t>(from.k / 2);
  const std::int32_t padded = to.whole_blocks ? core::round_up(bytes, kBlockBytes) : bytes;
  relayout({from.codes, to.codes, Content::codes, Content::codes, rows, bytes, padded, 0}, call);
}

void copy_scales(const Placement& from, const Placement& to, const core::Call& call) {
  const auto rows = static_cast<std::int32_t>(from.rows);
  const auto blocks = static_cast<std::int32_t>(ceil_div(from.k, core::kBlockElements));
  relayout({from.scales, to.scales, from.scale_content, to.scale_content, rows, blocks, blocks, 0},
           call);
}

/// The kernel loads whole, aligned blocks, at 31-bit offsets from the start of a tile's step.
bool has_loadable_codes(const Placement& source) {
  constexpr std::int64_t kMaxFragmentStride = (std::int64_t{1} << 31) / (256 / kFragmentRows + 1);
  const Layout& codes = source.codes;
  return (source.whole_blocks || source.k % core::kBlockElements == 0) && codes.byte_stride == 1 &&
         codes.address % kBlockBytes == 0 && codes.row_stride % kBlockBytes == 0 &&
         codes.row_stride >= 0 && codes.fragment_stride <= kMaxFragmentStride;
}

bool has_loadable_scales(const Placement& source) {
  return source.scale_content == Content::shuffled_scales && source.scales.address % 4 == 0;
}

}  // namespace

Placement Placement::slice(std::int64_t first, std::int64_t count) const {
  const int scale_run = scale_content == Content::shuffled_scales ? kScaleRows : kFragmentRows;
  Placement result = *this;
  result.codes.address += first / kFragmentRows * codes.fragment_stride;
  result.scales.address += first / scale_run * scales.fragment_stride;
  result.rows = count;
  return result;
}

Placement placement_of(const core::Matrix& matrix) {
  switch (matrix.storage) {
    case core::Storage::packed:
      return packed_at(matrix.values.data, matrix.rows, matrix.cols);
    case core::Storage::preshuffled:
      return {shuffled_codes(matrix.values),
              shuffled_scales(address_of(matrix.scales.data), matrix.scales.row_stride),
              Content::shuffled_scales, matrix.rows, matrix.cols};
    default:
      return strided(matrix, matrix.rows, matrix.cols);
  }
}

Placement placement_of(const core::Destination& out, std::int64_t rows, std::int64_t k) {
  return strided(out, rows, k);
}

Placement packed_at(const void* storage, std::int64_t rows, std::int64_t k) {
  const std::int64_t steps = ceil_div(k, kStepElements);
  const Layout codes{address_of(storage), kFragmentRows * kStepBytes,
                     kStepBytes,          rows * kStepBytes,
                     kBlockBytes,         1};
  const Layout scales =
      shuffled_scales(codes.address + steps * codes.step_stride, steps * kStepBlocks);
  return {codes, scales, Content::shuffled_scales, rows, k, true};
}

std::size_t packed_bytes(std::int64_t rows, std::int64_t k) {
  return ceil_div(k, kStepElements) *
         (rows * kStepBytes + ceil_div(rows, kScaleRows) * kScaleGroupBytes);
}

void copy(const Placement& from, const Placement& to, const core::Call& call) {
  copy_codes(from, to, call);
  copy_scales(from, to, call);
}

OperandArguments make_loadable(const Placement& source, void* scratch, const core::Call& call) {
  const Placement packed = packed_at(scratch, source.rows, source.k);
  OperandArguments result{source.codes, source.scales, static_cast<std::int32_t>(source.rows)};
  if (!has_loadable_codes(source)) {
    copy_codes(source, packed, call);
    result.codes = packed.codes;
  }
  if (!has_loadable_scales(source)) {
    copy_scales(source, packed, call);
    result.scales = packed.scales;
  }
  return result;
}

}  // namespace nybl::gfx950

#include "cpu/slabs.h"

#include <algorithm>
#include <cstring>

#include "cpu/pack.h"
#include "cpu/rows.h"

namespace nybl::cpu {
namespace {

/// A slab's panels, in place or copied to `scratch`, which then moves past them. The window starts
/// at a word.
Panels panels_of(const Plane& plane, const Window& window, std::byte*& scratch) {
  if (plane.order == Plane::Order::panels) {
    return {plane.data + plane.offset(window.row, window.col), plane.row_stride};
  }
  const Panels panels{scratch, panel_bytes(window.cols * plane.element_bytes)};
  for (int row = 0; row < kSlabFeatures; row += kPanelRows, scratch += panels.stride) {
    write_panel(plane, {window.row + row, window.col, window.cols}, scratch);
  }
  return panels;
}

}  // namespace

Slabs::Slabs(const core::Matrix& w, std::int64_t group)
    : w_(w),
      group_(group),
      values_(values_of(w, group)),
      scales_(has_scales(w.format) ? scales_of(w, group) : Plane{}),
      zeros_(w.scaling.has_zeros ? zeros_of(w, group) : Plane{}) {}

Slab Slabs::stored(const SlabPlace& place, std::byte* scratch) const {
  const std::int64_t cols = block_cols(w_.format);
  Slab slab{.format = w_.format, .blocks = place.blocks};
  slab.values =
      panels_of(values_, {place.feature, place.block * cols, place.blocks * cols}, scratch);
  if (has_scales(w_.format)) add_scales(place, scratch, slab);
  return slab;
}

void Slabs::add_scales(const SlabPlace& place, std::byte* scratch, Slab& slab) const {
  const Scaling scaling = scaling_of(w_);
  // A scale of a whole row also covers the padding of its last block.
  const std::int64_t width = w_.format == Format::nvfp4
                                 ? kHalfElements
                                 : core::round_up(std::int64_t{scaling.block.cols}, kBlockElements);
  const std::int64_t first = place.block * kBlockElements / width;
  const std::int64_t end = core::ceil_div((place.block + place.blocks) * kBlockElements, width);
  slab.scale_type = scaling.dtype;
  slab.scale_blocks = static_cast<int>(block_count(width));
  slab.blocks_passed = static_cast<int>(place.block % slab.scale_blocks);
  if (w_.format == Format::fp8) {
    slab.scales = fp8_scales(place.feature, first, end - first, scratch);
    return;
  }
  slab.first_scale = static_cast<int>(first % kWordBytes);
  const Window window{place.feature, first - slab.first_scale, end - first + slab.first_scale};
  slab.scale_lines =
      static_cast<int>(panel_bytes(window.cols * scales_.element_bytes) / kLineBytes);
  slab.scales = panels_of(scales_, window, scratch);
  if (scaling.has_zeros) slab.zeros = panels_of(zeros_, window, scratch);
}

/// Either each row has a scale of its own, or all rows of a panel share theirs.
Panels Slabs::fp8_scales(std::int64_t feature, std::int64_t col, std::int64_t cols,
                         std::byte* scratch) const {
  const int height = w_.scaling.block.rows;
  for (int panel = 0; panel < kSlabPanels; ++panel, feature += kPanelRows) {
    const std::int64_t first = feature / height;
    for (std::int64_t i = 0; i < cols; ++i) {
      const auto scale = [&](std::int64_t row) {
        return row < scales_.rows ? read_scale(w_, scales_, row, col + i) : 0;
      };
      float line[kPanelRows];
      std::fill_n(line, kPanelRows, scale(first));
      for (int row = 1; height == 1 && row < kPanelRows; ++row) line[row] = scale(first + row);
      std::memcpy(scratch + (panel * cols + i) * kLineBytes, line, kLineBytes);
    }
  }
  return {scratch, cols * kLineBytes};
}

Slab Slabs::dequantized(const SlabPlace& place, std::byte* scratch) const {
  const std::int64_t first = place.block * kBlockElements;
  const std::int64_t cols = std::int64_t{place.blocks} * kBlockElements;
  const Plane panels{.order = Plane::Order::panels,
                     .element_bytes = sizeof(float),
                     .row_stride = cols * kLineBytes};
  std::memset(scratch, 0, kSlabPanels * panels.row_stride);
  for (int row = 0; row < std::min<std::int64_t>(kSlabFeatures, w_.rows - place.feature); ++row) {
    const Run run{group_, place.feature + row, first, std::min(cols, w_.cols - first)};
    for_each_piece(run, [&](const Run& piece) {
      Piece<float> values;
      read_blocks(w_, piece, values.data());
      std::byte* out = scratch + panels.offset(row, piece.col - first);
      for (std::int64_t i = 0; i < piece.count; ++i) {
        std::memcpy(out + i * kLineBytes, &values[i], sizeof(float));
      }
    });
  }
  return {.format = Format::f32, .blocks = place.blocks, .values = {scratch, panels.row_stride}};
}

std::int64_t slab_bytes(Format format, std::int64_t blocks) {
  // A block's scales and zeros take at most a word, and start up to three scales early.
  const std::int64_t scale_bytes =
      has_scales(format) ? (blocks + 3) * (is_scaled(format) ? kWordBytes : 1) : 0;
  return kSlabPanels * (panel_bytes(blocks * block_bytes(format)) + panel_bytes(scale_bytes));
}

}  // namespace nybl::cpu

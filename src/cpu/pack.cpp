#include "cpu/pack.h"

#include <algorithm>
#include <cstring>

#include "cpu/plane.h"
#include "cpu/rows.h"
#include "cpu/threads.h"

namespace nybl::cpu {
namespace {

using Quad [[gnu::vector_size(16)]] = std::uint32_t;
constexpr int kQuadBytes = sizeof(Quad);

/// Four words of each of four rows, into four lines.
void transpose_quads(const std::byte* source, std::int64_t row_stride, std::byte* out) {
  Quad in[4];
  for (int row = 0; row < 4; ++row) std::memcpy(&in[row], source + row * row_stride, kQuadBytes);
  const auto low = [](Quad a, Quad b) { return __builtin_shufflevector(a, b, 0, 4, 1, 5); };
  const auto high = [](Quad a, Quad b) { return __builtin_shufflevector(a, b, 2, 6, 3, 7); };
  const Quad lines[4] = {
      low(low(in[0], in[2]), low(in[1], in[3])), high(low(in[0], in[2]), low(in[1], in[3])),
      low(high(in[0], in[2]), high(in[1], in[3])), high(high(in[0], in[2]), high(in[1], in[3]))};
  for (std::int64_t line = 0; line < 4; ++line) {
    std::memcpy(out + line * kLineBytes, &lines[line], kQuadBytes);
  }
}

/// Copies as many columns as can go 16 bytes at a time, and returns their number.
std::int64_t copy_quads(const Plane& plane, const Window& window, std::byte* out) {
  const bool shuffled = plane.order == Plane::Order::shuffled_codes;
  if (window.row + kPanelRows > plane.rows || !(shuffled || plane.has_dense_rows())) return 0;
  const std::int64_t row_stride = shuffled ? kQuadBytes : plane.row_stride;
  const std::int64_t quad_stride = shuffled ? kQuadBytes * kPanelRows : kQuadBytes;
  const std::int64_t quads =
      std::min(window.cols, plane.cols - window.col) * plane.element_bytes / kQuadBytes;
  const std::byte* source = plane.data + plane.offset(window.row, window.col);
  // Sixteen short streams are too many for the hardware prefetcher, so ask for the next panel's.
  const bool has_next = window.row + 2 * kPanelRows <= plane.rows;
  const std::byte* next = source + (has_next ? kPanelRows * plane.row_stride : 0);
  for (std::int64_t quad = 0; quad < quads; ++quad) {
    for (std::int64_t row = 0; row < kPanelRows; row += 4) {
      __builtin_prefetch(next + quad * quad_stride + (row + quad % 4) * row_stride, 0, 2);
      transpose_quads(source + quad * quad_stride + row * row_stride, row_stride,
                      out + quad * 4 * kLineBytes + row * kWordBytes);
    }
  }
  return quads * kQuadBytes / plane.element_bytes;
}

template <int kBytes>
void copy_elements(const Plane plane, const Window window, std::byte* out) {
  std::memset(out, 0, panel_bytes(window.cols * kBytes));
  const std::int64_t rows = std::min<std::int64_t>(kPanelRows, plane.rows - window.row);
  const std::int64_t cols = std::min(window.cols, plane.cols - window.col);
  for (std::int64_t col = 0; col < cols; ++col) {
    std::byte* line = out + Plane::offset_in_panel(col * kBytes);
    for (std::int64_t row = 0; row < rows; ++row) {
      std::memcpy(line + row * kWordBytes,
                  plane.data + plane.offset(window.row + row, window.col + col), kBytes);
    }
  }
}

void pack_panel(const Plane& plane, const PackedPlane& target, std::int64_t panel, std::byte* out) {
  const std::int64_t cols = target.row_stride / kPanelRows / target.element_bytes;
  write_panel(plane, {panel * kPanelRows, 0, cols}, out + target.start + panel * target.row_stride);
}

/// What is not in panels.
void pack_rest(const core::Matrix& w, std::int64_t group, const PackedLayout& layout,
               std::byte* out) {
  if (const PackedPlane& target = layout.scales; target.order == Plane::Order::strided) {
    const Plane scales = scales_of(w, group);
    std::fill(out + target.start, out + target.end, std::byte{});
    for (std::int64_t row = 0; row < target.rows; ++row) {
      read_raw(scales, {group, row, 0, target.cols}, out + target.start + target.offset(row, 0));
    }
  }
  if (has_global_scale(w.format)) {
    const float line[kPanelRows] = {global_scale_of(w, group)};
    std::memcpy(out + layout.global_scale_start(), line, sizeof line);
  }
}

void copy_row(const Plane& plane, const core::MutableArray& out, std::int64_t group,
              std::int64_t row) {
  if (row >= plane.rows) return;
  for_each_piece({group, row, 0, plane.cols}, [&](const Run& piece) {
    Piece<std::uint32_t> elements;
    read_raw(plane, piece, elements.data());
    write_raw(elements.data(), out, piece);
  });
}

}  // namespace

void write_panel(const Plane& plane, const Window& window, std::byte* out) {
  const std::int64_t done = copy_quads(plane, window, out);
  if (done == window.cols) return;
  const auto copy_rest = plane.element_bytes == 1   ? copy_elements<1>
                         : plane.element_bytes == 2 ? copy_elements<2>
                                                    : copy_elements<4>;
  copy_rest(plane, {window.row, window.col + done, window.cols - done},
            out + panel_bytes(done * plane.element_bytes));
}

std::size_t packed_size(const core::Matrix& w) { return w.groups * PackedLayout(w).group_bytes; }

void pack(const core::Matrix& w, void* storage) {
  const PackedLayout layout(w);
  parallel_for(w.groups * layout.panels, kPanelRows * w.cols, [&](std::int64_t index) {
    const std::int64_t group = index / layout.panels;
    const std::int64_t panel = index % layout.panels;
    std::byte* out = static_cast<std::byte*>(storage) + group * layout.group_bytes;
    pack_panel(values_of(w, group), layout.values, panel, out);
    if (has_scales(w.format) && layout.scales.order == Plane::Order::panels) {
      pack_panel(scales_of(w, group), layout.scales, panel, out);
    }
    if (w.scaling.has_zeros) pack_panel(zeros_of(w, group), layout.zeros, panel, out);
    if (panel == 0) pack_rest(w, group, layout, out);
  });
}

void unpack(const core::Matrix& packed, const core::Destination& out) {
  parallel_for(packed.groups * packed.rows, packed.cols, [&](std::int64_t index) {
    const std::int64_t group = index / packed.rows;
    const std::int64_t row = index % packed.rows;
    copy_row(values_of(packed, group), out.values, group, row);
    copy_row(scales_of(packed, group), out.scales, group, row);
    copy_row(zeros_of(packed, group), out.zeros, group, row);
    if (row == 0 && has_global_scale(packed.format)) {
      const float scale = global_scale_of(packed, group);
      write_raw(&scale, out.global_scales, {0, 0, group, 1});
    }
  });
}

}  // namespace nybl::cpu

// What the float and integer products share: the walk over a slab, and the register tile's sums.
#pragma once

#include <cstdint>

#include "cpu/micro/vectors.h"

namespace nybl::cpu::micro {

template <class Isa, int kRows>
NYBL_INLINE static void load_sums(const float* sums,
                                  typename Isa::Floats (&tile)[kRows][Isa::kVectors]) {
  NYBL_UNROLL
  for (int i = 0; i < kRows * Isa::kVectors; ++i) {
    const int row = i / Isa::kVectors;
    const int vector = i % Isa::kVectors;
    tile[row][vector] =
        load<typename Isa::Floats>(&sums[row * kSlabFeatures + vector * kLanes<Isa>]);
  }
}

template <class Isa, int kRows>
NYBL_INLINE static void store_sums(const typename Isa::Floats (&tile)[kRows][Isa::kVectors],
                                   float* sums) {
  NYBL_UNROLL
  for (int i = 0; i < kRows * Isa::kVectors; ++i) {
    const int row = i / Isa::kVectors;
    const int vector = i % Isa::kVectors;
    store(&sums[row * kSlabFeatures + vector * kLanes<Isa>], tile[row][vector]);
  }
}

/// Adds a tile to `sums`, with a factor for each feature, and clears it.
template <class Isa, int kRows>
NYBL_INLINE static void add_scaled(typename Isa::Floats (&tile)[kRows][Isa::kVectors],
                                   const typename Isa::Floats (&factors)[Isa::kVectors],
                                   float* sums) {
  using Floats = typename Isa::Floats;
  NYBL_UNROLL
  for (int i = 0; i < kRows * Isa::kVectors; ++i) {
    const int row = i / Isa::kVectors;
    const int vector = i % Isa::kVectors;
    float* sum = &sums[row * kSlabFeatures + vector * kLanes<Isa>];
    store(sum, Isa::fma(tile[row][vector], factors[vector], load<Floats>(sum)));
    tile[row][vector] = Floats{};
  }
}

enum Cache { kSecondLevel = 2, kFirstLevel = 3 };

/// The address may lie past an operand, which is harmless here but not in pointer arithmetic.
template <Cache kCache>
NYBL_INLINE static void prefetch(const void* data, std::int64_t offset) {
  __builtin_prefetch(as<const void*>(as<std::uintptr_t>(data) + offset), 0, kCache);
}

template <class Isa, Cache kCache>
NYBL_INLINE static void prefetch_strip(const Panels& panels, std::int64_t offset) {
  NYBL_UNROLL
  for (int panel = 0; panel < kStripFeatures<Isa> / kPanelRows; ++panel) {
    prefetch<kCache>(panels.data, offset + panel * panels.stride);
  }
}

/// In a strip that is `lines` long. Lines past its end are those of the next strip.
template <class Isa>
NYBL_INLINE static std::int64_t line_offset(const Panels& panels, std::int64_t line, int lines) {
  const std::int64_t jump = kStripFeatures<Isa> / kPanelRows * panels.stride - lines * kLineBytes;
  return line * kLineBytes + (line < lines ? 0 : jump);
}

template <class Isa>
NYBL_INLINE static void prefetch_line(const Panels& panels, std::int64_t line, int lines) {
  prefetch_strip<Isa, kFirstLevel>(panels, line_offset<Isa>(panels, line, lines));
}

/// A stream asks for its weights about one memory latency before it needs them.
static constexpr int kLinesAhead = 16;

template <class Isa, class Format>
NYBL_INLINE static void prefetch_values(const Slab& w, int line) {
  prefetch_line<Isa>(w.values, line + kLinesAhead, w.blocks * Format::kLines);
}

/// Where each scale is a byte, and `scale` counts them.
template <class Isa>
NYBL_INLINE static void prefetch_scales(const Slab& w, int scale) {
  if (scale % kWordBytes == 0) prefetch_line<Isa>(w.scales, scale / kWordBytes + 2, w.scale_lines);
}

/// For the four groups after those from `first` on.
template <class Isa>
NYBL_INLINE static void prefetch_int4_scales(const Slab& w, int first) {
  prefetch_line<Isa>(w.scales, first / 2 + 2, w.scale_lines);
  prefetch_line<Isa>(w.scales, first / 2 + 3, w.scale_lines);
  if (w.zeros.data != nullptr) prefetch_line<Isa>(w.zeros, first / 4 + 1, (w.scale_lines + 1) / 2);
}

NYBL_INLINE static Slab strip_of(Slab w, int first_feature) {
  w.values.data += first_feature / kPanelRows * w.values.stride;
  w.scales.data += first_feature / kPanelRows * w.scales.stride;
  w.zeros.data += first_feature / kPanelRows * w.zeros.stride;
  return w;
}

/// Runs the register tile that starts at `row`: `kRows` high, or as high as the rest of `x`.
template <class Product, class Format, int kRows, class Element>
static void multiply_tile(const Rows<Element>& x, std::int64_t row, const Slab& w, float* sums) {
  if (x.count - row >= kRows) {
    Rows<Element> rows = x;
    rows.data += row * x.stride;
    Product::template multiply<Format, kRows>(rows, w, sums + row * kSlabFeatures);
  } else if constexpr (kRows > 1) {
    multiply_tile<Product, Format, kRows - 1>(x, row, w, sums);
  }
}

static constexpr int kStreamTileRows = 4;

/// The first rows bring the strip from memory, and the others decode it again from the cache.
template <class Product, class Format, class Element>
static void multiply_streamed(const Rows<Element>& x, const Slab& strip, float* sums) {
  for (int row = 0; row < x.count; row += kStreamTileRows) {
    multiply_tile<Product, Format, kStreamTileRows>(x, row, strip, sums);
  }
}

/// Where a tile half as wide is to be had, it takes such rows at once and decodes each weight once.
NYBL_INLINE static bool needs_narrow_tile(int rows) {
  return rows > kStreamTileRows && rows <= kStreamRows;
}

template <class Isa, class Product, class Format, int kRows = kStreamRows, class Element>
static void multiply_at_once(const Rows<Element>& x, const Slab& w, float* sums) {
  if constexpr (kRows > kStreamTileRows + 1) {
    if (x.count < kRows) return multiply_at_once<Isa, Product, Format, kRows - 1>(x, w, sums);
  }
  for (int feature = 0; feature < kSlabFeatures; feature += kStripFeatures<Isa>) {
    Product::template multiply<Format, kRows>(x, strip_of(w, feature), sums + feature);
  }
}

/// All rows share one widened copy of the strip. Meanwhile its next blocks come from memory.
template <class Isa, class Product, class Format, class Widened, class Element>
static void multiply_widened(const Rows<Element>& x, const Slab& strip, std::byte* scratch,
                             float* sums) {
  constexpr int kRows = Product::kTileRows;
  Slab widened = strip;
  widened.values = {scratch, std::int64_t{strip.blocks} * Widened::kLines * kLineBytes};
  Product::template widen<Format>(strip, scratch, widened.values.stride);

  const int lines = strip.blocks * Format::kLines;
  const int lines_per_tile = lines * kRows / x.count + 1;
  int line = lines;
  for (int i = strip.scale_lines; i < 2 * strip.scale_lines; ++i) {
    prefetch_strip<Isa, kSecondLevel>(strip.scales, i * kLineBytes);
    if (strip.zeros.data != nullptr)
      prefetch_strip<Isa, kSecondLevel>(strip.zeros, i / 2 * kLineBytes);
  }
  for (std::int64_t row = 0; row < x.count; row += kRows) {
    for (int i = 0; i < lines_per_tile && line < 2 * lines; ++i, ++line) {
      prefetch_strip<Isa, kSecondLevel>(strip.values, line * kLineBytes);
    }
    multiply_tile<Product, Widened, kRows>(x, row, widened, sums);
  }
}

template <class Isa, class Product, class Format, class Widened = typename Product::Widened,
          class Element>
static void multiply_slab(const Rows<Element>& x, const Slab& w, std::byte* scratch, float* sums) {
  for (int feature = 0; feature < kSlabFeatures; feature += kStripFeatures<Isa>) {
    const Slab strip = strip_of(w, feature);
    if (x.count <= kStreamRows) {
      multiply_streamed<Product, Format>(x, strip, sums + feature);
    } else {
      multiply_widened<Isa, Product, Format, Widened>(x, strip, scratch, sums + feature);
    }
  }
}

}  // namespace nybl::cpu::micro

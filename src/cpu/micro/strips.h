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

/// Of a strip that is `lines` long. Lines past its end are those of the next strip.
template <class Isa>
NYBL_INLINE static void prefetch_line(const Panels& panels, std::int64_t line, int lines) {
  const std::int64_t jump = kStripFeatures<Isa> / kPanelRows * panels.stride - lines * kLineBytes;
  prefetch_strip<Isa, kFirstLevel>(panels, line * kLineBytes + (line < lines ? 0 : jump));
}

/// A stream asks for its weights about one memory latency before it needs them.
static constexpr int kLinesAhead = 8;

template <class Isa, class Format>
NYBL_INLINE static void prefetch_values(const Slab& w, int line) {
  prefetch_line<Isa>(w.values, line + kLinesAhead, w.blocks * Format::kLines);
}

template <class Isa>
NYBL_INLINE static void prefetch_scales(const Slab& w, int block) {
  if (block % kWordBytes != 0) return;
  prefetch_line<Isa>(w.scales, block / kWordBytes + 2, (w.blocks + kWordBytes - 1) / kWordBytes);
}

NYBL_INLINE static Slab strip_of(Slab w, int first_feature) {
  w.values.data += first_feature / kPanelRows * w.values.stride;
  w.scales.data += first_feature / kPanelRows * w.scales.stride;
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

/// The first rows bring the strip from memory, and the others decode it again from the cache.
template <class Product, class Format, class Element>
static void multiply_streamed(const Rows<Element>& x, const Slab& strip, float* sums) {
  constexpr int kRows = 4;
  for (int row = 0; row < x.count; row += kRows) {
    multiply_tile<Product, Format, kRows>(x, row, strip, sums);
  }
}

/// All rows share one widened copy of the strip. Meanwhile its next blocks come from memory.
template <class Isa, class Product, class Format, class Element>
static void multiply_widened(const Rows<Element>& x, const Slab& strip, std::byte* scratch,
                             float* sums) {
  using Widened = typename Product::Widened;
  constexpr int kRows = Product::kTileRows;
  Slab widened = strip;
  widened.values = {scratch, std::int64_t{strip.blocks} * Widened::kLines * kLineBytes};
  Product::template widen<Format>(strip, scratch, widened.values.stride);

  const int lines = strip.blocks * Format::kLines;
  const int lines_per_tile = lines * kRows / x.count + 1;
  int line = lines;
  if (strip.scales.data != nullptr) {
    const int scale_lines = strip.blocks / kWordBytes;
    for (int i = scale_lines; i < 2 * scale_lines; ++i) {
      prefetch_strip<Isa, kSecondLevel>(strip.scales, i * kLineBytes);
    }
  }
  for (std::int64_t row = 0; row < x.count; row += kRows) {
    for (int i = 0; i < lines_per_tile && line < 2 * lines; ++i, ++line) {
      prefetch_strip<Isa, kSecondLevel>(strip.values, line * kLineBytes);
    }
    multiply_tile<Product, Widened, kRows>(x, row, widened, sums);
  }
}

template <class Isa, class Product, class Format, class Element>
static void multiply_slab(const Rows<Element>& x, const Slab& w, std::byte* scratch, float* sums) {
  for (int feature = 0; feature < kSlabFeatures; feature += kStripFeatures<Isa>) {
    const Slab strip = strip_of(w, feature);
    if (x.count <= kStreamRows) {
      multiply_streamed<Product, Format>(x, strip, sums + feature);
    } else {
      multiply_widened<Isa, Product, Format>(x, strip, scratch, sums + feature);
    }
  }
}

}  // namespace nybl::cpu::micro

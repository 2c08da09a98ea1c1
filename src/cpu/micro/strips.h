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

/// Asks for the line that a stream will need about one memory latency from now.
template <class Isa>
NYBL_INLINE static void prefetch_ahead(const Panels& panels, int line) {
  constexpr std::uintptr_t kDistance = 1024;
  NYBL_UNROLL
  for (int panel = 0; panel < kStripFeatures<Isa> / kPanelRows; ++panel) {
    // The address may lie past the weights, where pointer arithmetic is undefined.
    const auto here = as<std::uintptr_t>(&panels.data[panel * panels.stride]);
    __builtin_prefetch(as<const void*>(here + std::uintptr_t{kLineBytes} * line + kDistance));
  }
}

/// Runs `Product::multiply` on register tiles of `kRows` rows, and on a smaller one for the rest.
template <class Product, class Format, int kRows, class Element>
static void multiply_rows(Rows<Element> x, const Slab& w, float* sums) {
  for (; x.count >= kRows; x.count -= kRows) {
    Product::template multiply<Format, kRows>(x, w, sums);
    if (x.count == kRows) return;
    x.data += kRows * x.stride;
    sums += std::int64_t{kRows} * kSlabFeatures;
  }
  if constexpr (kRows > 1) multiply_rows<Product, Format, kRows - 1>(x, w, sums);
}

/// A few rows stream the weights through registers. More rows share one widened copy in the cache.
template <class Isa, class Product, class Format, class Element>
static void multiply_slab(const Rows<Element>& x, const Slab& w, std::byte* scratch, float* sums) {
  using Widened = typename Product::Widened;
  for (int feature = 0; feature < kSlabFeatures; feature += kStripFeatures<Isa>) {
    Slab strip = w;
    strip.values.data += feature / kPanelRows * w.values.stride;
    strip.scales.data += feature / kPanelRows * w.scales.stride;
    if (x.count <= kStreamRows) {
      multiply_rows<Product, Format, kStreamRows>(x, strip, sums + feature);
      continue;
    }
    const std::int64_t stride = std::int64_t{w.blocks} * Widened::kLines * kLineBytes;
    Product::template widen<Format>(strip, scratch, stride);
    strip.values = {scratch, stride};
    multiply_rows<Product, Widened, Product::kTileRows>(x, strip, sums + feature);
  }
}

}  // namespace nybl::cpu::micro

// The register tile of AVX-512 BF16's dot products, which make two multiply-adds for each lane.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/micro/bf16_walk.h"
#include "cpu/micro/strips.h"

namespace nybl::cpu::micro::bf16 {
namespace {

template <int kPanels>
struct DotTile : Vectors {
  static constexpr int kVectors = kPanels;
  static constexpr int kTileRows = 6;

  struct Widened : Bf16Weights {
    static Words pair(Words line, Words /*common*/, int /*pair*/, int /*term*/) { return line; }
  };

  struct WidenedFp8 : Widened {
    static constexpr bool kScalesSums = true;
    static constexpr auto end_of_run = Fp8Weights::end_of_run;
  };

  template <class Format>
  [[gnu::flatten]] static void widen(const Slab w, std::byte* out, std::int64_t stride) {
    typename BlockDecoder<Format, DotTile>::Memory memory;
    BlockDecoder<Format, DotTile> decoder(w, memory);
    for (int block = 0; block < w.blocks; ++block) {
      decoder.start(w, block);
      _Pragma("GCC unroll 1") for (int v = 0; v < kVectors; ++v) {
        decoder.decode(w, v, block, out + v * stride + block * kPairs * kLineBytes);
      }
    }
  }

  template <int kRows>
  NYBL_INLINE static void add_products(const Bf16Block* rows, std::int64_t pair,
                                       const Words (&weights)[kVectors],
                                       Floats (&tile)[kRows][kVectors]) {
    NYBL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto two = splat<Words>(rows[row].pairs[pair]);
      NYBL_UNROLL
      for (int v = 0; v < kVectors; ++v) tile[row][v] = vdpbf16ps(tile[row][v], two, weights[v]);
    }
  }

  /// `first` is a multiple of the format's period, and `pair` counts from it.
  template <class Format, int kRows, class Common>
  NYBL_INLINE static void add_pair(const Rows<Bf16Block>& x, const Slab& w, int block, int first,
                                   int pair, const Common (&common)[kVectors],
                                   Floats (&tile)[kRows][kVectors]) {
    constexpr int kPerLine = kPairs / Format::kLines;
    const int line = block * Format::kLines + first / kPerLine + pair / kPerLine;
    if (!std::is_base_of_v<Widened, Format> && pair % kPerLine == 0) {
      prefetch_values<DotTile, Format>(w, line);
    }
    Words weights[kVectors];
    NYBL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      weights[v] = in_register(Format::pair(load_line(w.values, v, line), common[v], pair, 0));
    }
    add_products(x.data + block * x.term_stride, first + pair, weights, tile);
  }

  template <class Format, int kRows, class Common>
  NYBL_INLINE static void add_block(const Rows<Bf16Block>& x, const Slab& w, int block,
                                    const Common (&common)[kVectors],
                                    Floats (&tile)[kRows][kVectors]) {
    _Pragma("GCC unroll 1") for (int first = 0; first < kPairs; first += Format::kPeriod) {
      if constexpr (Format::kPeriod == 1) {
        // The next tile's rows.
        prefetch<kFirstLevel>(x.data, (block * x.term_stride + kRows + first / 3) * kLineBytes);
      }
      NYBL_UNROLL
      for (int pair = 0; pair < Format::kPeriod; ++pair) {
        add_pair<Format>(x, w, block, first, pair, common, tile);
      }
    }
  }

  template <class Format, int kRows>
  NYBL_INLINE static void add_run(const Rows<Bf16Block>& x, const Slab& w, int block, int end,
                                  Floats (&tile)[kRows][kVectors]) {
    decltype(Format::common(w, 0, 0)) common[kVectors];
    NYBL_UNROLL
    for (int v = 0; v < kVectors; ++v) common[v] = Format::common(w, v, block);
    do {
      add_block<Format>(x, w, block, common, tile);
    } while (++block < end);
  }

  template <class Format, int kRows>
  [[gnu::flatten, gnu::noinline]] static void multiply(const Rows<Bf16Block>& x, const Slab& w,
                                                       float* __restrict sums) {
    Floats tile[kRows][kVectors] = {};
    if constexpr (!Format::kScalesSums) load_sums<DotTile>(sums, tile);
    for (int block = 0; block < w.blocks;) {
      Format::template prefetch<DotTile>(w, block);
      const int end = Format::end_of_run(w, block);
      add_run<Format>(x, w, block, end, tile);
      block = end;
      if constexpr (Format::kScalesSums) {
        Floats scales[kVectors];
        NYBL_UNROLL
        for (int v = 0; v < kVectors; ++v) scales[v] = load_fp8_scales<Vectors>(w, v, end - 1);
        add_scaled<DotTile>(tile, scales, sums);
      }
    }
    if constexpr (!Format::kScalesSums) store_sums<DotTile>(tile, sums);
  }
};

using DotProduct = DotTile<kSlabPanels>;
using NarrowDotProduct = DotTile<kSlabPanels / 2>;

}  // namespace
}  // namespace nybl::cpu::micro::bf16

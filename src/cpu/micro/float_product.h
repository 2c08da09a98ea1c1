// FP32 activations times weights of any type, one multiply-add for each element.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/micro/float_formats.h"
#include "cpu/micro/strips.h"

namespace nybl::cpu::micro {

/// A register tile half as wide, and so twice as tall.
template <class Isa>
struct Narrow : Isa {
  static constexpr int kVectors = Isa::kVectors / 2;
};

template <class Isa>
struct FloatProduct {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Formats = FloatFormats<Isa>;
  using Widened = typename Formats::Widened;
  static constexpr int kVectors = Isa::kVectors;
  static constexpr int kTileRows = Isa::kFloatRows;
  /// Beside so many sums, 32 registers cannot hold what a decoder's run shares.
  static constexpr int kCrowdedSums = 20;

  /// Calls `use(k, weights)` for each k in order, and `end(run, scales)` where sums need scales.
  /// The caller keeps `kSums` vectors in registers.
  template <class Format, bool kStreaming, int kSums = 0, class Use, class End>
  NYBL_INLINE static void decode(const Slab& w, Use use, End end) {
    constexpr int kRuns = kBlockElements / Format::kRun;
    Format format;
    const int runs = w.blocks * kRuns;
    for (int run = 0; run < runs; ++run) {
      format.begin(w, run);
      _Pragma("GCC unroll 1") for (int i = 0; i < Format::kRun / Format::kPerWord; ++i) {
        const int line = run * (Format::kLines / kRuns) + i;
        if constexpr (kStreaming) prefetch_values<Isa, Format>(w, line);
        NYBL_UNROLL
        for (int index = 0; index < Format::kPerWord; ++index) {
          if constexpr (kSums >= kCrowdedSums) format.free_registers();
          Floats weights[kVectors];
          NYBL_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            weights[v] = format.element(load_words<Isa>(w.values, v, line), v, index);
          }
          use(run * Format::kRun + i * Format::kPerWord + index, weights);
        }
      }
      if constexpr (Format::kScalesSums) {
        Floats scales[kVectors];
        NYBL_UNROLL
        for (int v = 0; v < kVectors; ++v) scales[v] = format.scale(w, run, v);
        end(run, scales);
      }
    }
  }

  template <class Format>
  [[gnu::flatten]] static void widen(const Slab w, std::byte* __restrict out, std::int64_t stride) {
    const auto append = [&](int /*place*/, const Floats(&vectors)[kVectors]) {
      NYBL_UNROLL
      for (int v = 0; v < kVectors; ++v) store(out + vector_offset<Isa>(stride, v, 0), vectors[v]);
      out += kLineBytes;
    };
    decode<Format, false>(w, append, append);
  }

  template <class Format, int kRows>
  [[gnu::flatten, gnu::noinline]] static void multiply(const Rows<float>& x, const Slab& w,
                                                       float* __restrict sums) {
    constexpr bool kIsTall = kRows > kTileRows;
    Floats tile[kRows][kVectors] = {};
    if constexpr (!Format::kScalesSums) load_sums<Isa>(sums, tile);
    const auto add = [&](int k, const Floats(&weights)[kVectors]) {
      const float* three = x.data + k;
      NYBL_UNROLL
      for (int row = 0; row < kRows; ++row) {
        // One address reaches three rows. Tall tiles lack the registers for one to each.
        if (kIsTall && row % 3 == 0) three = anew(row == 0 ? three : three + 3 * x.stride);
        const auto value =
            splat<Floats>(kIsTall ? three[row % 3 * x.stride] : x.data[row * x.stride + k]);
        NYBL_UNROLL
        for (int v = 0; v < kVectors; ++v) tile[row][v] = Isa::fma(value, weights[v], tile[row][v]);
      }
    };
    decode<Format, Format::kStreams, kRows * kVectors>(
        w, add,
        [&](int /*run*/, const Floats(&scales)[kVectors]) { add_scaled<Isa>(tile, scales, sums); });
    if constexpr (!Format::kScalesSums) store_sums<Isa>(tile, sums);
  }

  static void run_tall(const Rows<float>& x, const Slab& w, float* sums) {
    Formats::with_decoder(w.format, [&]<class Format>(Format* /*type*/) {
      if constexpr (Format::kIsQuantized) multiply_at_once<Isa, FloatProduct, Format>(x, w, sums);
    });
  }

  static void run(const Rows<float>& x, const Slab& w, std::byte* scratch, float* sums) {
    Formats::with_decoder(w.format, [&]<class Format>(Format* /*type*/) {
      if constexpr (Format::kIsQuantized && kStripFeatures<Isa> >= 2 * kPanelRows) {
        if (needs_narrow_tile(x.count)) {
          return FloatProduct<Narrow<Isa>>::run_tall(x, w, sums);
        }
      }
      using Copy =
          std::conditional_t<Format::kScalesSums, typename Formats::WidenedWithScales, Widened>;
      multiply_slab<Isa, FloatProduct, Format, Copy>(x, w, scratch, sums);
    });
  }
};

}  // namespace nybl::cpu::micro

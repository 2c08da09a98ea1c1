// FP32 activations times weights of any type, one multiply-add for each element.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/micro/float_formats.h"
#include "cpu/micro/strips.h"

namespace nybl::cpu::micro {

template <class Isa>
struct FloatProduct {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Formats = FloatFormats<Isa>;
  using Widened = typename Formats::Widened;
  static constexpr int kVectors = Isa::kVectors;
  static constexpr int kTileRows = Isa::kFloatRows;

  /// Calls `use(k, weights)` for each k in order, and `end(run, scales)` where sums need scales.
  template <class Format, bool kStreaming, class Use, class End>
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
    Floats tile[kRows][kVectors] = {};
    if constexpr (!Format::kScalesSums) load_sums<Isa>(sums, tile);
    const auto add = [&](int k, const Floats(&weights)[kVectors]) {
      NYBL_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const auto value = splat<Floats>(x.data[row * x.stride + k]);
        NYBL_UNROLL
        for (int v = 0; v < kVectors; ++v) tile[row][v] = Isa::fma(value, weights[v], tile[row][v]);
      }
    };
    decode<Format, Format::kStreams>(w, add, [&](int /*run*/, const Floats(&scales)[kVectors]) {
      add_scaled<Isa>(tile, scales, sums);
    });
    if constexpr (!Format::kScalesSums) store_sums<Isa>(tile, sums);
  }

  template <class Format>
  static void run_as(const Rows<float>& x, const Slab& w, std::byte* scratch, float* sums) {
    using Copy =
        std::conditional_t<Format::kScalesSums, typename Formats::WidenedWithScales, Widened>;
    multiply_slab<Isa, FloatProduct, Format, Copy>(x, w, scratch, sums);
  }

  static void run(const Rows<float>& x, const Slab& w, std::byte* scratch, float* sums) {
    switch (w.format) {
      case core::Format::bf16:
        return run_as<typename Formats::Bf16>(x, w, scratch, sums);
      case core::Format::f16:
        return run_as<typename Formats::F16>(x, w, scratch, sums);
      case core::Format::f32:
        return run_as<typename Formats::F32>(x, w, scratch, sums);
      case core::Format::mxfp4:
        return run_as<typename Formats::Mxfp4>(x, w, scratch, sums);
      case core::Format::fp8:
        return run_as<typename Formats::Fp8>(x, w, scratch, sums);
      case core::Format::nvfp4:
        return run_as<typename Formats::Nvfp4>(x, w, scratch, sums);
      case core::Format::int4:
        return run_as<typename Formats::Int4>(x, w, scratch, sums);
    }
  }
};

}  // namespace nybl::cpu::micro

// FP32 activations times weights of any type, one multiply-add for each element.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/micro/formats.h"
#include "cpu/micro/strips.h"

namespace nybl::cpu::micro {

template <class Isa>
struct FloatProduct {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kVectors = Isa::kVectors;
  static constexpr int kTileRows = Isa::kFloatRows;

  // A format has `kLines` lines to a block, and gives element `index` of each word.
  struct F32 {
    static constexpr int kLines = 32;
    static Floats element(Words words, int /*index*/) { return as<Floats>(words); }
  };
  struct Bf16 {
    static constexpr int kLines = 16;
    static Floats element(Words words, int index) {
      return as<Floats>(index == 0 ? words << 16 : words & 0xFFFF0000U);
    }
  };
  struct F16 {
    static constexpr int kLines = 16;
    static Floats element(Words words, int index) { return f16_value<Floats>(words >> 16 * index); }
  };
  struct Mxfp4 {
    static constexpr int kLines = 4;
    static Floats element(Words words, int index) { return Isa::code_values(words, index); }
  };
  struct Widened : F32 {};

  /// Calls `use(k, weights)` for each k in order.
  template <class Format, bool kStreaming, class Use>
  NYBL_INLINE static void decode(const Slab& w, Use use) {
    constexpr int kPerWord = kBlockElements / Format::kLines;
    constexpr bool kScaled = std::is_same_v<Format, Mxfp4>;
    constexpr int kRun = kScaled ? Format::kLines : 1;
    for (int run = 0; run < w.blocks * Format::kLines / kRun; ++run) {
      Floats scales[kVectors] = {};
      if constexpr (kScaled) {
        if constexpr (kStreaming) prefetch_scales<Isa>(w, run);
        NYBL_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          scales[v] = scale_value<Floats>(load_scale_bytes<Isa>(w, v, run));
        }
      }
      _Pragma("GCC unroll 1") for (int line = run * kRun; line < (run + 1) * kRun; ++line) {
        if constexpr (kStreaming) prefetch_values<Isa, Format>(w, line);
        NYBL_UNROLL
        for (int index = 0; index < kPerWord; ++index) {
          Floats weights[kVectors];
          NYBL_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            weights[v] = Format::element(load_words<Isa>(w.values, v, line), index);
            if constexpr (kScaled) weights[v] *= scales[v];
          }
          use(line * kPerWord + index, weights);
        }
      }
    }
  }

  template <class Format>
  [[gnu::flatten]] static void widen(const Slab w, std::byte* out, std::int64_t stride) {
    decode<Format, false>(w, [=](int k, const Floats(&weights)[kVectors]) {
      NYBL_UNROLL
      for (int v = 0; v < kVectors; ++v) store(out + vector_offset<Isa>(stride, v, k), weights[v]);
    });
  }

  template <class Format, int kRows>
  [[gnu::flatten, gnu::noinline]] static void multiply(const Rows<float>& x, const Slab& w,
                                                       float* sums) {
    Floats tile[kRows][kVectors];
    load_sums<Isa>(sums, tile);
    constexpr bool kStreaming = !std::is_same_v<Format, Widened>;
    decode<Format, kStreaming>(w, [&](int k, const Floats(&weights)[kVectors]) {
      NYBL_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const auto value = splat<Floats>(x.data[row * x.stride + k]);
        NYBL_UNROLL
        for (int v = 0; v < kVectors; ++v) tile[row][v] = Isa::fma(value, weights[v], tile[row][v]);
      }
    });
    store_sums<Isa>(tile, sums);
  }

  static void run(const Rows<float>& x, const Slab& w, std::byte* scratch, float* sums) {
    switch (w.format) {
      case core::Format::mxfp4:
        return multiply_slab<Isa, FloatProduct, Mxfp4>(x, w, scratch, sums);
      case core::Format::bf16:
        return multiply_slab<Isa, FloatProduct, Bf16>(x, w, scratch, sums);
      case core::Format::f16:
        return multiply_slab<Isa, FloatProduct, F16>(x, w, scratch, sums);
      case core::Format::f32:
      case core::Format::fp8:
      case core::Format::nvfp4:
      case core::Format::int4:
        return multiply_slab<Isa, FloatProduct, F32>(x, w, scratch, sums);
    }
  }
};

}  // namespace nybl::cpu::micro

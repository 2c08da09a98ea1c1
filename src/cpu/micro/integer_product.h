// 8-bit activations times MXFP4 weights. Doubled, the weights are integers up to 12, so a block's
// sum is exact; it is then scaled and added in FP32.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/micro/formats.h"
#include "cpu/micro/strips.h"

namespace nybl::cpu::micro {

template <class Isa>
struct IntegerProduct {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Ints = typename Isa::Ints;
  static constexpr int kVectors = Isa::kVectors;
  static constexpr int kTileRows = Isa::kIntegerRows;

  /// Each step takes four weights: the low nibbles of a word of codes, or the high ones.
  static constexpr int kSteps = kBlockElements / kWordBytes;

  struct Mxfp4 {
    static constexpr int kLines = 4;
    static Words weights(const Slab& w, int vector, int block, int step) {
      const Words codes = load_words<Isa>(w.values, vector, block * kLines + step / 2);
      return Isa::doubled_values(codes >> step % 2 * 4 & 0x0F0F0F0FU);
    }
    static Floats scales(const Slab& w, int vector, int block) {
      return quadrupled_scale<Floats>(load_scale_bytes<Isa>(w, vector, block));
    }
  };

  /// A line for each step, then a line of scales.
  struct Widened {
    static constexpr int kLines = kSteps + 1;
    static Words weights(const Slab& w, int vector, int block, int step) {
      return load_words<Isa>(w.values, vector, block * kLines + step);
    }
    static Floats scales(const Slab& w, int vector, int block) {
      return as<Floats>(weights(w, vector, block, kSteps));
    }
  };

  template <class Format>
  [[gnu::flatten]] static void widen(const Slab w, std::byte* out, std::int64_t stride) {
    for (int block = 0; block < w.blocks; ++block) {
      NYBL_UNROLL
      for (int line = 0; line < Widened::kLines; ++line) {
        NYBL_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          store(out + vector_offset<Isa>(stride, v, block * Widened::kLines + line),
                line < kSteps ? Format::weights(w, v, block, line)
                              : as<Words>(Format::scales(w, v, block)));
        }
      }
    }
  }

  template <class Format, int kRows>
  NYBL_INLINE static void sum_block(const Rows<IntegerBlock>& x, const Slab& w, int block,
                                    Ints (&dots)[kRows][kVectors]) {
    NYBL_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if constexpr (std::is_same_v<Format, Mxfp4>) {
        if (step % 2 == 0) prefetch_values<Isa, Format>(w, block * Format::kLines + step / 2);
        if (step == 1) prefetch_scales<Isa>(w, block);
      } else if (step < kRows) {
        // The next tile's rows are too short for the processor to see them coming.
        prefetch<kFirstLevel>(x.data, ((kRows + step) * x.stride + block) * sizeof(IntegerBlock));
      }
      Words weights[kVectors];
      NYBL_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v] = Format::weights(w, v, block, step);
      NYBL_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const IntegerBlock& values = x.data[row * x.stride + block];
        const int first = step % 2 * kBlockBytes + step / 2 * kWordBytes;
        const auto four = splat<Words>(load<std::uint32_t>(&values.values[first]));
        NYBL_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          dots[row][v] =
              Isa::dot(step == 0 ? splat<Ints>(values.start) : dots[row][v], weights[v], four);
        }
      }
    }
  }

  template <class Format, int kRows>
  [[gnu::flatten, gnu::noinline]] static void multiply(const Rows<IntegerBlock>& x, const Slab& w,
                                                       float* sums) {
    Floats tile[kRows][kVectors];
    load_sums<Isa>(sums, tile);
    for (int block = 0; block < w.blocks; ++block) {
      Ints dots[kRows][kVectors] = {};
      sum_block<Format>(x, w, block, dots);
      NYBL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats scales = Format::scales(w, v, block);
        NYBL_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Floats dot = __builtin_convertvector(Isa::total(dots[row][v]), Floats);
          tile[row][v] = Isa::fma(dot, scales * x.data[row * x.stride + block].scale, tile[row][v]);
        }
      }
    }
    store_sums<Isa>(tile, sums);
  }

  static void run(const Rows<IntegerBlock>& x, const Slab& w, std::byte* scratch, float* sums) {
    multiply_slab<Isa, IntegerProduct, Mxfp4>(x, w, scratch, sums);
  }
};

}  // namespace nybl::cpu::micro

// One row of FP32 times MXFP4 weights, for a set where decoding is most of that work. It divides
// the sums by a block's scale and multiplies them back, and so need not scale the weights. Powers
// of two commute with rounding, so the bits are `FloatProduct`'s, which takes whatever is near
// FP32's limits.
#pragma once

#include <cstdint>

#include "cpu/micro/float_product.h"

namespace nybl::cpu::micro {

/// `Isa` also has:
///   lifted_code_values(words, index)  2^25 times `code_values`: the doubled value as a top byte
///   any(mask)                         whether a lane is set
template <class Isa>
struct OneRow : Isa {
  using typename Isa::Floats;
  using typename Isa::Words;
  using Exact = FloatProduct<Isa>;
  using Mxfp4 = typename FloatFormats<Isa>::Mxfp4;

  static constexpr int kVectors = 4;  // So many chains hide the latency of a multiply-add.

  // With scales from 2^-64 to 2^25, and x and the sums as below, no product has a bit under 2^-149,
  // and a lifted sum neither shrinks nor overflows.
  static constexpr std::uint32_t kLeastScale = 127 - 64;
  static constexpr std::uint32_t kUnitScale = 127 + 25;
  static constexpr float kLargestSum = 0x1p30F;

  static bool is_moderate(const float* x, int count) {
    std::uint32_t extreme = 0;
    for (int i = 0; i < count; ++i) {
      const std::uint32_t bits = as<std::uint32_t>(x[i]) & ~kSignBit;
      const std::uint32_t least = as<std::uint32_t>(0x1p-60F);
      extreme |= bits - least > as<std::uint32_t>(0x1p60F) - least ? bits : 0;
    }
    return extreme == 0;
  }

  /// Adds blocks from `block` on, and returns the first that it must leave to `Exact`.
  [[gnu::flatten, gnu::noinline]] static int add_blocks(const float* x, const Slab w, int block,
                                                        float* sums) {
    Floats tile[1][kVectors];
    load_sums<OneRow>(sums, tile);
    Floats(&row)[kVectors] = tile[0];
    for (; block < w.blocks; ++block) {
      prefetch_scales<OneRow>(w, block);
      Words shifts[kVectors];
      typename Isa::Ints extreme{};
      NYBL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        shifts[v] = kUnitScale - load_scale_bytes<OneRow>(w, v, block);
        extreme |= shifts[v] > kUnitScale - kLeastScale;
        extreme |= as<Floats>(as<Words>(row[v]) & ~kSignBit) > kLargestSum;
      }
      if (Isa::any(extreme)) break;

      NYBL_UNROLL
      for (int v = 0; v < kVectors; ++v) row[v] *= as<Floats>((127U + shifts[v]) << kMantissaBits);
      _Pragma("GCC unroll 1") for (int i = 0; i < Mxfp4::kLines; ++i) {
        const int line = block * Mxfp4::kLines + i;
        prefetch_values<OneRow, Mxfp4>(w, line);
        NYBL_UNROLL
        for (int step = 0; step < 8 * kVectors; ++step) {
          const int index = step / kVectors;
          const int v = step % kVectors;
          row[v] = Isa::fma(splat<Floats>(x[std::int64_t{line} * 8 + index]),
                            Isa::lifted_code_values(load_words<OneRow>(w.values, v, line), index),
                            row[v]);
        }
      }
      NYBL_UNROLL
      for (int v = 0; v < kVectors; ++v) row[v] *= as<Floats>((127U - shifts[v]) << kMantissaBits);
    }
    store_sums<OneRow>(tile, sums);
    return block;
  }

  /// Each vector takes half a word at a time. With a weight at a time, what its group shares would
  /// be loaded for each, and the loads would take longer than the arithmetic.
  [[gnu::flatten, gnu::noinline]] static void add_int4(const float* x, const Slab w, float* sums) {
    using Int4 = typename FloatFormats<OneRow>::Int4;
    Floats tile[1][kVectors];
    load_sums<OneRow>(sums, tile);
    Floats(&row)[kVectors] = tile[0];
    Int4 format;
    for (int line = 0; line < w.blocks * Int4::kLines; ++line, x += Int4::kPerWord) {
      format.begin(w, line);
      prefetch_values<OneRow, Int4>(w, line);
      const Int4Group<OneRow>* groups = format.current;
      NYBL_UNROLL
      for (int step = 0; step < 2 * kVectors; ++step) {
        const int first = step / kVectors * 4;
        const int v = step % kVectors;
        const Words words = load_words<OneRow>(w.values, v, line);
        groups = anew(groups);
        NYBL_UNROLL
        for (int k = first; k < first + 4; ++k) {
          row[v] = Isa::fma(splat<Floats>(x[k]), groups[v].value(words, k), row[v]);
        }
      }
    }
    store_sums<OneRow>(tile, sums);
  }

  static void run_int4(const float* x, const Slab& w, float* sums) {
    for (int feature = 0; feature < kSlabFeatures; feature += kStripFeatures<OneRow>) {
      add_int4(x, strip_of(w, feature), sums + feature);
    }
  }

  /// The other quantised formats only gain the wider tile.
  template <class Decoder>
  static void run_wide(const Rows<float>& x, const Slab& w, float* sums) {
    for (int feature = 0; feature < kSlabFeatures; feature += kStripFeatures<OneRow>) {
      FloatProduct<OneRow>::template multiply<Decoder, 1>(x, strip_of(w, feature), sums + feature);
    }
  }

  static void run(const Rows<float>& x, const Slab& w, std::byte* scratch, float* sums) {
    using Wide = FloatFormats<OneRow>;
    if (x.count == 1 && w.format == Format::fp8) return run_wide<typename Wide::Fp8>(x, w, sums);
    if (x.count == 1 && w.format == Format::nvfp4)
      return run_wide<typename Wide::Nvfp4>(x, w, sums);
    if (x.count == 1 && w.format == Format::int4) return run_int4(x.data, w, sums);
    if (x.count != 1 || w.format != Format::mxfp4 ||
        !is_moderate(x.data, w.blocks * kBlockElements)) {
      return Exact::run(x, w, scratch, sums);
    }
    for (int feature = 0; feature < kSlabFeatures; feature += kStripFeatures<OneRow>) {
      const Slab strip = strip_of(w, feature);
      for (int block = 0; (block = add_blocks(x.data, strip, block, sums + feature)) < w.blocks;
           ++block) {
        Slab one = strip;
        one.blocks = 1;
        one.first_scale += block;
        one.values.data += std::int64_t{block} * Mxfp4::kLines * kLineBytes;
        for (int part = 0; part < kStripFeatures<OneRow>; part += kStripFeatures<Isa>) {
          Exact::template multiply<Mxfp4, 1>({x.data + std::int64_t{block} * kBlockElements, 0, 1},
                                             strip_of(one, part), sums + feature + part);
        }
      }
    }
  }
};

}  // namespace nybl::cpu::micro

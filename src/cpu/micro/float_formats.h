// Weights of each format as FP32, exactly.
#pragma once

#include <cstdint>

#include "cpu/micro/formats.h"
#include "cpu/micro/int4_group.h"
#include "cpu/micro/strips.h"

namespace nybl::cpu::micro {

/// A decoder walks along a strip, in runs of `kRun` elements. It has:
///   kLines, kPerWord          the lines of a block, and the elements of a word
///   begin(w, run)             reads what a run shares
///   free_registers()          has the next elements load that again
///   element(words, v, index)  element `index` of each word of vector `v`
///   scale(w, run, v)          if `kScalesSums`, the factor that a run's sums still need
template <class Isa>
struct FloatFormats {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kVectors = Isa::kVectors;

  template <int kBits, int kRunElements = 32 / kBits>
  struct Decoder {
    static constexpr int kLines = kBits;
    static constexpr int kPerWord = 32 / kBits;
    static constexpr int kRun = kRunElements;
    static constexpr bool kStreams = true;
    static constexpr bool kScalesSums = kRun == kHalfElements;
    static constexpr bool kIsQuantized = kBits <= 8;
    static void begin(const Slab& /*w*/, int /*run*/) {}
    static void free_registers() {}
  };

  struct F32 : Decoder<32> {
    static Floats element(Words words, int /*v*/, int /*index*/) { return as<Floats>(words); }
  };

  struct Bf16 : Decoder<16> {
    static Floats element(Words words, int /*v*/, int index) {
      return bf16_value<Floats>(words, index);
    }
  };

  struct F16 : Decoder<16> {
    static Floats element(Words words, int /*v*/, int index) {
      return f16_value<Floats>(words >> 16 * index);
    }
  };

  struct Mxfp4 : Decoder<4, kBlockElements> {
    void begin(const Slab& w, int block) {
      prefetch_scales<Isa>(w, block);
      NYBL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        scales[v] = scale_value<Floats>(load_scale_bytes<Isa>(w, v, block));
      }
    }
    Floats element(Words words, int v, int index) const {
      return Isa::code_values(words, index) * scales[v];
    }

    Floats scales[kVectors];
  };

  struct Fp8 : Decoder<8, kHalfElements> {
    static Floats element(Words words, int /*v*/, int index) {
      return Isa::e4m3_values(words, index);
    }
    static Floats scale(const Slab& w, int run, int v) {
      return load_fp8_scales<Isa>(w, v, run / 2);
    }
  };

  struct Nvfp4 : Decoder<4, kHalfElements> {
    void begin(const Slab& w, int run) {
      const unsigned index = w.first_scale + run;
      if (run != 0 && index % kWordBytes != 0) return;
      prefetch_scales<Isa>(w, index);
      _Pragma("GCC unroll 1") for (int v = 0; v < kVectors; ++v) {
        const Words bytes = load_words<Isa>(w.scales, v, index / kWordBytes);
        NYBL_UNROLL
        for (int i = 0; i < kWordBytes; ++i) scales[i][v] = Isa::e4m3_values(bytes, i);
      }
    }
    static Floats element(Words words, int /*v*/, int index) {
      return Isa::code_values(words, index);
    }
    Floats scale(const Slab& w, int run, int v) const {
      return scales[static_cast<unsigned>(w.first_scale + run) % kWordBytes][v];
    }

    Floats scales[kWordBytes][kVectors];
  };

  struct Int4 : Decoder<4> {
    using Groups = Int4Group<Isa>[kVectors];

    void begin(const Slab& w, int line) {
      if (line != next_line) [[likely]]
        return;
      if (line == 0) place = GroupPlace(w);
      if (place.next(w)) prepare(w, place.first(), groups);
      current = groups[place.offset()];
      next_line = place.end * Decoder<4>::kLines;
    }
    /// Apart, so that it is compiled once for all tiles.
    [[gnu::noinline]] static void prepare(const Slab& w, int first, Groups* __restrict out) {
      prefetch_int4_scales<Isa>(w, first);
      Int4Group<Isa>::prepare(w, first, out);
    }
    void free_registers() { current = anew(current); }
    Floats element(Words words, int v, int index) const { return current[v].value(words, index); }

    int next_line = 0;
    GroupPlace place;
    const Int4Group<Isa>* current = nullptr;
    Groups groups[kGroupsAtOnce];
  };

  struct Widened : F32 {
    static constexpr bool kStreams = false;
  };

  /// Each run's lines are followed by one of scales.
  struct WidenedWithScales : Widened {
    static constexpr int kRun = kHalfElements;
    static constexpr int kLines = 2 * (kRun + 1);
    static constexpr bool kScalesSums = true;
    static Floats scale(const Slab& w, int run, int v) {
      return as<Floats>(load_words<Isa>(w.values, v, run * (kRun + 1) + kRun));
    }
  };

  /// Calls `body` with a null pointer to the format's decoder.
  template <class Body>
  static void with_decoder(Format format, const Body& body) {
    switch (format) {
      case Format::bf16:
        return body(static_cast<Bf16*>(nullptr));
      case Format::f16:
        return body(static_cast<F16*>(nullptr));
      case Format::f32:
        return body(static_cast<F32*>(nullptr));
      case Format::mxfp4:
        return body(static_cast<Mxfp4*>(nullptr));
      case Format::fp8:
        return body(static_cast<Fp8*>(nullptr));
      case Format::nvfp4:
        return body(static_cast<Nvfp4*>(nullptr));
      case Format::int4:
        return body(static_cast<Int4*>(nullptr));
    }
  }
};

}  // namespace nybl::cpu::micro

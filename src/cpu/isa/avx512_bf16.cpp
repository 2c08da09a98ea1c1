// AVX-512 with BF16 dot products: two multiply-adds for each lane.
#include <type_traits>

#include "cpu/micro/bf16_int4.h"
#include "cpu/micro/strips.h"

namespace nybl::cpu::micro::bf16 {
namespace {

struct DotProduct : Vectors {
  static constexpr int kVectors = 4;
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
    BlockDecoder<Format, kVectors> decoder;
    for (int block = 0; block < w.blocks; ++block) {
      decoder.start(w, block);
      _Pragma("GCC unroll 1") for (int v = 0; v < kVectors; ++v) {
        decoder.decode(w, v, block, out + v * stride + block * kPairs * kLineBytes);
      }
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
      prefetch_values<DotProduct, Format>(w, line);
    }
    Words weights[kVectors];
    NYBL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      weights[v] = in_register(Format::pair(load_line(w, v, line), common[v], pair, 0));
    }
    NYBL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto two = splat<Words>(x.data[block * x.term_stride + row].pairs[first + pair]);
      NYBL_UNROLL
      for (int v = 0; v < kVectors; ++v) tile[row][v] = vdpbf16ps(tile[row][v], two, weights[v]);
    }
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
    if constexpr (HasFallback<Format>) {
      if (!Format::takes(w, kVectors, block)) [[unlikely]] {
        return add_run<typename Format::Fallback>(x, w, block, end, tile);
      }
    }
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
    if constexpr (!Format::kScalesSums) load_sums<DotProduct>(sums, tile);
    for (int block = 0; block < w.blocks;) {
      Format::template prefetch<DotProduct>(w, block);
      const int end = Format::end_of_run(w, block);
      add_run<Format>(x, w, block, end, tile);
      block = end;
      if constexpr (Format::kScalesSums) {
        Floats scales[kVectors];
        NYBL_UNROLL
        for (int v = 0; v < kVectors; ++v) scales[v] = load_fp8_scales<Vectors>(w, v, end - 1);
        add_scaled<DotProduct>(tile, scales, sums);
      }
    }
    if constexpr (!Format::kScalesSums) store_sums<DotProduct>(tile, sums);
  }
};

void multiply(const Rows<Bf16Block>& x, const Slab& w, std::byte* scratch, float* sums) {
  switch (w.format) {
    case Format::bf16:
      return multiply_slab<DotProduct, DotProduct, Bf16Weights>(x, w, scratch, sums);
    case Format::mxfp4:
      return multiply_slab<DotProduct, DotProduct, Mxfp4Weights>(x, w, scratch, sums);
    case Format::fp8:
      return multiply_slab<DotProduct, DotProduct, Fp8Weights, DotProduct::WidenedFp8>(
          x, w, scratch, sums);
    case Format::nvfp4:
      return multiply_slab<DotProduct, DotProduct, Nvfp4Weights>(x, w, scratch, sums);
    case Format::int4:
      if (w.zeros.data == nullptr) {
        return multiply_slab<DotProduct, DotProduct, SymmetricInt4>(x, w, scratch, sums);
      }
      return multiply_slab<DotProduct, DotProduct, Int4WithBf16Scales>(x, w, scratch, sums);
    case Format::f16:
    case Format::f32:
      __builtin_trap();  // Too many terms for any plan.
  }
}

}  // namespace
}  // namespace nybl::cpu::micro::bf16

constinit const nybl::cpu::Bf16Kernels nybl::cpu::avx512_bf16_kernels = {
    .tiles = false,
    .multiply = micro::bf16::multiply,
    .split = micro::bf16::split,
    .remove_gain = micro::bf16::remove_gain};

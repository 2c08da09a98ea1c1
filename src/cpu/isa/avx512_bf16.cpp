// AVX-512 with BF16 dot products: two multiply-adds for each lane.
#include <type_traits>

#include "cpu/micro/bf16_formats.h"
#include "cpu/micro/strips.h"

namespace nybl::cpu::micro::bf16 {
namespace {

struct DotProduct : Vectors {
  static constexpr int kVectors = 4;
  static constexpr int kTileRows = 6;

  struct Widened : Bf16Weights {
    static Words pair(Words line, Words /*common*/, int /*pair*/, int /*term*/) { return line; }
  };

  template <class Format>
  [[gnu::flatten]] static void widen(const Slab w, std::byte* out, std::int64_t stride) {
    for (int block = 0; block < w.blocks; ++block) {
      for (int v = 0; v < kVectors; ++v) {
        decode_block<Format>(w, v, block, out + v * stride + block * kPairs * kLineBytes);
      }
    }
  }

  template <class Format, int kRows>
  NYBL_INLINE static void add_pair(const Rows<Bf16Block>& x, const Slab& w, int block, int pair,
                                   const Words (&common)[kVectors],
                                   Floats (&tile)[kRows][kVectors]) {
    constexpr int kPerLine = kPairs / Format::kLines;
    if (!std::is_same_v<Format, Widened> && pair % kPerLine == 0) {
      prefetch_values<DotProduct, Format>(w, block * Format::kLines + pair / kPerLine);
    }
    Words weights[kVectors];
    NYBL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      weights[v] = in_register(decode_pair<Format>(w, v, block, common[v], pair, 0));
    }
    NYBL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto two = splat<Words>(x.data[block * x.term_stride + row].pairs[pair]);
      NYBL_UNROLL
      for (int v = 0; v < kVectors; ++v) tile[row][v] = vdpbf16ps(tile[row][v], two, weights[v]);
    }
  }

  template <class Format, int kRows>
  [[gnu::flatten, gnu::noinline]] static void multiply(const Rows<Bf16Block>& x, const Slab& w,
                                                       float* sums) {
    Floats tile[kRows][kVectors];
    load_sums<DotProduct>(sums, tile);
    for (int block = 0; block < w.blocks; ++block) {
      Words common[kVectors];
      NYBL_UNROLL
      for (int v = 0; v < kVectors; ++v) common[v] = Format::common(w, v, block);
      if constexpr (std::is_same_v<Format, Mxfp4Weights>) {
        prefetch_scales<DotProduct>(w, block);
        NYBL_UNROLL
        for (int pair = 0; pair < kPairs; ++pair) add_pair<Format>(x, w, block, pair, common, tile);
      } else {
        _Pragma("GCC unroll 1") for (int pair = 0; pair < kPairs; ++pair) {
          // The next tile's rows.
          prefetch<kFirstLevel>(x.data, (block * x.term_stride + kRows + pair / 3) * kLineBytes);
          add_pair<Format>(x, w, block, pair, common, tile);
        }
      }
    }
    store_sums<DotProduct>(tile, sums);
  }
};

void multiply(const Rows<Bf16Block>& x, const Slab& w, std::byte* scratch, float* sums) {
  switch (w.format) {
    case Format::bf16:
      return multiply_slab<DotProduct, DotProduct, Bf16Weights>(x, w, scratch, sums);
    case Format::mxfp4:
      return multiply_slab<DotProduct, DotProduct, Mxfp4Weights>(x, w, scratch, sums);
    case Format::f16:
    case Format::f32:
    case Format::fp8:
    case Format::nvfp4:
    case Format::int4:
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

// AMX.
#include "cpu/isa/amx_bf16.h"
#include "cpu/isa/amx_int4.h"
#include "cpu/isa/amx_int8.h"
#include "cpu/micro/bf16_int4_tables.h"

namespace nybl::cpu::micro::bf16 {
namespace {

template <int kRowTiles, class Format, int kPanels>
[[gnu::flatten, gnu::noinline]] void multiply_band(const Bf16Strip<Format, kPanels> strip, int row,
                                                   float* sums) {
  constexpr int kTiles = kRowTiles * kPanels;
  const auto sums_of = [=](std::int64_t tile) {
    return sums + tile / kPanels * kAmxRows * kSlabFeatures + tile % kPanels * kPanelRows;
  };
  for_tiles<kTiles>([&](auto tile) {
    Format::kScalesSums ? tilezero<tile>() : tileloadd<tile>(sums_of(tile), kSumRowBytes);
  });
  strip.template add_to_tiles<kRowTiles>(row, [&](int block) {
    if (strip.x.count > kAmxBandRows) strip.prefetch_sums(sums, kAmxBandRows, block);
    if (!Format::kScalesSums || block + 1 != Format::end_of_run(strip.w, block)) return;
    Floats scales[kPanels];
    for (int v = 0; v < kPanels; ++v) scales[v] = load_fp8_scales<Vectors>(strip.w, v, block);
    drain_tiles<kRowTiles, kPanels>(strip.x.count - row, [&](std::int64_t i, int v, Words tile) {
      float* sum = sums + i * kSlabFeatures + v * kPanelRows;
      store(sum, Vectors::fma(as<Floats>(tile), scales[v], load<Floats>(sum)));
    });
  });
  if constexpr (!Format::kScalesSums) {
    for_tiles<kTiles>([&](auto tile) { tilestored<tile>(sums_of(tile), kSumRowBytes); });
  }
}

template <class Format>
void multiply_as(const Rows<Bf16Block>& x, const Slab& w, std::byte* scratch, float* sums) {
  const Palette palette(x.count);
  for_strips(x.count, [&](auto panels, int feature) {
    const Bf16Strip<Format, panels> strip{{}, x, strip_of(w, feature), {0, w.blocks}, scratch};
    for_bands<panels>(x.count, [&](auto row_tiles, int row) {
      multiply_band<row_tiles>(strip, row, sums + std::int64_t{row} * kSlabFeatures + feature);
    });
  });
}

void multiply(const Rows<Bf16Block>& x, const Slab& w, std::byte* scratch, float* sums) {
  switch (w.format) {
    case Format::bf16:
      return multiply_as<Bf16Weights>(x, w, scratch, sums);
    case Format::f16:
      return multiply_as<F16Weights>(x, w, scratch, sums);
    case Format::mxfp4:
      return multiply_as<Mxfp4Weights>(x, w, scratch, sums);
    case Format::fp8:
      return multiply_as<Fp8Weights>(x, w, scratch, sums);
    case Format::nvfp4:
      return multiply_as<Nvfp4Weights>(x, w, scratch, sums);
    case Format::int4:
      if (w.scale_type == DType::f16) return multiply_as<Int4WithF16Scales>(x, w, scratch, sums);
      return w.zeros.data == nullptr
                 ? multiply_as<Int4ByTable<false, LookUp::narrow>>(x, w, scratch, sums)
                 : multiply_as<Int4ByTable<true, LookUp::narrow>>(x, w, scratch, sums);
    case Format::f32:
      __builtin_trap();  // Too many terms for any plan.
  }
}

}  // namespace
}  // namespace nybl::cpu::micro::bf16

constinit const nybl::cpu::Bf16Kernels nybl::cpu::amx_kernels = {
    .tiles = true,
    .multiply = micro::bf16::multiply,
    .split = micro::bf16::split,
    .remove_gain = micro::bf16::remove_gain,
    .fold = micro::bf16::fold,
    .multiply_folded = micro::bf16::multiply_folded};

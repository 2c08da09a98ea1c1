// MXFP4 times MXFP4 on AMX-INT8. Where the scales of a run of a row span at most 3, they fold into
// its doubled values, which stay bytes. The run's sums then never leave their tiles.
//
// Other runs take the BF16 product. Each run is summed from zero and then added, and the product of
// two runs that fold is exact in FP32 too. So both products give it the same bits, and the choice
// may depend on the neighbouring rows.
#pragma once

#include "cpu/isa/amx_bf16.h"

namespace nybl::cpu::micro::bf16 {
namespace {

inline constexpr int kWidestSpan = 3;
static_assert(kFoldBlocks * kBlockElements * (12 << kWidestSpan) * (12 << kWidestSpan) < 1 << 24);

/// Given the least and the greatest scale byte. Within 2^±32, no sum underflows or overflows.
template <class Scales>
NYBL_INLINE auto is_wide(Scales least, Scales greatest) {
  return (greatest - least > kWidestSpan) | (least < 127 - 32) | (greatest > 127 + 32);
}

/// What a folded 1 stands for: half the least scale.
template <class Float, class Scales>
NYBL_INLINE Float unit_of(Scales least) {
  return as<Float>((least - 1) << kMantissaBits);
}

/// The code in the low nibble of each byte, doubled, and shifted by the high nibble of `shifts`.
NYBL_INLINE Words folded(Words codes, Words shifts) {
  using Bytes [[gnu::vector_size(kLineBytes)]] = std::int8_t;
  constexpr Bytes kValues = {0, 1, 2,  3,  4,  6,  8,  12, 0, -1, -2,  -3,  -4,  -6,  -8,  -12,
                             0, 2, 4,  6,  8,  12, 16, 24, 0, -2, -4,  -6,  -8,  -12, -16, -24,
                             0, 4, 8,  12, 16, 24, 32, 48, 0, -4, -8,  -12, -16, -24, -32, -48,
                             0, 8, 16, 24, 32, 48, 64, 96, 0, -8, -16, -24, -32, -48, -64, -96};
  return look_up_bytes({as<Words>(kValues)}, (codes & 0x0F0F0F0FU) | shifts);
}

/// What `split` makes of the dequantised block.
NYBL_INLINE Words term_of_codes(const std::uint8_t* codes, std::uint32_t scale) {
  constexpr Floats kValues = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.F, -0.5, -1, -1.5, -2, -3, -4, -6};
  const Floats block = _mm512_castps128_ps512(load<__m128>(codes));
  const Words words = as<Words>(Vectors::permute(block, kLane / 4)) >> kLane % 4 * 4;
  const Floats values = kValues * scale_value<float>(scale) * (kGain / 4);
  return term_of(Vectors::permute(values, words), Vectors::permute(values, words >> 16), 0);
}

inline float fold(const std::uint8_t* codes, const std::uint8_t* scales, int blocks,
                  Bf16Block* terms, FoldedLine* out, std::int64_t stride) {
  std::uint32_t least = 255;
  std::uint32_t greatest = 0;
  for (std::int64_t block = 0; block < blocks; ++block) {
    store(terms + block * stride, term_of_codes(codes + block * kBlockBytes, scales[block]));
    least = scales[block] < least ? scales[block] : least;
    greatest = scales[block] > greatest ? scales[block] : greatest;
  }
  if (is_wide(least, greatest)) return 0;
  for (std::int64_t block = 0; block < blocks; block += 2, out += stride) {
    // Each word twice: for its low nibbles and for its high ones, as the weights have them.
    const Floats both = _mm512_castps256_ps512(load<__m256>(codes + block * kBlockBytes));
    const Words words = as<Words>(Vectors::permute(both, kLane / 2)) >> kLane % 2 * 4;
    const Words scale = kLane < 8 ? splat<Words>(std::uint32_t{scales[block]})
                                  : splat<Words>(std::uint32_t{scales[block + 1]});
    store(out, folded(words, four_times((scale - least) << 4)));
  }
  return unit_of<float>(least) * kGain;
}

/// A run of a strip. A step is two blocks.
template <int kPanels>
struct Int8Strip : Strip<kPanels> {
  using Base = Strip<kPanels>;
  static constexpr int kLines = Mxfp4Weights::kLines;

  FoldedRows x;  ///< From the first of `blocks` on.
  Slab w;
  Blocks blocks;
  std::byte* scratch;
  Words least[kPanels];

  /// Finds each feature's least scale, and returns whether all of them fold.
  bool read_scales() {
    Words wide{};
    NYBL_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      Words low = ~Words{};
      Words high{};
      for (int block = blocks.begin; block < blocks.end; ++block) {
        const Words scale = load_scale_bytes<Vectors>(w, panel, block);
        low = scale < low ? scale : low;
        high = scale > high ? scale : high;
      }
      least[panel] = low;
      wide |= as<Words>(is_wide(low, high));
    }
    for (int block = 0; block < kFoldBlocks; block += kWordBytes) {
      prefetch_line<Base>(w.scales, (blocks.end + block + kWordBytes - 1) / kWordBytes,
                          w.scale_lines);
    }
    return !any(wide);
  }

  std::byte* decoded(int step) const {
    return scratch + Base::slot(x.terms.count, step) * kPanels * kTileBytes;
  }

  /// The half of a tile that an odd last block leaves out meets zeros in x.
  NYBL_INLINE void decode(int step, int panel) const {
    NYBL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int block = blocks.begin + 2 * step + half;
      if (block == blocks.end) return;
      Base::template prefetch_weights<kLines>(w, panel, block);
      const Words shifts =
          four_times((load_scale_bytes<Vectors>(w, panel, block) - least[panel]) << 4);
      std::byte* out = decoded(step) + panel * kTileBytes + half * kTileBytes / 2;
      NYBL_UNROLL
      for (std::int64_t line = 0; line < kLines; ++line) {
        const Words codes = load_line(w.values, panel, std::int64_t{block} * kLines + line);
        store(out + 2 * line * kLineBytes, folded(codes, shifts));
        store(out + (2 * line + 1) * kLineBytes, folded(codes >> 4, shifts));
      }
    }
  }
};

/// Wide rows have a unit of 0, and keep their sums.
template <int kRowTiles, int kPanels>
[[gnu::flatten, gnu::noinline]] void add_int8_band(const Int8Strip<kPanels> strip, int row,
                                                   float* sums) {
  using Base = Strip<kPanels>;
  const FoldedRows& x = strip.x;
  const int rows = x.terms.count;
  const int steps = (strip.blocks.end - strip.blocks.begin + 1) / 2;
  sums += std::int64_t{row} * kSlabFeatures;
  const int decoded_steps = row == 0 ? steps : 0;
  for (int step = 0; step < Base::kStepsAhead && step < decoded_steps; ++step) {
    for_tiles<kPanels>([&](int panel) { strip.decode(step, panel); });
  }
  for (int step = 0; step < steps; ++step) {
    if (rows > kAmxBandRows) Base::prefetch_sums(sums, 0, step);
    const int ahead = step + Base::kStepsAhead;
    Base::template multiply_step<kRowTiles>(x.lines + step * x.terms.term_stride + row, rows,
                                            strip.decoded(step), kTileBytes, [&](int panel) {
                                              if (ahead < decoded_steps) strip.decode(ahead, panel);
                                            });
  }
  drain_tiles<kRowTiles, kPanels>(rows - row, [&](std::int64_t i, int v, Words tile) {
    float* sum = sums + i * kSlabFeatures + v * kPanelRows;
    const Floats dots = __builtin_convertvector(as<Vectors::Ints>(tile), Floats);
    store(sum, Vectors::fma(dots * x.units[row + i], unit_of<Floats>(strip.least[v]),
                            load<Floats>(sum)));
  });
}

/// Row i of the strip's x belongs to row `places[i]` of the sums, or to row i if that is null.
template <int kRowTiles, int kPanels>
[[gnu::flatten, gnu::noinline]] void add_bf16_band(const Bf16Strip<Mxfp4Weights, kPanels> strip,
                                                   int row, const int* places, float* sums) {
  strip.template add_to_tiles<kRowTiles>(row, [&](int block) {
    const int step = block - strip.blocks.begin;
    if (strip.x.count > kAmxBandRows && places == nullptr && step % 2 == 0) {
      strip.prefetch_sums(sums, row, step / 2);
    }
  });
  drain_tiles<kRowTiles, kPanels>(strip.x.count - row, [&](int i, int v, Words tile) {
    float* sum = sums +
                 std::int64_t{places == nullptr ? row + i : places[row + i]} * kSlabFeatures +
                 v * kPanelRows;
    store(sum, load<Floats>(sum) + as<Floats>(tile));
  });
}

/// The rows whose run does not fold. If they are few, the others need not take the BF16 product.
struct WideRows {
  WideRows(const FoldedRows& x, int blocks, Bf16Block* memory) {
    if (x.lines == nullptr) return;
    const int most = x.terms.count <= kAmxBandRows ? 0 : x.terms.count / kRowsPerWideRow;
    for (int row = 0; row < x.terms.count; ++row) {
      if (x.units[row] != 0) continue;
      if (terms.count == most) return;
      places[terms.count++] = row;
    }
    are_few = true;
    terms.data = memory;
    terms.term_stride = terms.count | 1;
    for (int block = 0; terms.count > 0 && block < blocks; ++block, memory += terms.term_stride) {
      for (int i = 0; i < terms.count; ++i) {
        memory[i] = x.terms.data[block * x.terms.term_stride + places[i]];
      }
    }
  }

  bool are_few = false;
  Rows<Bf16Block> terms{};
  int places[kTallestTile / kRowsPerWideRow];
};

inline void multiply_folded(const FoldedRows& all, const Slab& w, std::byte* scratch, float* sums) {
  FoldedRows x = all;
  const int rows = x.terms.count;
  const Palette palette(rows);
  for (int block = 0; block < w.blocks; block += kFoldBlocks) {
    const Blocks run{block, block + kFoldBlocks < w.blocks ? block + kFoldBlocks : w.blocks};
    const WideRows wide(x, run.end - run.begin,
                        reinterpret_cast<Bf16Block*>(scratch + kFoldedStripBytes));
    for_strips(rows, [&](auto panels, int feature) {
      const Slab strip = strip_of(w, feature);
      const auto in_bf16 = [&](const Rows<Bf16Block>& terms, const int* places) {
        for_bands<panels>(terms.count, [&](auto row_tiles, int row) {
          add_bf16_band<row_tiles, panels>({{}, terms, strip, run, scratch}, row, places,
                                           sums + feature);
        });
      };
      Int8Strip<panels> bytes{{}, x, strip, run, scratch, {}};
      if (!wide.are_few || !bytes.read_scales()) return in_bf16(x.terms, nullptr);
      for_bands<panels>(rows, [&](auto row_tiles, int row) {
        add_int8_band<row_tiles>(bytes, row, sums + feature);
      });
      in_bf16(wide.terms, wide.places);
    });
    if (run.end == w.blocks) break;
    x.terms.data += kFoldBlocks * x.terms.term_stride;
    if (x.lines == nullptr) continue;
    x.lines += kFoldBlocks / 2 * x.terms.term_stride;
    x.units += x.terms.term_stride;
  }
}

}  // namespace
}  // namespace nybl::cpu::micro::bf16

// AMX's BF16 product. A decoded block of a panel is one tile, and so is a block of 16 rows of x.
#pragma once

#include "cpu/isa/amx_tiles.h"

namespace nybl::cpu::micro::bf16 {
namespace {

template <class Format, int kPanels>
struct Bf16Strip : Strip<kPanels> {
  using Base = Strip<kPanels>;
  static constexpr int kPanelBytes = Format::kTerms * kTileBytes;

  Rows<Bf16Block> x;  ///< From the first of `blocks` on.
  Slab w;
  Blocks blocks;
  std::byte* scratch;

  std::byte* decoded(int step) const {
    return scratch + Base::slot(x.count, step) * kPanels * kPanelBytes;
  }

  /// Multiplies the band that starts at `row`, and calls `done(block)` after each block.
  template <int kRowTiles, class Done>
  NYBL_INLINE void add_to_tiles(int row, const Done& done) const {
    const Bf16Block* rows = x.data + row;
    const int steps = blocks.end - blocks.begin;
    BlockDecoder<Format, kPanels> decoder;
    for (int step = row == 0 ? -Base::kStepsAhead : 0; step < steps; ++step) {
      if (const int ahead = step + Base::kStepsAhead; row == 0 && ahead < steps) {
        Base::template prefetch_weights<Format::kLines>(w, blocks.begin + ahead);
        Format::template prefetch<Base>(w, blocks.begin + ahead);
        decoder.decode(w, blocks.begin + ahead, decoded(ahead), kPanelBytes);
      }
      if (step < 0) continue;
      for (int term = 0; term < x.terms; ++term, rows += x.term_stride) {
        for (std::int64_t w_term = 0; w_term < Format::kTerms; ++w_term) {
          Base::template multiply_step<kRowTiles>(rows, x.count,
                                                  decoded(step) + w_term * kTileBytes, kPanelBytes);
        }
      }
      done(blocks.begin + step);
    }
  }
};

}  // namespace
}  // namespace nybl::cpu::micro::bf16

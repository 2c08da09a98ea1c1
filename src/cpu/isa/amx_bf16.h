// AMX's BF16 product. A decoded block of a panel is one tile, and so is a block of 16 rows of x.
#pragma once

#include "cpu/isa/amx_tiles.h"
#include "cpu/micro/bf16_walk.h"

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
    typename BlockDecoder<Format, Base>::Memory memory;
    BlockDecoder<Format, Base> decoder(w, memory);
    const auto decode = [&](int step, int panel) {
      if (panel == 0) Format::template prefetch<Base>(w, blocks.begin + step);
      Base::template prefetch_weights<Format::kLines>(w, panel, blocks.begin + step);
      decoder.decode(w, panel, blocks.begin + step, decoded(step) + panel * kPanelBytes);
    };
    const int decoded_steps = row == 0 ? steps : 0;
    const int first_steps = decoded_steps < Base::kStepsAhead ? decoded_steps : Base::kStepsAhead;
    _Pragma("GCC unroll 1") for (int step = 0; step < first_steps; ++step) {
      decoder.start(w, blocks.begin + step);
      _Pragma("GCC unroll 1") for (int panel = 0; panel < kPanels; ++panel) decode(step, panel);
    }
    for (int step = 0; step < steps; ++step, rows += x.terms * x.term_stride) {
      int product = 0;
      if (const int ahead = step + Base::kStepsAhead; ahead < decoded_steps) {
        decoder.start(w, blocks.begin + ahead);
        // Decoding hides behind the products of all the weights' terms, not only the first.
        for_tiles<Format::kTerms>([&](auto term) {
          Base::template multiply_step<kRowTiles>(rows, x.count, decoded(step) + term * kTileBytes,
                                                  kPanelBytes, [&](int panel) {
                                                    const int turn = term * kPanels + panel;
                                                    if ((turn + 1) % Format::kTerms == 0)
                                                      decode(ahead, turn / Format::kTerms);
                                                  });
        });
        product = Format::kTerms;
      }
      for (; product < x.terms * Format::kTerms; ++product) {
        Base::template multiply_step<kRowTiles>(
            rows + product / Format::kTerms * x.term_stride, x.count,
            decoded(step) + product % Format::kTerms * kTileBytes, kPanelBytes);
      }
      done(blocks.begin + step);
    }
  }
};

}  // namespace
}  // namespace nybl::cpu::micro::bf16

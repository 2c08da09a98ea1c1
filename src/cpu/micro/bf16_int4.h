// INT4 weights with any BF16 scales, as pairs of BF16 numbers.
#pragma once

#include <cstdint>

#include "cpu/micro/bf16_formats.h"
#include "cpu/micro/int4_group.h"

namespace nybl::cpu::micro::bf16 {
namespace {

/// One exact multiply-add makes a weight of a code, and the conversion rounds it. That joins two
/// vectors end to end, so each holds the pairs of half the features. Subnormal scales give NaN.
struct Int4WithBf16Scales : Decoder<4> {
  struct Group {
    Floats scales[2];
    Floats offsets[2];
  };

  static Group group(const Slab& w, int panel, int index) {
    const Words bits = load_int4_scales<Vectors>(w, panel, index) << 16;
    const auto scale = as<Floats>(bits + bits - 1 < 0xFFFFFFU ? ~Words{} : bits);
    const auto zero = as<Vectors::Ints>(load_int4_zeros<Vectors>(w, panel, index));
    const Floats offset = __builtin_convertvector(-zero, Floats) * scale;
    return {{Vectors::permute(scale, kLane / 2), Vectors::permute(scale, kLane / 2 + 8)},
            {Vectors::permute(offset, kLane / 2), Vectors::permute(offset, kLane / 2 + 8)}};
  }

  template <int kPanels>
  [[gnu::noinline]] static void prepare(const Slab w, int first, Group (*out)[kPanels]) {
    for_groups<kPanels>(
        w, first, [&](int i, int panel) { out[i % kGroupsAtOnce][panel] = group(w, panel, i); });
  }

  static Words pair(Words line, const Group& group, int pair, int /*term*/) {
    constexpr Floats kCodes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const auto weights = [&](int half) {
      const auto codes = as<Words>(look_up(as<Halves>(line), kLane + 16 * half));
      return Vectors::fma(Vectors::permute(kCodes, codes >> pair % 4 * 4), group.scales[half],
                          group.offsets[half]);
    };
    return as<Words>(vcvtne2ps2bf16(weights(1), weights(0)));
  }
};

}  // namespace
}  // namespace nybl::cpu::micro::bf16

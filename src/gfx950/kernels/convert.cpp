// Between floats and MXFP4. A thread has 8 elements, so a block takes four neighbouring lanes.
//
// The rules are those of formats/mxfp4.h. They are worked in exact IEEE arithmetic, and not by the
// FP4 conversion instructions, so that equal bytes do not rest on how those treat the extremes.

#include "gfx950/kernels/elements.h"

namespace nybl::gfx950 {
namespace {

using Floats = Vector<float, kWordElements>;
using Bits = Vector<unsigned, kWordElements>;
using CodeBytes = Vector<unsigned, kWordElements / 2>;

constexpr int kBlockWords = kBlockElements / kWordElements;
constexpr int kScaleBias = 127;
constexpr int kNanScale = 255;
constexpr unsigned kSign = 0x80000000;
constexpr unsigned kInfinity = 0x7F800000;
constexpr unsigned kNan = 0x7FC00000;

struct Word {
  uint64_t floats;
  uint64_t scale;
  Run<uint8_t, kWordElements / 2> codes;
  int present;  ///< In a block that K does not fill, it may be 0 or less.
  bool starts_block;
};

template <class Visit>
NYBL_DEVICE void for_each_word(const ConvertArguments& args, const Visit& visit) {
  const unsigned words = ceil_div(args.k, kBlockElements) * kBlockWords;
  for (unsigned group = workgroup_y(); group < args.groups; group += args.groups_at_once) {
    for_each_cell(args.rows, words, args.workgroups, [&](unsigned row, unsigned word) {
      const auto locate = [&](const Layout& layout, int64_t group_stride, unsigned block) {
        return layout.address + group * group_stride + layout.offset(row, block);
      };
      const unsigned block = word / kBlockWords;
      const int64_t stride = args.codes.item_stride;
      const uint64_t codes = locate(args.codes, args.code_group_stride, block) +
                             word % kBlockWords * kWordElements / 2 * stride;
      const int present = args.k - word * kWordElements;
      visit(Word{.floats = locate(args.floats, args.float_group_stride, word),
                 .scale = locate(args.scales, args.scale_group_stride, block),
                 .codes = {codes, stride, present >> 1},
                 .present = present,
                 .starts_block = word % kBlockWords == 0});
    });
  }
}

/// Codes rise by 2, 1 and 1/2 for each unit of the value, so the least of three lines gives them.
/// Adding 2^23 rounds to a whole number, ties to even, and leaves that in the low bits.
NYBL_DEVICE unsigned encode(unsigned bits, int scale) {
  const float value = __builtin_ldexpf(bit_cast<float>(bits & ~kSign), kScaleBias - scale);
  const auto line = [&](float slope, float start) {
    return bit_cast<unsigned>(__builtin_fmaf(value, slope, 0x1p23F + start));
  };
  const unsigned code = min(min(line(2, 0), line(1, 2)), line(0.5, 4)) & 15;
  return min(code, 7U) | (bits & kSign) >> 28;
}

NYBL_DEVICE float decode(unsigned code, int scale) {
  constexpr unsigned kDoubled = 0xC8643210;  // A nibble for each magnitude.
  const float value = __builtin_ldexpf(kDoubled >> 4 * (code & 7) & 15, scale - kScaleBias - 1);
  return bit_cast<float>(scale == kNanScale ? kNan : bit_cast<unsigned>(value) | (code & 8) << 28);
}

}  // namespace

NYBL_KERNEL void nybl_quantize(ConvertArguments args) {
  for_each_word(args, [&](const Word& word) {
    Bits bits;
    with_type(args.type, [&]<class T> {
      const Run<T, kWordElements> run{word.floats, args.floats.item_stride, word.present};
      bits = bit_cast<Bits>(run.template load<float>());
    });
    unsigned largest = __builtin_reduce_max(bits & ~kSign);
    largest = max(largest, shuffle_xor(largest, 1));
    largest = max(largest, shuffle_xor(largest, 2));
    const int scale =
        largest >= kInfinity ? kNanScale : max<int>(((largest + args.carry) >> 23) - 2, 0);

    CodeBytes bytes;
    for (int i = 0; i < kWordElements / 2; ++i) {
      const unsigned pair = encode(bits[2 * i], scale) | encode(bits[2 * i + 1], scale) << 4;
      bytes[i] = scale == kNanScale ? 0 : pair;
    }
    word.codes.store(bytes);
    if (word.starts_block) global<uint8_t>(word.scale) = scale;
  });
}

NYBL_KERNEL void nybl_dequantize(ConvertArguments args) {
  for_each_word(args, [&](const Word& word) {
    const int scale = global<uint8_t>(word.scale);
    const CodeBytes bytes = word.codes.load<unsigned>();
    Floats values;
    for (int i = 0; i < kWordElements; ++i) values[i] = decode(bytes[i / 2] >> i % 2 * 4, scale);
    with_type(args.type, [&]<class T> {
      Run<T, kWordElements>{word.floats, args.floats.item_stride, word.present}.store(values);
    });
  });
}

}  // namespace nybl::gfx950

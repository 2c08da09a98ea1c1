// The scaled MFMA, for FP4 operands.

#include <bit>
#include <cmath>
#include <limits>

#include "emulator/wave.h"

namespace nybl::emulator {
namespace {

constexpr int kSide = 16;
constexpr int kFp4 = 4;

/// Lane l holds block l / 16 of row l % 16.
struct Block {
  std::array<std::int16_t, 32> doubled;
  double half_scale;
};

/// `side` is 0 for A and 1 for B.
Lanes<Block> read_blocks(const Wave& wave, const Instruction& in, int side) {
  constexpr std::array<std::int16_t, 16> kDoubled{0, 1,  2,  3,  4,  6,  8,  12,
                                                  0, -1, -2, -3, -4, -6, -8, -12};
  Lanes<Block> blocks;
  for (int word = 0; word < 4; ++word) {
    const auto codes = wave.vector(in[1 + side], word);
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 8; ++i)
        blocks[lane].doubled[8 * word + i] = kDoubled[codes[lane] >> 4 * i & 15];
    }
  }
  const int byte =
      (in.modifier("op_sel") >> side & 1) + 2 * (in.modifier("op_sel_hi", 3) >> side & 1);
  const auto scales = wave.vector(in[4 + side]);
  for (int lane = 0; lane < kLanes; ++lane) {
    const int scale = scales[lane] >> 8 * byte & 0xFF;
    blocks[lane].half_scale =
        scale == 0xFF ? std::numeric_limits<double>::quiet_NaN() : std::ldexp(0.5, scale - 127);
  }
  return blocks;
}

double dot(const Block& a, const Block& b) {
  int sum = 0;
  for (int i = 0; i < 32; ++i) sum += a.doubled[i] * b.doubled[i];
  return sum * a.half_scale * b.half_scale;
}

/// It rounds once. The hardware may round more often, so tests use sums that need no rounding.
void multiply_16x16x128(Wave& wave, const Instruction& in) {
  if (in.modifier("cbsz") != kFp4 || in.modifier("blgp") != kFp4) throw Fault("unknown format");
  if (~wave.exec() != 0) throw Fault("an MFMA needs every lane");
  const auto a = read_blocks(wave, in, 0);
  const auto b = read_blocks(wave, in, 1);

  // Register r of lane l holds row 4·(l / 16) + r and column l % 16.
  std::array<Lanes<std::uint64_t>, 4> results;
  for (int r = 0; r < 4; ++r) {
    const auto addends = std::bit_cast<Lanes<float>>(wave.vector(in[3], r));
    for (int lane = 0; lane < kLanes; ++lane) {
      double sum = addends[lane];
      for (int first = 0; first < kLanes; first += kSide) {
        sum += dot(a[first + lane / kSide * 4 + r], b[first + lane % kSide]);
      }
      results[r][lane] = std::bit_cast<std::uint32_t>(static_cast<float>(sum));
    }
  }
  for (int r = 0; r < 4; ++r) wave.set({Operand::Kind::vector, in[0].first + r, 1}, results[r]);
  wave.activity.multiplied = true;
  wave.activity.multiplied_under_copy = wave.copies_in_flight != 0;
}

}  // namespace

InstructionSet matrix_instructions() {
  return {{"v_mfma_scale_f32_16x16x128_f8f6f4",
           {multiply_16x16x128, {"op_sel", "op_sel_hi", "cbsz", "blgp"}}}};
}

}  // namespace nybl::emulator

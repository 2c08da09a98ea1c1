// The MFMAs, for scaled FP4 and for BF16 operands, and the conversion between the two.

#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "emulator/wave.h"

namespace nybl::emulator {
namespace {

constexpr int kSide = 16;
constexpr int kFp4 = 4;
constexpr std::array<std::int16_t, 16> kDoubled{0, 1,  2,  3,  4,  6,  8,  12,
                                                0, -1, -2, -3, -4, -6, -8, -12};

double half_of_scale(int scale) {
  return scale == 0xFF ? std::numeric_limits<double>::quiet_NaN() : std::ldexp(0.5, scale - 127);
}

/// Lane l holds block l / 16 of row l % 16.
struct Block {
  std::array<std::int16_t, 32> doubled;
  double half_scale;
};

/// `side` is 0 for A and 1 for B.
Lanes<Block> read_blocks(const Wave& wave, const Instruction& in, int side) {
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
    blocks[lane].half_scale = half_of_scale(scales[lane] >> 8 * byte & 0xFF);
  }
  return blocks;
}

double dot(const Block& a, const Block& b) {
  int sum = 0;
  for (int i = 0; i < 32; ++i) sum += a.doubled[i] * b.doubled[i];
  return sum * a.half_scale * b.half_scale;
}

/// Lane l holds elements 8·(l / 16) and up of row l % 16, the first in the low half of a register.
using Floats = std::array<double, 8>;

Lanes<Floats> read_floats(const Wave& wave, const Operand& operand) {
  Lanes<Floats> floats;
  for (int word = 0; word < 4; ++word) {
    const auto pairs = wave.vector(operand, word);
    for (int lane = 0; lane < kLanes; ++lane) {
      floats[lane][2 * word] = std::bit_cast<float>(pairs[lane] << 16);
      floats[lane][2 * word + 1] = std::bit_cast<float>(pairs[lane] & 0xFFFF0000);
    }
  }
  return floats;
}

double dot(const Floats& a, const Floats& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// It rounds once. The hardware may round more often, so tests use sums that need no rounding.
template <class Part>
void multiply(Wave& wave, const Instruction& in, const Lanes<Part>& a, const Lanes<Part>& b) {
  if (~wave.exec() != 0) throw Fault("an MFMA needs every lane");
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
  wave.activity.multiplied_under_copy = wave.copies_in_flight != 0;
}

void multiply_fp4(Wave& wave, const Instruction& in) {
  if (in.modifier("cbsz") != kFp4 || in.modifier("blgp") != kFp4) throw Fault("unknown format");
  multiply(wave, in, read_blocks(wave, in, 0), read_blocks(wave, in, 1));
}

void multiply_bf16(Wave& wave, const Instruction& in) {
  multiply(wave, in, read_floats(wave, in[1]), read_floats(wave, in[2]));
}

/// The two codes in the byte that `op_sel` names, scaled by the exponent of a float.
void decode_to_bf16(Wave& wave, const Instruction& in) {
  const auto codes = wave.vector(in[1]);
  const auto scales = wave.vector(in[2]);
  const int first = 8 * (in.modifier("op_sel") & 3);
  Lanes<std::uint64_t> results;
  for (int lane = 0; lane < kLanes; ++lane) {
    const double half_scale = half_of_scale(scales[lane] >> 23 & 0xFF);
    const auto bf16 = [&](int at) {  // Every value fits, or is infinite, so none is rounded.
      const int code = codes[lane] >> at & 15;
      const auto magnitude = static_cast<float>(kDoubled[code & 7] * half_scale);
      return std::bit_cast<std::uint32_t>(code < 8 ? magnitude : -magnitude) >> 16;
    };
    results[lane] = bf16(first) | bf16(first + 4) << 16;
  }
  wave.set(in[0], results);
}

}  // namespace

InstructionSet matrix_instructions() {
  return {
      {"v_mfma_scale_f32_16x16x128_f8f6f4",
       {multiply_fp4, {"op_sel", "op_sel_hi", "cbsz", "blgp"}}},
      {"v_mfma_f32_16x16x32_bf16", {multiply_bf16}},
      {"v_cvt_scalef32_pk_bf16_fp4", {decode_to_bf16, {"op_sel"}}},
  };
}

}  // namespace nybl::emulator

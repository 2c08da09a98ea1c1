#include "tests/support/pairings.h"

namespace nybl::test {
namespace {

using enum DType;

Format fp8_in(int rows, int cols, DType scales) { return {fp8, {{rows, cols}, scales}}; }
Format int4_in(int group, DType scales, bool zeros) { return {int4, {{1, group}, scales, zeros}}; }

}  // namespace

std::vector<Format> scalings_of(DType format) {
  if (format == nvfp4) return {nvfp4};
  std::vector<Format> all;
  if (format == fp8) {
    for (const DType scales : {f32, u8}) {
      for (const auto [rows, cols] :
           {Block{128, 128}, {64, 64}, {32, 32}, {128, 32}, {1, kWhole}, {kWhole, kWhole}}) {
        all.push_back(fp8_in(rows, cols, scales));
      }
    }
    all.insert(all.end(), {fp8_in(96, 160, f32), fp8_in(kWhole, 64, f32), fp8_in(32, 256, f32)});
    return all;
  }
  for (const int group : {32, 64, 128, kWhole}) {
    for (const DType scales : {bf16, f16}) {
      for (const bool zeros : {false, true}) all.push_back(int4_in(group, scales, zeros));
    }
  }
  all.push_back(int4_in(96, bf16, true));
  return all;
}

std::vector<Pairing> usual_pairings(DType format) {
  if (format == fp8) return {{bf16, fp8}, {f16, fp8_in(128, 128, u8)}};
  if (format == nvfp4) return {{bf16, nvfp4}, {f16, nvfp4}};
  return {{bf16, int4}, {f16, int4_in(128, f16, true)}};
}

std::vector<Pairing> main_pairings(DType format) {
  std::vector<Pairing> all = usual_pairings(format);
  if (format == fp8) {
    all.insert(all.end(), {{bf16, fp8_in(32, 32, f32)},
                           {f16, fp8_in(64, 64, f32)},
                           {bf16, fp8_in(128, 32, u8)},
                           {bf16, fp8_in(32, 128, f32)},
                           {bf16, fp8_in(1, kWhole, f32)},
                           {f16, fp8_in(kWhole, kWhole, f32)}});
  }
  if (format == int4) {
    all.insert(all.end(), {{bf16, int4_in(64, f16, false)},
                           {f16, int4_in(32, bf16, true)},
                           {bf16, int4_in(kWhole, bf16, true)}});
  }
  return all;
}

std::vector<Pairing> gemm_pairings(DType format) {
  std::vector<Pairing> all = main_pairings(format);
  if (format == fp8) all.push_back({kFp8Activations, fp8});
  return all;
}

}  // namespace nybl::test

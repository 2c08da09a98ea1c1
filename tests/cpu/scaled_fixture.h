// FP8, NVFP4 and INT4 matrices whose every buffer touches a page that faults.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "fixture.h"

namespace nybl::cpu_test {

inline constexpr int kAll = 1 << 30;

struct Kind {
  const char* name;
  DType format;
  Scaling scaling;
};

/// One for each way in which a kernel finds its scales.
inline constexpr Kind kAllKinds[] = {
    {"fp8_128x128", DType::fp8, {{128, 128}, DType::f32}},
    {"fp8_32x96_e8m0", DType::fp8, {{32, 96}, DType::u8}},
    {"fp8_rows", DType::fp8, {{1, kAll}, DType::f32}},
    {"fp8_tensor", DType::fp8, {{kAll, kAll}, DType::f32}},
    {"nvfp4", DType::nvfp4, {{1, 16}}},
    {"int4_32_bf16", DType::int4, {{1, 32}, DType::bf16}},
    {"int4_96_bf16_zeros", DType::int4, {{1, 96}, DType::bf16, true}},
    {"int4_64_f16_zeros", DType::int4, {{1, 64}, DType::f16, true}},
    {"int4_rows_f16", DType::int4, {{1, kAll}, DType::f16}}};

struct ScaledMatrix {
  /// Poisoned, with the first K from `cols` on that the kind allows.
  ScaledMatrix(Buffers& memory, const Kind& kind, std::int64_t rows, std::int64_t cols,
               bool transposed = false);

  /// Any finite codes, and ordinary scales.
  void randomize(support::Random& random) const;

  MutableScaled output() const;
  Scaled input() const;
  Operand operand() const;
  /// Every stored element.
  std::vector<double> contents() const;

  Kind kind;
  std::int64_t k;
  MutableTensor codes;
  MutableTensor scales;
  std::optional<MutableTensor> zeros;
  MutableTensor global_scale;
};

}  // namespace nybl::cpu_test

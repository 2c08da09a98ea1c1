#include "scaled_fixture.h"

#include <cmath>

namespace nybl::cpu_test {
namespace {

std::int64_t ceil_div(std::int64_t value, std::int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

std::int64_t col_multiple(const Kind& kind) {
  if (kind.format == DType::fp8) return 1;
  return kind.format == DType::int4 && kind.scaling.block.cols != kAll ? kind.scaling.block.cols
                                                                       : 2;
}

}  // namespace

ScaledMatrix::ScaledMatrix(Buffers& memory, const Kind& kind, std::int64_t rows, std::int64_t cols,
                           bool transposed)
    : kind(kind),
      k(ceil_div(cols, col_multiple(kind)) * col_multiple(kind)),
      codes(memory.matrix(DType::u8, rows, kind.format == DType::fp8 ? k : k / 2, transposed)),
      scales(memory.matrix(kind.scaling.dtype, ceil_div(rows, kind.scaling.block.rows),
                           ceil_div(k, kind.scaling.block.cols), transposed)),
      global_scale(memory.bytes(sizeof(float), sizeof(float)), DType::f32, {}, {}) {
  if (kind.scaling.has_zeros) zeros = memory.matrix(DType::u8, rows, scales.shape[1], transposed);
}

void ScaledMatrix::randomize(support::Random& random) const {
  fill(codes, [&](auto, auto) {
    return 128 * random.integer(0, 1) + random.integer(0, kind.format == DType::fp8 ? 126 : 127);
  });
  fill(scales, [&](auto, auto) -> double {
    if (kind.format == DType::nvfp4) return random.integer(0, 126);
    return scales.dtype == DType::u8 ? random.integer(116, 120) : std::exp(random.normal()) / 100;
  });
  if (zeros) fill(*zeros, [&](auto, auto) { return random.integer(0, 15); });
  support::set(global_scale, {}, std::exp(random.normal()) / 1000);
}

MutableScaled ScaledMatrix::output() const {
  if (kind.format == DType::fp8) return MutableFP8{codes, scales, kind.scaling.block};
  if (kind.format == DType::nvfp4) return MutableNVFP4{codes, scales, global_scale};
  return MutableINT4{codes, scales, zeros};
}

Scaled ScaledMatrix::input() const {
  return std::visit([](const auto& q) -> Scaled { return q; }, output());
}

Operand ScaledMatrix::operand() const {
  return std::visit([](const auto& q) -> Operand { return q; }, input());
}

std::vector<double> ScaledMatrix::contents() const {
  std::vector<double> all = support::values(codes);
  for (const double scale : support::values(scales)) all.push_back(scale);
  for (const double zero : zeros ? support::values(*zeros) : std::vector<double>{}) {
    all.push_back(zero);
  }
  if (kind.format == DType::nvfp4) all.push_back(support::get(global_scale, {}));
  return all;
}

}  // namespace nybl::cpu_test

#include <algorithm>
#include <cmath>

#include "core/describe.h"
#include "nybl/reference.h"
#include "reference/elements.h"

namespace nybl::reference {
namespace {

int scale_of(std::span<const double> block, Rounding rounding) {
  double largest = 0;
  for (const double value : block) {
    if (!std::isfinite(value)) return 255;
    largest = std::max(largest, std::abs(value));
  }
  if (largest == 0) return 0;
  const int p = std::ilogb(largest);
  const double m = std::ldexp(largest, -p);
  const bool doubled = (rounding == Rounding::even && m >= 1.75) ||
                       (rounding == Rounding::rceil && m > 1.5) ||
                       (rounding == Rounding::ceil && m > 1);
  return std::max(127 + p - 2 + (doubled ? 1 : 0), 0);
}

int code_of(double value, int scale) {
  if (scale == 255) return 0;
  const double magnitude = std::ldexp(std::abs(value), 127 - scale);
  int code = 0;
  for (; code < 7; ++code) {
    const double midpoint = (kCodeValues[code] + kCodeValues[code + 1]) / 2;
    if (magnitude < midpoint || (magnitude == midpoint && code % 2 == 0)) break;
  }
  return code + (std::signbit(value) ? 8 : 0);
}

/// Calls `visit(group, row, values)` for every row, from several threads.
template <class Visit>
void for_each_row(const Operand& operand, Visit visit) {
  const Dims size = extents(operand);
#pragma omp parallel for if (uses_threads(size[0] * size[1] * size[2]))
  for (std::int64_t index = 0; index < size[0] * size[1]; ++index) {
    std::vector<double> values(size[2]);
    load_row(operand, index / size[1], index % size[1], values);
    visit(index / size[1], index % size[1], std::span<const double>(values));
  }
}

void decode(const Operand& q, const MutableTensor& out) {
  core::Arguments check("reference::dequantize", core::Purpose::reference);
  core::describe_dequantize(check, q, out);
  check.expect_no_overlap();
  const DType first = out.dtype == DType::f64 ? DType::f64 : DType::f32;
  for_each_row(q, [&](std::int64_t group, std::int64_t row, std::span<const double> values) {
    for (std::int64_t k = 0; k < std::ssize(values); ++k) {
      store(out, {group, row, k}, rounded(values[k], first));
    }
  });
}

}  // namespace

void quantize(const Tensor& x, const MutableMXFP4& out, Rounding rounding) {
  core::Arguments check("reference::quantize", core::Purpose::reference);
  core::describe_quantize(check, x, out, rounding);
  check.expect_no_overlap();
  for_each_row(x, [&](std::int64_t group, std::int64_t row, std::span<const double> values) {
    for (std::int64_t first = 0; first < std::ssize(values); first += 32) {
      const auto block = values.subspan(first, std::min<std::size_t>(32, values.size() - first));
      const int scale = scale_of(block, rounding);
      store(out.scales, {group, row, first / 32}, scale);
      for (std::int64_t k = 0; k < std::ssize(block); k += 2) {
        const int byte = code_of(block[k], scale) + 16 * code_of(block[k + 1], scale);
        store(out.codes, {group, row, (first + k) / 2}, byte);
      }
    }
  });
}

void dequantize(const MXFP4& q, const MutableTensor& out) { decode(q, out); }
void dequantize(const Scaled& q, const MutableTensor& out) { decode(core::as_operand(q), out); }

}  // namespace nybl::reference

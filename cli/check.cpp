#include "cli/check.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <variant>

#include "nybl/reference.h"
#include "support/floats.h"

namespace nybl::cli {
namespace {

template <class Bits>
std::int64_t count_all_ones(const OwnedTensor& out) {
  const auto* first = static_cast<const Bits*>(out.view().data);
  const auto* last = first + support::element_count(out.view());
  return std::count(first, last, std::numeric_limits<Bits>::max());
}

std::int64_t count_poisoned(const OwnedTensor& out) {
  if (out.view().dtype == DType::f32) return count_all_ones<std::uint32_t>(out);
  return count_all_ones<std::uint16_t>(out);
}

double row_error(const Tensor& out, const Sample& sample, std::int64_t row,
                 const Expectation& expectation) {
  double largest = 0;
  double squared_error = 0;
  double squared_norm = expectation.typical * expectation.typical;
  for (std::int64_t col = 0; col < std::ssize(sample.cols); ++col) {
    const double actual = support::get(out, {sample.rows[row], sample.cols[col]});
    const double expected = support::get(sample.expected.view(), {row, col});
    const double rounded = support::round_to(out.dtype, expected);
    if (std::isinf(rounded) && actual == rounded) continue;
    if (!std::isfinite(actual)) return std::numeric_limits<double>::infinity();
    largest = std::max(largest, std::abs(actual - rounded));
    squared_error += (actual - expected) * (actual - expected);
    squared_norm += expected * expected;
  }
  if (expectation.metric == Metric::difference) return largest;
  return squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm);
}

}  // namespace

Indices sample_indices(std::int64_t first, std::int64_t end, std::int64_t count, Random& random) {
  const std::int64_t size = end - first;
  Indices indices(std::min(count, size));
  const std::int64_t runs = std::ssize(indices);
  for (std::int64_t run = 0; run < runs; ++run) {
    indices[run] = first + random.integer(run * size / runs, (run + 1) * size / runs - 1);
  }
  if (runs > 0) {
    indices.front() = first;
    indices.back() = end - 1;
  }
  return indices;
}

Sample sample_product(const Matrix& x, const Matrix& w, std::int64_t group, std::int64_t first_row,
                      Extents extents, std::int64_t budget, Random& random) {
  const auto [m, n, k] = extents;
  if (m == 0 || n == 0) return {};
  // Four times as wide as tall where both sides allow it, because errors are taken over rows.
  const std::int64_t elements = std::max<std::int64_t>(budget / std::max<std::int64_t>(k, 64), 256);
  const auto tall = static_cast<std::int64_t>(std::sqrt(elements) / 2);
  const std::int64_t cols = std::min(n, elements / std::min(m, tall));
  Sample sample{.rows = sample_indices(first_row, first_row + m, elements / cols, random),
                .cols = sample_indices(0, n, cols, random)};
  sample.expected = OwnedTensor(DType::f64, {std::ssize(sample.rows), cols});
  const Matrix x_rows = x.rows(0, sample.rows);
  const Matrix w_rows = w.rows(group, sample.cols);
  if (std::holds_alternative<FP8>(w.operand())) {
    // Rows from several blocks are no FP8 weights. FP32 holds their values to within 2^-24.
    const OwnedTensor wide_x = support::widen(x_rows.operand(), {std::ssize(sample.rows), k});
    const OwnedTensor wide_w = support::widen(w_rows.operand(), {cols, k});
    reference::gemm({Tensor(wide_x.view()), Tensor(wide_w.view()), sample.expected.view()});
  } else {
    reference::gemm({x_rows.operand(), w_rows.operand(), sample.expected.view()});
  }
  return sample;
}

Verdict judge(const Expectation& expectation) {
  Verdict verdict{.metric = expectation.metric, .tolerance = expectation.tolerance};
  for (const ExpectedOutput& output : expectation.outputs) {
    const OwnedTensor out = output.out.copy_to({});
    verdict.elements += support::element_count(out.view());
    verdict.unwritten += count_poisoned(out);
    for (const Sample& sample : output.samples) {
      verdict.compared += std::ssize(sample.rows) * std::ssize(sample.cols);
      for (std::int64_t row = 0; row < std::ssize(sample.rows); ++row) {
        const double error = row_error(out.view(), sample, row, expectation);
        if (error > verdict.error || std::isnan(error)) verdict.error = error;
      }
    }
  }
  return verdict;
}

double unit_roundoff(DType dtype) {
  if (dtype == DType::bf16) return 0x1p-8;
  return dtype == DType::f16 ? 0x1p-11 : 0;  // The documented errors include FP32's rounding.
}

double product_tolerance(DType x, Precision precision, std::int64_t k) {
  const double length = std::max(static_cast<double>(k) / 8192, 1.0);
  if (precision == Precision::full && x != DType::fp8) return 2e-5 * length;
  return Format(x).is_quantized() ? 1e-3 * length : 4e-2;
}

}  // namespace nybl::cli

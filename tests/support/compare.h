#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "nybl/tensor.h"
#include "tests/support/test_tensor.h"

namespace nybl::test {

/// A dense float64 matrix on the host.
struct Table {
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::vector<double> values{};

  Table() = default;
  Table(std::int64_t row_count, std::int64_t col_count, double value = 0)
      : rows(row_count), cols(col_count), values(row_count * col_count, value) {}

  double& at(std::int64_t row, std::int64_t col) { return values[row * cols + col]; }
  double at(std::int64_t row, std::int64_t col) const { return values[row * cols + col]; }
  MutableTensor view() { return {values.data(), DType::f64, {}, {rows, cols}}; }
};

struct Expected {
  Table want{};
  /// How far each element may be off before it is rounded. If empty, `want` rounded once is the
  /// only right answer.
  Table slack{};
  /// On ‖got − want‖ / ‖want‖ of each row; 0 for none.
  double row_limit = 0;
  /// Above 1, `want` and `slack` hold only every so many rows, and the others may be NaN only
  /// where the first is.
  std::int64_t row_step = 1;
};

/// The relative error of rounding to `dtype`.
double unit_roundoff(DType dtype);

/// The most that FP32 sums of `terms` terms lose, as a share of the sum of their magnitudes, in
/// any order and even if they are truncated.
inline double summation_error(std::int64_t terms) {
  return static_cast<double>(terms + 8) * 0x1p-23;
}

/// `got` is a matrix on the host. A failure tells how many elements are wrong, where, and how.
testing::AssertionResult matches(const Tensor& got, const Expected& expected);

/// Downloads `got`. Any NaN equals any other; zeros differ by their sign.
testing::AssertionResult equals(const TestTensor& got, const TestTensor& want);

}  // namespace nybl::test

#include "tests/support/compare.h"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <string>

#include "support/floats.h"
#include "support/tensors.h"

namespace nybl::test {
namespace {

double tolerance(const Expected& expected, std::int64_t row, std::int64_t col, DType dtype) {
  if (expected.slack.values.empty()) return 0;
  const double slack = expected.slack.at(row, col);
  const double underflow = dtype == DType::f16 ? 0x1p-25 : 0x1p-126;
  return slack + (std::abs(expected.want.at(row, col)) + slack) * unit_roundoff(dtype) + underflow;
}

bool is_right(double got, const Expected& expected, std::int64_t row, std::int64_t col,
              DType dtype) {
  const double want = expected.want.at(row, col);
  if (std::isnan(want)) return std::isnan(got);
  if (std::isinf(want)) return got == want;
  return std::abs(got - want) <= tolerance(expected, row, col, dtype) ||
         got == support::round_to(dtype, want);
}

/// Like "0-63 128 200-207".
std::string runs(const std::vector<bool>& marked) {
  std::ostringstream out;
  auto first = std::ranges::find(marked, true);
  for (int count = 0; first != marked.end(); ++count) {
    if (count == 12) return out.str() + " ...";
    const auto last = std::find(first, marked.end(), false);
    out << ' ' << first - marked.begin();
    if (last - first > 1) out << '-' << last - marked.begin() - 1;
    first = std::find(last, marked.end(), true);
  }
  return out.str();
}

/// In the rows that the reference left out, but not in columns that are meant to be NaN.
std::int64_t count_nans(const Tensor& got, const Expected& expected) {
  std::int64_t count = 0;
#pragma omp parallel for reduction(+ : count)
  for (std::int64_t row = 0; row < got.shape[0]; ++row) {
    if (row % expected.row_step == 0) continue;
    for (std::int64_t col = 0; col < got.shape[1]; ++col) {
      if (std::isnan(support::get(got, {row, col})) && !std::isnan(expected.want.at(0, col)))
        ++count;
    }
  }
  return count;
}

testing::AssertionResult report_elements(const Tensor& got, const Expected& expected) {
  std::vector<bool> rows(expected.want.rows);
  std::vector<bool> cols(expected.want.cols);
  std::int64_t wrong = 0;
  std::int64_t nans = 0;
  std::int64_t zeros = 0;
  std::ostringstream examples;
  examples.precision(9);
  for (std::int64_t row = 0; row < expected.want.rows; ++row) {
    for (std::int64_t col = 0; col < expected.want.cols; ++col) {
      const double value = support::get(got, {row * expected.row_step, col});
      if (is_right(value, expected, row, col, got.dtype)) continue;
      rows[row] = cols[col] = true;
      nans += std::isnan(value) ? 1 : 0;
      zeros += value == 0 ? 1 : 0;
      if (++wrong > 5) continue;
      examples << "\n  [" << row * expected.row_step << ", " << col << "] got " << value
               << ", want " << expected.want.at(row, col) << " +- "
               << tolerance(expected, row, col, got.dtype);
    }
  }
  return testing::AssertionFailure() << wrong << " of " << expected.want.values.size() << " wrong ("
                                     << nans << " NaN or unwritten, " << zeros << " zero)\n  rows"
                                     << (expected.row_step > 1 ? " (counting checked ones)" : "")
                                     << runs(rows) << "\n  columns" << runs(cols) << examples.str();
}

}  // namespace

double unit_roundoff(DType dtype) {
  if (dtype == DType::bf16) return 0x1p-8;
  if (dtype == DType::f16) return 0x1p-11;
  return dtype == DType::f32 ? 0x1p-24 : 0;
}

testing::AssertionResult matches(const Tensor& got, const Expected& expected) {
  const Table& want = expected.want;
  std::int64_t wrong = 0;
  std::vector<double> row_errors(want.rows);
#pragma omp parallel for reduction(+ : wrong) if (want.values.size() > 1 << 14)
  for (std::int64_t row = 0; row < want.rows; ++row) {
    double error = 0;
    double norm = 0;
    for (std::int64_t col = 0; col < want.cols; ++col) {
      const double value = support::get(got, {row * expected.row_step, col});
      wrong += is_right(value, expected, row, col, got.dtype) ? 0 : 1;
      if (!std::isfinite(value)) continue;
      error += (value - want.at(row, col)) * (value - want.at(row, col));
      norm += want.at(row, col) * want.at(row, col);
    }
    row_errors[row] = error == 0 ? 0 : std::sqrt(error / norm);
  }
  if (wrong != 0) return report_elements(got, expected);
  if (const std::int64_t nans = expected.row_step > 1 ? count_nans(got, expected) : 0; nans != 0) {
    return testing::AssertionFailure() << nans << " elements are NaN or unwritten";
  }

  if (expected.row_limit == 0 || want.rows == 0) return testing::AssertionSuccess();
  const double worst = std::ranges::max(row_errors);
  if (worst <= expected.row_limit) return testing::AssertionSuccess();
  std::vector<bool> rows;
  rows.reserve(row_errors.size());
  for (const double error : row_errors) rows.push_back(error > expected.row_limit);
  return testing::AssertionFailure() << "row error up to " << worst << ", over the limit of "
                                     << expected.row_limit << ", in rows" << runs(rows);
}

testing::AssertionResult equals(const TestTensor& got, const TestTensor& want) {
  got.download();
  if (!got.surroundings_intact()) return testing::AssertionFailure() << "wrote outside the output";
  const std::vector<double> left = support::values(got.host());
  const std::vector<double> right = support::values(want.host());
  testing::AssertionResult failure = testing::AssertionFailure();
  std::size_t wrong = 0;
  const std::size_t length = got.host().shape[got.host().rank - 1];
  for (std::size_t at = 0; at < left.size(); ++at) {
    const bool same = left[at] == right[at] && std::signbit(left[at]) == std::signbit(right[at]);
    if (same || (std::isnan(left[at]) && std::isnan(right[at])) || ++wrong > 5) continue;
    failure << "\n  [" << at / length << ", " << at % length << "] got " << left[at] << ", want "
            << right[at];
  }
  return wrong == 0 ? testing::AssertionSuccess()
                    : failure << "\n  " << wrong << " of " << left.size() << " wrong";
}

}  // namespace nybl::test

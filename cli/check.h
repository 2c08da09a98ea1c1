// Comparing outputs with the float64 reference, in full or on a sample.
#pragma once

#include <cstdint>
#include <vector>

#include "cli/input.h"

namespace nybl::cli {

/// Fills outputs before a checked call. As a float of any width it is a NaN.
inline constexpr std::uint8_t kPoison = 0xFF;

/// About as many multiplications as the reference may spend on one check.
inline constexpr std::int64_t kCheckBudget = std::int64_t{1} << 27;

/// `count` of [first, end), spread evenly but at random, with both ends among them.
Indices sample_indices(std::int64_t first, std::int64_t end, std::int64_t count, Random& random);

/// The reference's values where `rows` and `cols` of an output cross.
struct Sample {
  Indices rows;
  Indices cols;
  OwnedTensor expected{};
};

/// Rows [first_row, first_row + extents.m) of x·w[group]ᵀ, as far as `budget` goes.
Sample sample_product(const Matrix& x, const Matrix& w, std::int64_t group, std::int64_t first_row,
                      Extents extents, std::int64_t budget, Random& random);

struct ExpectedOutput {
  OwnedTensor out;
  std::vector<Sample> samples{};
};

enum class Metric : std::uint8_t {
  row_norm,    ///< ‖y − ref‖ / ‖ref‖ of a row.
  difference,  ///< |y − ref| of an element, with `ref` rounded to the output's type.
};

struct Expectation {
  std::vector<ExpectedOutput> outputs{};
  Metric metric = Metric::row_norm;
  double tolerance = 0;
  /// One element of this size joins each row's norm, or cancellation would fail very short rows.
  double typical = 0;
};

struct Verdict {
  Metric metric = Metric::row_norm;
  double error = 0;  ///< The largest; infinite for a stray NaN or infinity.
  double tolerance = 0;
  std::int64_t compared = 0;
  std::int64_t elements = 0;
  std::int64_t unwritten = 0;  ///< Among all elements, compared or not.

  bool passed() const { return error <= tolerance && unwritten == 0; }
};

Verdict judge(const Expectation& expectation);

/// The most that rounding to this float type adds to a relative error.
double unit_roundoff(DType dtype);

/// The documented error of one product with FP32 output, in proportion past K = 8192.
double product_tolerance(DType x, Precision precision, std::int64_t k);

}  // namespace nybl::cli

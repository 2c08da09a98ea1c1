// nybl's side of each row. Every result is checked against float64 before it is timed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "contender.h"
#include "nybl/nybl.h"
#include "support/matrix.h"

namespace nybl::bench {

/// A turn is at least this long.
inline constexpr int kLeastCalls = 3;

/// Quantised values are small enough for a feed-forward block not to reach its limit.
support::Matrix random_operand(const support::Format& format, const support::Shape& shape,
                               support::Random& random);

/// The first and the last row.
template <class View>
View sample(View view) {
  view.strides[0] *= std::max<std::int64_t>(1, view.shape[0] - 1);
  view.shape[0] = std::min<std::int64_t>(2, view.shape[0]);
  return view;
}

/// Throws if a row of `got` has a greater relative error than this.
void expect_close(const Tensor& got, const Tensor& expected, double tolerance);

struct GemmShape {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
};

struct Gemm {
  Gemm(GemmShape shape, DType x_type, DType w_type);

  /// Weights to cycle through: at small M so many that they come from memory, not from a cache.
  std::int64_t cycled_bytes() const;
  int copies() const;
  std::string tier(const Options& options) const;
  std::int64_t weight_bytes() const;
  /// Throws if `out` is further than this from float64, on a sample of its rows.
  void check(const Tensor& out, double tolerance) const;

  GemmShape shape;
  support::Matrix x;
  support::Matrix w;
};

Contender nybl_gemm(const Gemm& problem, const Options& options, bool packed);

}  // namespace nybl::bench

// nybl's side of each row. Every result is checked against float64 before it is timed.
#pragma once

#include <cstdint>
#include <string>

#include "contender.h"
#include "nybl/nybl.h"
#include "support/matrix.h"

namespace nybl::bench {

/// A turn is at least this long.
inline constexpr int kLeastCalls = 3;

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

struct ExpertLayer {
  Contender layer;     ///< `route`, then `moe`.
  Contender products;  ///< Each expert's two products alone, as calls of `gemm`.
  double weight_bytes = 0;
  double ops = 0;
  std::string tier;
};

/// One layer of gpt-oss-20b, at fast precision.
ExpertLayer gpt_oss_layer(std::int64_t tokens);

}  // namespace nybl::bench

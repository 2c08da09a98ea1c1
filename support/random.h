#pragma once

#include <array>
#include <cstdint>

#include "nybl/tensor.h"
#include "support/format.h"

namespace nybl::support {

/// The smallest and the largest scale byte.
using ScaleRange = std::array<int, 2>;

/// How the elements of an operand are drawn.
struct Distribution {
  double deviation = 1;             ///< Of floats, which are normal, and about that of `Scaled`.
  ScaleRange scales{124, 127};      ///< Of MXFP4.
  std::array<int, 2> zeros{0, 16};  ///< The least and the greatest of INT4.

  /// For weights that keep the size of the `k` values that they multiply, and whose mean is near
  /// zero, as trained ones do.
  static Distribution of_weights(std::int64_t k);

  double root_mean_square(DType format) const;
};

/// Seeded data that is the same with every standard library, and fast enough for gigabytes.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t bits();
  /// Both bounds are included.
  std::int64_t integer(std::int64_t low, std::int64_t high);
  /// In (0, 1].
  double uniform();
  double normal();

  // These fill views of host memory, with any strides.
  void fill_normal(const MutableTensor& tensor, double deviation = 1);
  void fill_integers(const MutableTensor& tensor, std::int64_t low, std::int64_t high);
  /// Uniform codes and scale bytes.
  void fill_mxfp4(const MutableMXFP4& q, ScaleRange scales);
  /// Any format. Scales differ from block to block, by a factor of up to 4 for `Scaled`.
  void fill_operand(const Parts& parts, const Distribution& distribution);

 private:
  std::uint64_t state_;
};

}  // namespace nybl::support

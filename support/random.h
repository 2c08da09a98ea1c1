#pragma once

#include <cstdint>

#include "support/tensors.h"

namespace nybl::support {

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

  // These fill tensors in host memory.
  void fill_normal(const OwnedTensor& tensor, double deviation = 1);
  void fill_integers(const OwnedTensor& tensor, std::int64_t low, std::int64_t high);
  void fill_bytes(const OwnedTensor& tensor);

 private:
  template <class Draw>
  void fill(const OwnedTensor& tensor, Draw draw);

  std::uint64_t state_;
};

}  // namespace nybl::support

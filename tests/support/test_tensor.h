#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "core/arithmetic.h"
#include "support/random.h"
#include "support/tensors.h"
#include "tests/support/guarded_memory.h"

namespace nybl::test {

using support::Random;
using support::Shape;
using Bytes = std::vector<std::uint8_t>;

const char* name(DType dtype);

template <class T>
T pick(Random& random, const std::vector<T>& choices) {
  return choices[random.integer(0, std::ssize(choices) - 1)];
}

/// How the last two dimensions lie in memory. Distances count elements.
struct Layout {
  bool transposed = false;
  int padding = 0;  ///< After each row or column, and again after each matrix.
  int offset = 0;   ///< From an aligned address.
  int step = 1;
  bool rows_reversed = false;
  bool cols_reversed = false;
  bool broadcast = false;  ///< The first dimension has stride 0.
};

std::ostream& operator<<(std::ostream& out, const Layout& layout);

/// Half of these are dense, so that fast and slow routes mix within a call.
Layout random_layout(Random& random, bool may_broadcast = true);

enum class Data : std::uint8_t {
  normal,
  integers,  ///< From −2 to 1, whose sums are exact.
  ones,
};

/// A tensor in guarded device memory, and a copy on the host to fill or to inspect. Both start as
/// poison, which stays in the gaps between elements. Copies of this object share the memory.
class TestTensor {
 public:
  TestTensor() = default;
  TestTensor(Device device, DType dtype, const Shape& shape, const Layout& layout = {});

  const MutableTensor& view() const { return view_; }
  const MutableTensor& host() const { return host_; }

  void upload() const;
  void download() const;
  /// Of the device's copy.
  void poison() const { memory_.poison(); }

  /// These use the host's copy.
  double get(const Dims& index) const { return support::get(host_, index); }
  void set(const Dims& index, double value) const { support::set(host_, index, value); }
  void fill(double value) const;
  void fill(const std::function<double(const Dims&)>& value) const;
  void fill(Data data, Random& random, double deviation = 1) const;
  /// The elements' bytes, in row-major order.
  Bytes bytes() const;

  /// After `download`: whether the poison is still in all gaps and bands.
  bool surroundings_intact() const;
  /// Whether the device's copy, with its gaps and bands, still equals the host's.
  bool unchanged() const;

 private:
  template <class Visit>
  void for_each_row(Visit visit) const;

  GuardedMemory memory_;
  std::shared_ptr<Bytes> image_;
  MutableTensor view_;
  MutableTensor host_;
};

/// `count` entries of dimension `dim`, `step` apart.
template <class Void>
BasicTensor<Void> slice(BasicTensor<Void> tensor, int dim, std::int64_t first, std::int64_t count,
                        std::int64_t step = 1) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  const std::int64_t offset = first * tensor.strides[dim] * core::byte_size(tensor.dtype);
  tensor.data = static_cast<Byte*>(tensor.data) + offset;
  tensor.shape[dim] = count;
  tensor.strides[dim] *= step;
  return tensor;
}

}  // namespace nybl::test

// Random operands, and their copies on a device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "cli/request.h"
#include "support/random.h"
#include "support/tensors.h"

namespace nybl::cli {

using support::OwnedTensor;
using support::Random;
using support::Shape;
using Indices = std::vector<std::int64_t>;

/// Owns a float, MXFP4 or packed operand of [R, K] or [E, R, K].
class Matrix {
 public:
  Matrix() = default;
  explicit Matrix(OwnedTensor values) : values_(std::move(values)) {}

  static Matrix normal(DType dtype, const Shape& shape, Order order, double deviation,
                       Random& random);
  /// Uniform codes and scale bytes.
  static Matrix mxfp4(const Shape& shape, Order order, ScaleRange scales, Random& random);

  Operand operand() const;
  Tensor tensor() const { return values_.view(); }
  std::size_t bytes() const { return values_.memory().size() + scales_.memory().size(); }

  Matrix copy_to(Device device) const;
  Matrix packed() const;
  /// A 2-D copy of some rows of one group, from host memory.
  Matrix rows(std::int64_t group, const Indices& indices) const;

 private:
  bool has_scales() const { return scales_.view().rank != 0; }

  OwnedTensor values_;
  OwnedTensor scales_;
  std::optional<Packed> packed_;
};

/// The root mean square of the elements that `Matrix::mxfp4` draws.
double mxfp4_deviation(ScaleRange scales);

/// An operand on the host, for the reference, and in as many copies on the device as are asked for.
class Input {
 public:
  Input() = default;
  Input(Matrix host, Device device, bool pack = false);

  const Matrix& host() const { return host_; }
  Operand operand(int copy = 0) { return on_device(copy).operand(); }
  Tensor tensor(int copy = 0) { return on_device(copy).tensor(); }

 private:
  const Matrix& on_device(int copy);

  Matrix host_;
  Device device_;
  std::vector<Matrix> copies_;
};

}  // namespace nybl::cli

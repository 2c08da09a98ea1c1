// A workload's operands.
#pragma once

#include <utility>
#include <vector>

#include "cli/request.h"
#include "support/matrix.h"

namespace nybl::cli {

using support::Distribution;
using support::Indices;
using support::Matrix;
using support::OwnedTensor;
using support::Random;
using support::Shape;

/// An operand on the host, for the reference, and in as many copies on the device as are asked for.
class Input {
 public:
  Input() = default;
  Input(Matrix host, Matrix on_device) : host_(std::move(host)), copies_{std::move(on_device)} {}

  const Matrix& host() const { return host_; }
  Operand operand(int copy = 0) { return on_device(copy).operand(); }
  Tensor tensor(int copy = 0) { return on_device(copy).tensor(); }

 private:
  const Matrix& on_device(int copy);

  Matrix host_;
  std::vector<Matrix> copies_;
};

/// Makes operands on the chosen device. For `--explain` they have shapes, but no memory.
class Supplier {
 public:
  explicit Supplier(const Settings& settings)
      : random(settings.seed),
        device_(settings.device),
        memory_(settings.explain ? support::Memory::none : support::Memory::allocated) {}

  Input draw(const Format& format, const Shape& shape, const Distribution& distribution = {},
             Order order = Order::row_major, bool pack = false);
  /// From −2 to 1, so that FP32 sums of their products are exact.
  Input draw_integers(DType dtype, const Shape& shape, Order order);
  Input upload(const Matrix& host, bool pack = false) const;
  OwnedTensor output(DType dtype, const Shape& shape, Order order = Order::row_major) const {
    return {dtype, shape, device_, order, memory_};
  }

  Random random;

 private:
  Device device_;
  support::Memory memory_;
};

}  // namespace nybl::cli

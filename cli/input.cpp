#include "cli/input.h"

namespace nybl::cli {

using support::Memory;

const Matrix& Input::on_device(int copy) {
  const Device device = copies_.front().tensor().device;
  while (std::ssize(copies_) <= copy) copies_.push_back(copies_.front().copy_to(device));
  return copies_[copy];
}

Input Supplier::draw(const Format& format, const Shape& shape, const Distribution& distribution,
                     Order order, bool pack) {
  return upload(Matrix::random(format, shape, random, distribution, order, memory_), pack);
}

Input Supplier::draw_integers(DType dtype, const Shape& shape, Order order) {
  const OwnedTensor host(dtype, shape, {}, order, memory_);
  if (memory_ == Memory::allocated) random.fill_integers(host.view(), -2, 1);
  return upload(Matrix(host));
}

Input Supplier::upload(const Matrix& host, bool pack) const {
  const Matrix plain = device_.type == DeviceType::cpu ? host : host.copy_to(device_, memory_);
  return {host, pack ? plain.packed(memory_) : plain};
}

}  // namespace nybl::cli

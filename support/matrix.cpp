#include "support/matrix.h"

#include <string>

#include "nybl/pack.h"

namespace nybl::support {
namespace {

OwnedTensor gather(const Tensor& source, std::int64_t group, const Indices& rows) {
  const std::int64_t cols = source.shape[source.rank - 1];
  OwnedTensor result(source.dtype, {std::ssize(rows), cols});
  for (std::int64_t row = 0; row < std::ssize(rows); ++row) {
    for (std::int64_t col = 0; col < cols; ++col) {
      const Dims index = source.rank == 3 ? Dims{group, rows[row], col} : Dims{rows[row], col};
      set(result.view(), {row, col}, get(source, index));
    }
  }
  return result;
}

}  // namespace

Matrix Matrix::random(DType format, const Shape& shape, Random& random,
                      const Distribution& distribution, Order order, Memory memory) {
  if (format != DType::mxfp4) {
    Matrix matrix(OwnedTensor(format, shape, {}, order, memory));
    if (memory == Memory::allocated) random.fill_normal(matrix.tensor(), distribution.deviation);
    return matrix;
  }
  const std::int64_t k = shape.back();
  if (k % 2 != 0) throw Error("MXFP4 needs an even K, got " + std::to_string(k));
  const auto bytes = [&](std::int64_t cols) {
    Shape stored = shape;
    stored.back() = cols;
    return OwnedTensor(DType::u8, stored, {}, order, memory);
  };
  Matrix matrix(bytes(k / 2));
  matrix.format_ = format;
  matrix.scales_ = bytes((k + 31) / 32);
  if (memory == Memory::allocated) {
    random.fill_mxfp4({matrix.tensor(), matrix.scales_.view()}, distribution.scales);
  }
  return matrix;
}

Operand Matrix::operand() const {
  if (packed_) return *packed_;
  if (format_ == DType::mxfp4) return MXFP4{values_.view(), scales_.view()};
  return Tensor(tensor());
}

Matrix Matrix::copy_to(Device device, Memory memory) const {
  Matrix copy = *this;
  copy.values_ = values_.copy_to(device, memory);
  copy.scales_ = scales_.copy_to(device, memory);
  if (copy.packed_) {
    copy.packed_->data = copy.tensor().data;
    copy.packed_->device = device;
  }
  return copy;
}

Matrix Matrix::packed(Memory memory) const {
  const MutableTensor& plain = tensor();
  Matrix result;
  if (memory == Memory::none) {
    result.packed_ = Packed{nullptr, format_, plain.device, plain.rank, plain.shape};
    if (format_ == DType::mxfp4) result.packed_->shape[plain.rank - 1] *= 2;
    return result;
  }
  const auto bytes = static_cast<std::int64_t>(packed_size(operand()));
  result.values_ = OwnedTensor(DType::u8, {bytes}, plain.device);
  const DeviceStream stream(plain.device);
  result.packed_ = pack(operand(), result.values_.memory().buffer(), stream.get());
  stream.synchronize();
  return result;
}

Matrix Matrix::rows(std::int64_t group, const Indices& indices) const {
  Matrix result = *this;
  result.values_ = gather(values_.view(), group, indices);
  if (format_ == DType::mxfp4) result.scales_ = gather(scales_.view(), group, indices);
  return result;
}

}  // namespace nybl::support

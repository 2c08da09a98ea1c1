#include "support/matrix.h"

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

Matrix Matrix::random(const Format& format, const Shape& shape, Random& random,
                      const Distribution& distribution, Order order, Memory memory) {
  Matrix matrix;
  matrix.format_ = format.for_shape(shape);
  for (std::size_t index = 0; const PartShape& part : part_shapes(format, shape)) {
    matrix.parts_[index++] = OwnedTensor(part.dtype, part.shape, {}, order, memory);
  }
  if (memory == Memory::allocated) random.fill_operand(matrix.parts(), distribution);
  return matrix;
}

Operand Matrix::operand() const { return packed_ ? *packed_ : parts().operand(); }

std::size_t Matrix::bytes() const {
  std::size_t total = 0;
  for (const OwnedTensor& part : parts_) total += part.memory().size();
  return total;
}

Matrix Matrix::copy_to(Device device, Memory memory) const {
  Matrix copy = *this;
  for (OwnedTensor& part : copy.parts_) part = part.copy_to(device, memory);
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
    Dims shape = plain.shape;
    if (format_.is_quantized() && format_.dtype != DType::fp8) shape[plain.rank - 1] *= 2;
    result.packed_ =
        Packed{nullptr, format_.dtype, plain.device, plain.rank, shape, format_.scaling};
    return result;
  }
  const auto bytes = static_cast<std::int64_t>(packed_size(operand()));
  result.parts_[0] = OwnedTensor(DType::u8, {bytes}, plain.device);
  const DeviceStream stream(plain.device);
  result.packed_ = pack(operand(), result.parts_[0].memory().buffer(), stream.get());
  stream.synchronize();
  return result;
}

Matrix Matrix::rows(std::int64_t group, const Indices& indices) const {
  Matrix result = *this;
  const Parts all = parts();
  result.parts_[0] = gather(all.values, group, indices);
  if (!format_.is_quantized()) return result;
  Indices blocks = indices;
  if (format_.dtype == DType::fp8) {
    for (std::int64_t& row : blocks) row /= format_.scaling.block.rows;
    result.format_.scaling.block.rows = 1;
  }
  result.parts_[1] = gather(all.scales, group, blocks);
  if (format_.scaling.has_zeros) result.parts_[2] = gather(all.extra, group, blocks);
  if (format_.dtype == DType::nvfp4) {
    result.parts_[2] = OwnedTensor(DType::f32, {1});
    set(result.parts_[2].view(), {}, get(all.extra, {group}));
  }
  return result;
}

}  // namespace nybl::support

#include "cli/matrix.h"

#include <cmath>
#include <string>

#include "nybl/pack.h"

namespace nybl::cli {
namespace {

constexpr int kBlockElements = 32;
constexpr int kScaleBias = 127;

OwnedTensor gather(const Tensor& source, std::int64_t group, const Indices& rows) {
  const std::int64_t cols = source.shape[source.rank - 1];
  OwnedTensor result(source.dtype, {std::ssize(rows), cols});
  for (std::int64_t row = 0; row < std::ssize(rows); ++row) {
    for (std::int64_t col = 0; col < cols; ++col) {
      const Dims index = source.rank == 3 ? Dims{group, rows[row], col} : Dims{rows[row], col};
      support::set(result.view(), {row, col}, support::get(source, index));
    }
  }
  return result;
}

}  // namespace

Matrix Matrix::normal(DType dtype, const Shape& shape, Order order, double deviation,
                      Random& random) {
  Matrix matrix(OwnedTensor(dtype, shape, {}, order));
  random.fill_normal(matrix.values_, deviation);
  return matrix;
}

Matrix Matrix::mxfp4(const Shape& shape, Order order, ScaleRange scales, Random& random) {
  const std::int64_t k = shape.back();
  if (k % 2 != 0) throw Error("MXFP4 needs an even K, got " + std::to_string(k));
  Shape stored = shape;
  stored.back() = k / 2;
  Matrix matrix(OwnedTensor(DType::u8, stored, {}, order));
  random.fill_bytes(matrix.values_);
  stored.back() = (k + kBlockElements - 1) / kBlockElements;
  matrix.scales_ = OwnedTensor(DType::u8, stored, {}, order);
  random.fill_integers(matrix.scales_, scales[0], scales[1]);
  return matrix;
}

Operand Matrix::operand() const {
  if (packed_) {
    Packed view = *packed_;
    view.data = values_.view().data;
    return view;
  }
  if (has_scales()) return MXFP4{values_.view(), scales_.view()};
  return tensor();
}

Matrix Matrix::copy_to(Device device) const {
  Matrix copy = *this;
  copy.values_ = values_.copy_to(device);
  if (has_scales()) copy.scales_ = scales_.copy_to(device);
  return copy;
}

Matrix Matrix::packed() const {
  const Device device = values_.view().device;
  const auto bytes = static_cast<std::int64_t>(packed_size(operand()));
  Matrix result(OwnedTensor(DType::u8, {bytes}, device));
  const support::DeviceStream stream(device);
  result.packed_ = pack(operand(), result.values_.memory().buffer(), stream.get());
  stream.synchronize();
  return result;
}

Matrix Matrix::rows(std::int64_t group, const Indices& indices) const {
  Matrix result(gather(values_.view(), group, indices));
  if (has_scales()) result.scales_ = gather(scales_.view(), group, indices);
  return result;
}

double mxfp4_deviation(ScaleRange scales) {
  constexpr double kMeanSquareOfCodes = (0.25 + 1 + 2.25 + 4 + 9 + 16 + 36) / 8;
  double sum = 0;
  for (int scale = scales[0]; scale <= scales[1]; ++scale) {
    sum += std::ldexp(kMeanSquareOfCodes, 2 * (scale - kScaleBias));
  }
  return std::sqrt(sum / (scales[1] - scales[0] + 1));
}

Input::Input(Matrix host, Device device, bool pack) : host_(std::move(host)), device_(device) {
  const Matrix plain = device.type == DeviceType::cpu ? host_ : host_.copy_to(device);
  copies_.push_back(pack ? plain.packed() : plain);
}

const Matrix& Input::on_device(int copy) {
  while (std::ssize(copies_) <= copy) copies_.push_back(copies_.front().copy_to(device_));
  return copies_[copy];
}

}  // namespace nybl::cli

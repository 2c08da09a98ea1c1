#include "support/tensors.h"

#include <cstddef>

#include "core/arithmetic.h"
#include "support/floats.h"

namespace nybl::support {
namespace {

std::int64_t byte_offset(const Tensor& tensor, const Dims& index) {
  std::int64_t offset = 0;
  for (int dim = 0; dim < tensor.rank; ++dim) offset += index[dim] * tensor.strides[dim];
  return offset * core::byte_size(tensor.dtype);
}

}  // namespace

OwnedTensor::OwnedTensor(DType dtype, const Shape& shape, Device device, Order order,
                         Memory memory) {
  const int rank = static_cast<int>(shape.size());
  if (rank > kMaxRank) throw Error("OwnedTensor: expected at most 3 sizes");
  const int element_bytes = core::byte_size(dtype);
  std::int64_t bytes = element_bytes;
  for (int dim = rank - 1; dim >= 0; --dim) {
    view_.shape[dim] = shape[dim];
    view_.strides[dim] = bytes / element_bytes;
    if (shape[dim] < 0 || __builtin_mul_overflow(bytes, shape[dim], &bytes)) {
      throw Error("a tensor of this shape cannot be allocated");
    }
  }
  if (order == Order::column_major && rank >= 2) {
    view_.strides[rank - 2] = 1;
    view_.strides[rank - 1] = shape[rank - 2];
  }
  if (memory == Memory::allocated) memory_ = DeviceMemory(device, static_cast<std::size_t>(bytes));
  view_.data = memory_.data();
  view_.dtype = dtype;
  view_.device = device;
  view_.rank = rank;
}

OwnedTensor OwnedTensor::copy_to(Device device, Memory memory) const {
  OwnedTensor copy = *this;
  copy.memory_ = DeviceMemory(device, memory == Memory::allocated ? memory_.size() : 0);
  copy.view_.data = copy.memory_.data();
  copy.view_.device = device;
  if (device.type == DeviceType::cpu) {
    memory_.read(copy.memory_.data(), copy.memory_.size());
  } else {
    copy.memory_.write(memory_.data(), copy.memory_.size());
  }
  return copy;
}

std::int64_t element_count(const Tensor& tensor) {
  std::int64_t count = 1;
  for (int dim = 0; dim < tensor.rank; ++dim) count *= tensor.shape[dim];
  return count;
}

double get(const Tensor& tensor, const Dims& index) {
  const auto* bytes = static_cast<const std::byte*>(tensor.data);
  return load(bytes + byte_offset(tensor, index), tensor.dtype);
}

void set(const MutableTensor& tensor, const Dims& index, double value) {
  store(static_cast<std::byte*>(tensor.data) + byte_offset(tensor, index), tensor.dtype, value);
}

std::vector<double> values(const Tensor& tensor) {
  std::vector<double> result(static_cast<std::size_t>(element_count(tensor)));
  Dims index{};
  for (double& value : result) {
    value = get(tensor, index);
    for (int dim = tensor.rank - 1; dim >= 0 && ++index[dim] == tensor.shape[dim]; --dim) {
      index[dim] = 0;
    }
  }
  return result;
}

DeviceListProblem as_plain_data(const ListProblem& problem) {
  const auto& [x, w, out, alpha, beta] = problem;
  return {.x = x.data,
          .w = w.data,
          .out = out.data,
          .x_strides = {x.strides[0], x.strides[1]},
          .w_strides = {w.strides[0], w.strides[1]},
          .out_strides = {out.strides[0], out.strides[1]},
          .m = static_cast<std::int32_t>(x.shape[0]),
          .n = static_cast<std::int32_t>(w.shape[0]),
          .k = static_cast<std::int32_t>(x.shape[1]),
          .alpha = alpha,
          .beta = beta};
}

}  // namespace nybl::support

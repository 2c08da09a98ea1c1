// Tensors that own their memory, and access to the elements of any view in host memory.
#pragma once

#include <cstdint>
#include <vector>

#include "nybl/gemm.h"
#include "nybl/tensor.h"
#include "support/device.h"

namespace nybl::support {

using Shape = std::vector<std::int64_t>;

/// Which of the last two dimensions is contiguous.
enum class Order : std::uint8_t { row_major, column_major };

/// Queries such as `explain` need no memory, and so no device.
enum class Memory : std::uint8_t { allocated, none };

/// A dense tensor, uninitialised at first. Copies of this object share the memory.
class OwnedTensor {
 public:
  OwnedTensor() = default;
  OwnedTensor(DType dtype, const Shape& shape, Device device = {}, Order order = Order::row_major,
              Memory memory = Memory::allocated);

  const MutableTensor& view() const { return view_; }
  const DeviceMemory& memory() const { return memory_; }

  /// A new tensor with the same layout and bytes.
  OwnedTensor copy_to(Device device, Memory memory = Memory::allocated) const;

 private:
  DeviceMemory memory_;
  MutableTensor view_;
};

std::int64_t element_count(const Tensor& tensor);

double get(const Tensor& tensor, const Dims& index);
void set(const MutableTensor& tensor, const Dims& index, double value);

/// Every element, in row-major order.
std::vector<double> values(const Tensor& tensor);

DeviceListProblem as_plain_data(const ListProblem& problem);

}  // namespace nybl::support

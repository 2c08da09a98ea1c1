// Where a tensor's elements are, asked of torch's stable C interface. That takes a few nanoseconds,
// so it is done at every call and no address is ever kept: `.data =`, `set_` and `resize_` move
// one.
#pragma once

#include <cstdint>
#include <span>

#include "nybl/tensor.h"
#include "objects.h"

namespace nybl::python {

using Sizes = std::span<const std::int64_t>;

/// A strided tensor of any rank. The sizes are torch's own, and last as long as the tensor.
struct Description {
  void* data = nullptr;
  DType dtype = DType::f32;
  Device device;
  Sizes shape;
  Sizes strides;
};

/// Finds the interface in the torch that is loaded. Call once, first.
void import_tensor_interface(nb::handle torch_module);

/// What torch calls "cuda", as its ROCm builds do too.
DeviceType gpu_type();

// Each of these needs an instance of `torch.Tensor`.

/// Whether its values are the negatives of its memory's.
bool is_negated(nb::handle tensor);
bool requires_grad(nb::handle tensor);

/// Refuses a type or device that nybl lacks, and elements that lie outside the tensor's memory.
Description describe(nb::handle tensor, const ArgumentName& name);

}  // namespace nybl::python

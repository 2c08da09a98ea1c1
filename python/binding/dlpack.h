// DLPack's C interface, which describes a tensor in a tenth of the time that its attributes take.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "nybl/tensor.h"

namespace nybl::python {

/// A strided tensor of any rank.
struct Description {
  void* data = nullptr;
  DType dtype = DType::f32;
  Device device;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
};

class Dlpack {
 public:
  Dlpack() = default;
  /// Older versions of torch lack the interface, and it then describes nothing.
  explicit Dlpack(nanobind::handle tensor_type);

  /// Empty also for a type, a device or a layout that nybl does not take.
  std::optional<Description> describe(nanobind::handle tensor) const;

 private:
  struct Table;
  const Table* table_ = nullptr;
};

}  // namespace nybl::python

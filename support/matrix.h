#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "support/random.h"
#include "support/tensors.h"

namespace nybl::support {

using Indices = std::vector<std::int64_t>;

/// Owns a plain or packed operand of any format. Copies of this object share the memory.
class Matrix {
 public:
  Matrix() = default;
  explicit Matrix(OwnedTensor values) : format_(values.view().dtype), values_(std::move(values)) {}

  /// On the host. `shape` counts elements.
  static Matrix random(DType format, const Shape& shape, Random& random,
                       const Distribution& distribution = {}, Order order = Order::row_major,
                       Memory memory = Memory::allocated);

  Operand operand() const;
  /// For MXFP4, the codes.
  const MutableTensor& tensor() const { return values_.view(); }
  std::size_t bytes() const { return values_.memory().size() + scales_.memory().size(); }

  Matrix copy_to(Device device, Memory memory = Memory::allocated) const;
  Matrix packed(Memory memory = Memory::allocated) const;
  /// A 2-D copy of some rows of one group, from host memory.
  Matrix rows(std::int64_t group, const Indices& indices) const;

 private:
  DType format_ = DType::f32;
  OwnedTensor values_;
  OwnedTensor scales_;
  std::optional<Packed> packed_;
};

}  // namespace nybl::support

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "support/format.h"
#include "support/random.h"
#include "support/tensors.h"

namespace nybl::support {

using Indices = std::vector<std::int64_t>;

/// Owns a plain or packed operand of any format. Copies of this object share the memory.
class Matrix {
 public:
  Matrix() = default;
  explicit Matrix(OwnedTensor values) : format_(values.view().dtype), parts_{std::move(values)} {}

  /// On the host. `shape` counts elements.
  static Matrix random(const Format& format, const Shape& shape, Random& random,
                       const Distribution& distribution = {}, Order order = Order::row_major,
                       Memory memory = Memory::allocated);

  Operand operand() const;
  /// For a quantised format, the codes.
  const MutableTensor& tensor() const { return parts_[0].view(); }
  std::size_t bytes() const;

  Matrix copy_to(Device device, Memory memory = Memory::allocated) const;
  Matrix packed(Memory memory = Memory::allocated) const;
  /// A 2-D copy of some rows of one group, from host memory. Each gets its own scales.
  Matrix rows(std::int64_t group, const Indices& indices) const;

 private:
  Parts parts() const { return {format_, tensor(), parts_[1].view(), parts_[2].view()}; }

  Format format_ = DType::f32;
  std::array<OwnedTensor, 3> parts_;
  std::optional<Packed> packed_;
};

}  // namespace nybl::support

// Elements in global memory, with any type, stride and alignment.
#pragma once

#include "gfx950/kernels/device.h"

namespace nybl::gfx950 {

/// Calls `body.operator()<T>()` with the C++ type of `type`.
template <class Body>
NYBL_DEVICE void with_type(FloatType type, const Body& body) {
  [[clang::always_inline]] switch (type) {
    case FloatType::bf16:
      return body.template operator()<__bf16>();
    case FloatType::f16:
      return body.template operator()<_Float16>();
    case FloatType::f32:
      return body.template operator()<float>();
  }
  __builtin_unreachable();
}

/// `Count` elements, `stride` bytes apart, of which only the first `present` exist.
template <class T, int Count>
struct Run {
  uint64_t address;
  int64_t stride;
  int present;

  /// Those that do not exist are 0.
  template <class As>
  NYBL_DEVICE Vector<As, Count> load() const {
    if (is_vector()) return __builtin_convertvector(global<Values>(address), Vector<As, Count>);
    Vector<As, Count> result = 0;
    for (int i = 0; i < Count; ++i) {
      if (i < present) result[i] = global<T>(address + i * stride);
    }
    return result;
  }

  template <class From>
  NYBL_DEVICE void store(From wide) const {
    const Values values = __builtin_convertvector(wide, Values);
    if (is_vector()) {
      global<Values>(address) = values;
      return;
    }
    for (int i = 0; i < Count; ++i) {
      if (i < present) global<T>(address + i * stride) = values[i];
    }
  }

 private:
  using Values = Vector<T, Count>;

  NYBL_DEVICE bool is_vector() const {
    return present >= Count && stride == sizeof(T) && address % sizeof(Values) == 0;
  }
};

/// Calls `visit(row, col)` for this thread's cells. A patch of 32 rows and 16 columns suits either
/// being contiguous.
template <class Visit>
NYBL_DEVICE void for_each_cell(unsigned rows, unsigned cols, unsigned workgroups,
                               const Visit& visit) {
  const unsigned across = ceil_div(cols, kPatchCols);
  unsigned patch_row = workgroup_x() / across;
  unsigned patch_col = workgroup_x() % across;
  while (patch_row < ceil_div(rows, kPatchRows)) {
    const unsigned row = patch_row * kPatchRows + thread() / kPatchCols;
    const unsigned col = patch_col * kPatchCols + thread() % kPatchCols;
    if (row < rows && col < cols) visit(row, col);
    patch_col += workgroups;
    patch_row += patch_col / across;
    patch_col %= across;
  }
}

}  // namespace nybl::gfx950

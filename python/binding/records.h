// Operands, FeedForward and Config. What cannot change in one is bound once, as a C++ object that
// it keeps as `_bound`. Its tensors are read at every call.
#pragma once

#include <cstddef>

#include "call.h"
#include "nybl/nybl.h"

namespace nybl::python {

void define_records(nb::module_& module);

struct Matrix {
  Operand operand;
  /// The tensor that has the values, and whose sizes but the last are theirs, unless it is packed.
  Admitted values;
  std::size_t packed_bytes = 0;
};

Matrix read_matrix(Call& call, nb::handle value, const ArgumentName& name,
                   Access access = Access::read, Fold fold = Fold::none);
FeedForward read_feed_forward(Call& call);
Options read_options(Call& call);

/// The arguments of Python's Config.
nb::tuple fields_of(const Config& config);

}  // namespace nybl::python

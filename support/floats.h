// Single elements of any type, as doubles. Shares no arithmetic with the library that it checks.
#pragma once

#include "nybl/tensor.h"

namespace nybl::support {

double load(const void* element, DType dtype);

/// Floats are rounded once, to nearest with ties to even. Integers must be in range.
void store(void* element, DType dtype, double value);

/// The value that `store` would leave.
double round_to(DType dtype, double value);

}  // namespace nybl::support

// Each operation is a function of one tuple. What it writes comes first, and then come the other
// arguments of the Python function of its name, in their order there.
#pragma once

#include "objects.h"

namespace nybl::python {

/// The five products. `out` and `out_dtype` lead, and the result is made if `out` is None.
void define_products(nb::module_& module);

/// `route` and the changes of format, whose callers make the outputs.
void define_conversions(nb::module_& module);

/// Loads the file that NYBL_TUNING names, unless the table is settled, and warns of skipped rows.
void settle_tuning();
void define_tuning(nb::module_& module);

}  // namespace nybl::python

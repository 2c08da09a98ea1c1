// What torch would do with an operation on this thread.
#pragma once

#include "objects.h"

namespace nybl::python {

/// Looks up what the rest of this file needs. Call once, first.
void import_modes(nb::handle torch_module);

bool is_grad_enabled();
/// Whether a tracer, a mode or autocast would see it.
bool in_mode();
/// Whether a tensor that looks plain may be a wrapper of `torch.func`, or have a tangent.
bool in_transform();

}  // namespace nybl::python

// The two kernels of a fused layer.
#pragma once

#include "hopper/fused/params.h"
#include "hopper/launch/launcher.h"

namespace nybl::hopper {

/// It takes `FusedParams`.
const void* fused_kernel(OperandKind kind);

void add_partials(AddParams params, int tokens, const Launcher& launcher);

}  // namespace nybl::hopper

#pragma once

#include "hopper/gemm/params.h"
#include "hopper/gemm/plan.h"
#include "hopper/runtime.h"

namespace nybl::hopper {

/// Completes `params` from the plan, and launches as many blocks as run at once.
void launch_gemm(GemmParams& params, Format format, Family family, const Plan& plan,
                 const Launcher& launcher);

}  // namespace nybl::hopper

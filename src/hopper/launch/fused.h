// An expert layer of few tokens; see fused/kernel.cu.
#pragma once

#include "hopper/launch/launcher.h"

namespace nybl::hopper {

/// 0 if the layer is not one to fuse.
std::size_t fused_workspace(const core::MoeProblem& problem);

/// Gives false, and launches nothing, unless the layer, its strides and the stream's SMs suit.
bool run_fused(const core::MoeProblem& problem, Buffer workspace, const Launcher& launcher);

}  // namespace nybl::hopper

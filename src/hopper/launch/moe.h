// A whole expert layer.
#pragma once

#include "hopper/launch/launcher.h"

namespace nybl::hopper {

std::size_t moe_workspace(const core::Backend& backend, const core::MoeProblem& problem);
void run_moe(const core::Backend& backend, const core::MoeProblem& problem, const core::Call& call);

}  // namespace nybl::hopper

// The steps of an expert layer round its GEMMs.
#pragma once

#include "hopper/launch/launcher.h"

namespace nybl::hopper {

void route(const core::RouteProblem& problem, const Launcher& launcher);
void dispatch(const core::DispatchProblem& problem, const Launcher& launcher);
void combine(const core::CombineProblem& problem, const Launcher& launcher);

}  // namespace nybl::hopper

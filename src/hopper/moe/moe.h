// The steps of an expert layer round its GEMMs.
#pragma once

#include "hopper/launch/launcher.h"

namespace nybl::hopper {

void route(const core::RouteProblem& problem, const Launcher& launcher);
/// `weights` are those of the GEMM that follows.
void dispatch(const core::DispatchProblem& problem, const core::Matrix& weights,
              const Launcher& launcher);
void combine(const core::CombineProblem& problem, const Launcher& launcher);

}  // namespace nybl::hopper

// The steps of an expert layer round its GEMMs.
#pragma once

#include "hopper/convert/tier.h"
#include "hopper/launch/launcher.h"
#include "hopper/scheduler/progress.h"

namespace nybl::hopper {

void route(const core::RouteProblem& problem, const Launcher& launcher);
/// Writes all but `sorted_x`, and clears both GEMMs' `progress`. `weights` are the first's.
void sort(const core::DispatchProblem& problem, const core::Matrix& weights, Progress* progress,
          const Launcher& launcher);
/// After `sort`, writes `sorted_x`.
void gather(const core::DispatchProblem& problem, TierGate gate, const Launcher& launcher);
/// Each sorted row is multiplied by its one of `weights`, unless that is null.
void combine(const core::CombineProblem& problem, const float* weights, const Launcher& launcher);

}  // namespace nybl::hopper

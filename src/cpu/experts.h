// The steps of a mixture-of-experts layer around its products.
#pragma once

#include "core/problem.h"

namespace nybl::cpu {

void route(const core::RouteProblem& problem);
void dispatch(const core::DispatchProblem& problem);
void combine(const core::CombineProblem& problem);

}  // namespace nybl::cpu

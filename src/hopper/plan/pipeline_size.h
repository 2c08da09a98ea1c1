// How a plan uses shared memory and L2. This is plain host arithmetic.
#pragma once

#include "hopper/plan/plan.h"

namespace nybl::hopper {

/// For a plan that has its tile, its cluster and its place on an SM.
void size_pipeline(const Workload& work, Plan& plan);

/// Whether a block's accumulators fit in its pipeline, beside what the epilogue borrows.
bool pipeline_holds_accumulators(const Plan& plan);

/// For a plan that has its blocks too.
void choose_caching(const Workload& work, Plan& plan);

}  // namespace nybl::hopper

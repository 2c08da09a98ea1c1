// How a plan uses shared memory and L2. This is plain host arithmetic.
#pragma once

#include "hopper/gemm/plan.h"

namespace nybl::hopper {

/// For a plan that has its tile, its cluster and its place on an SM.
void size_ring(const Workload& work, Plan& plan);

/// Whether a block's sums fit in its ring, beside what the epilogue borrows.
bool ring_holds_sums(const Plan& plan);

/// For a plan that has its blocks too.
void choose_caching(const Workload& work, Plan& plan);

}  // namespace nybl::hopper

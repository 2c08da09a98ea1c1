// How a plan uses shared memory and L2. This is plain host arithmetic.
#pragma once

#include "hopper/gemm/plan.h"

namespace nybl::hopper {

/// Completes a plan that has its tile, its split and its blocks.
void size_ring(const Workload& work, Plan& plan);

/// Whether a block's sums fit in its ring, beside what the epilogue borrows.
bool ring_holds_sums(const Plan& plan);

}  // namespace nybl::hopper

// The cost model's second half: what timings show and `Estimate` leaves out, such as where blocks
// land and how they share L2. It is a small network that benchmarks/cost_model fits.
#pragma once

#include <array>

namespace nybl::hopper {

/// What `Estimate::traits` says about a plan.
using Traits = std::array<double, 30>;

/// The factor on an estimate. It stays within 0.6 and 1.65, also far from all that was timed.
double correction(const Traits& traits);

}  // namespace nybl::hopper

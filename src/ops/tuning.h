#pragma once

#include "nybl/tuning.h"
#include "ops/configs.h"

namespace nybl::ops {

/// From the first product of a call, whose kind tells the operation.
TuningKey key_of(const core::Arguments& check, const core::GemmProblem& first);

/// Gives the products the table's Configs, if the caller left the choice open and the back end has
/// them. Returns whether it did.
bool tune(const core::Arguments& check, Products products);

}  // namespace nybl::ops

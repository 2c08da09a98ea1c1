#pragma once

#include <optional>

#include "nybl/tuning.h"
#include "ops/configs.h"

namespace nybl::ops {

/// From the first product of a call, whose kind tells the operation.
TuningKey key_of(const core::Arguments& check, const core::GemmProblem& first);

/// The table's Config, if the caller left the choice open and the back end has it for all products.
std::optional<Config> tuned_config(const core::Arguments& check, Products products);

}  // namespace nybl::ops

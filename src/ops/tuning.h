#pragma once

#include <initializer_list>

#include "core/arguments.h"
#include "core/problem.h"

namespace nybl::ops {

/// Gives the products of one call the table's Config, if the caller left the choice open and the
/// back end has that Config for all of them.
void apply_tuning(const core::Arguments& check, std::initializer_list<core::GemmProblem*> products);

}  // namespace nybl::ops

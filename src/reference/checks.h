#pragma once

#include <utility>

#include "core/describe.h"

namespace nybl::reference {

/// The reference shares the library's checks, but reads the views itself, so that a fault in how
/// they are described to a back end shows as a difference.
template <class Args, class... Rest>
auto check(const char* operation, const Args& args, Rest&&... rest) {
  core::Arguments arguments(operation, core::Purpose::reference);
  const auto problem = core::describe(arguments, args, std::forward<Rest>(rest)...);
  arguments.expect_no_overlap();
  if constexpr (requires { args.ends; }) {
    core::expect_ordered_ends(arguments, problem.ends, problem.w.groups, problem.m());
  }
  return problem;
}

}  // namespace nybl::reference

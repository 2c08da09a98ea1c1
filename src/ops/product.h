// What the operations share in handing a product to a back end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/arguments.h"
#include "core/problem.h"

namespace nybl::ops {

/// These take any product, also one with an empty output, which a back end must never see.
std::vector<Config> configs(const core::Backend& backend, const core::GemmProblem& problem);
bool offers(const core::Backend& backend, const core::GemmProblem& problem, const Config& wanted);
std::size_t workspace_size(const core::Backend& backend, const core::GemmProblem& problem);
void run(const core::Backend& backend, const core::GemmProblem& problem, const core::Call& call);

/// A product with nothing to sum, which is how a back end is told to write zeros.
core::GemmProblem zero_fill(const core::MutableArray& out, std::int64_t rows, std::int64_t cols);

/// Fails, with a list of `offered`, unless `wanted` agrees with one of them.
void expect_offered(const core::Arguments& check, const Config& wanted,
                    const std::vector<Config>& offered);

}  // namespace nybl::ops

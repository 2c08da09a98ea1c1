#pragma once

#include <cstddef>

#include "core/problem.h"

namespace nybl::cpu {

std::size_t workspace_size(const core::GemmProblem& problem);
void gemm(const core::GemmProblem& problem, Buffer memory);

std::size_t workspace_size(const core::ListProblems& list);
void gemm_list(const core::ListProblems& list, Buffer memory);

}  // namespace nybl::cpu

#pragma once

#include <cstddef>

#include "core/backend.h"

namespace nybl::cpu {

std::size_t workspace_size(const core::GemmProblem& problem);
void gemm(const core::GemmProblem& problem, const core::Call& call);

std::size_t workspace_size(const core::ListProblems& list);
void gemm_list(const core::ListProblems& list, const core::Call& call);

}  // namespace nybl::cpu

// The launches that make up one product.
#pragma once

#include <cstddef>

#include "core/backend.h"

namespace nybl::gfx950 {

std::size_t workspace_size(const core::GemmProblem& problem);
void gemm(const core::GemmProblem& problem, const core::Call& call);

}  // namespace nybl::gfx950

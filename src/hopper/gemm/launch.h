#pragma once

#include "hopper/gemm/params.h"
#include "hopper/gemm/plan.h"
#include "hopper/runtime.h"

namespace nybl::hopper {

/// A tensor map over `groups` matrices of `rows` × `cols`, whose box is 128 bytes of `box_lines`
/// lines. A line is a row of a K-major matrix, and a column of an MN-major one.
CUtensorMap make_tensor_map(const core::Array& array, Route route, std::int64_t groups,
                            std::int64_t rows, std::int64_t cols, int box_lines);

/// Completes `params` from the plan, and launches as many blocks as run at once.
void launch_gemm(GemmParams& params, Format format, Family family, const Plan& plan,
                 const Launcher& launcher);

}  // namespace nybl::hopper

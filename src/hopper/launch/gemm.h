// A GEMM from start to end: prepares its operands, and launches the GEMM kernel.
#pragma once

#include "core/layers.h"
#include "hopper/launch/launcher.h"
#include "hopper/scheduler/progress.h"

namespace nybl::hopper {

std::size_t gemm_workspace(const core::GemmProblem& problem);
void run_gemm(const core::GemmProblem& problem, Buffer workspace, const Launcher& launcher);

/// Both GEMMs of a feed-forward block, so that the second can start beside the first.
/// Given `pairs`, which are sorted, the first gathers its rows of x, and each has a `progress`.
void run_block(const core::BlockSteps& steps, const Launcher& launcher,
               const core::DispatchProblem* pairs = nullptr, Progress* progress = nullptr);

std::size_t list_workspace(const core::ListProblems& list);
std::vector<Config> list_configs();
void run_list(const core::ListProblems& list, Buffer workspace, const Launcher& launcher);

}  // namespace nybl::hopper

// A product from start to end: prepares its operands, and launches the GEMM kernel.
#pragma once

#include "hopper/runtime.h"

namespace nybl::hopper {

inline core::Array read_only(const core::MutableArray& array) {
  return {array.data, array.dtype, array.group_stride, array.row_stride, array.col_stride};
}

std::size_t product_workspace(const core::GemmProblem& problem);
void run_product(const core::GemmProblem& problem, Buffer workspace, const Launcher& launcher);

std::size_t list_workspace(const core::ListProblems& list);
std::vector<Config> list_configs();
void run_list(const core::ListProblems& list, Buffer workspace, const Launcher& launcher);

}  // namespace nybl::hopper

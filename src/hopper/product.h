// A product from start to end: prepares its operands, and launches the GEMM kernel.
#pragma once

#include "hopper/runtime.h"

namespace nybl::hopper {

inline core::Array read_only(const core::MutableArray& array) {
  return {array.data, array.dtype, array.group_stride, array.row_stride, array.col_stride};
}

/// Packed 16-bit weights are row-major, with rows that start on whole cache lines.
core::MutableArray packed_16_bit_layout(const core::Matrix& w, const void* storage);
std::size_t packed_bytes(const core::Matrix& w);

std::vector<Config> product_configs(const core::GemmProblem& problem);
bool product_offers(const core::GemmProblem& problem, const Config& wanted);
std::size_t product_workspace(const core::GemmProblem& problem);
void run_product(const core::GemmProblem& problem, Buffer workspace, const Launcher& launcher);

std::size_t list_workspace(const core::ListProblems& list);
std::vector<Config> list_configs();
void run_list(const core::ListProblems& list, Buffer workspace, const Launcher& launcher);

}  // namespace nybl::hopper

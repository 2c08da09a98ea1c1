// The formats in which a product may run, and the Configs that follow from them.
#pragma once

#include <optional>
#include <vector>

#include "core/problem.h"
#include "hopper/convert/convert.h"
#include "hopper/gemm/tiles.h"

namespace nybl::hopper {

inline Family family_of(const core::GemmProblem& problem) {
  return problem.gated ? Family::gated : Family::linear;
}

inline Format format_of(const core::Matrix& w) {
  return w.dtype == DType::mxfp4 ? Format::mxfp4
         : w.dtype == DType::f16 ? Format::f16
                                 : Format::bf16;
}

inline int matrix_count(const core::GemmProblem& problem) { return problem.gated ? 2 : 1; }
inline const core::Matrix& weights(const core::GemmProblem& problem, int index) {
  return index == 0 ? problem.w : problem.up;
}

inline Format eight_bit_format(const core::GemmProblem& problem) {
  return problem.x.dtype == DType::mxfp4 ? Format::fp8 : Format::w4a8;
}

/// The 8-bit tiers that a product may use, if they pay.
std::optional<TierRange> tiers_of(const core::GemmProblem& problem);

std::vector<Config> product_configs(const core::GemmProblem& problem);
bool product_offers(const core::GemmProblem& problem, const Config& wanted);

}  // namespace nybl::hopper

// The operand kinds in which a GEMM may run, and the Configs that follow from them.
#pragma once

#include <optional>
#include <vector>

#include "core/problem.h"
#include "hopper/convert/tier.h"
#include "hopper/plan/tiles.h"

namespace nybl::hopper {

inline Family family_of(const core::GemmProblem& problem) {
  return problem.gated ? Family::gated : Family::linear;
}

/// The kind that multiplies these weights exactly, whatever they hold.
inline OperandKind kind_of(const core::GemmProblem& problem) {
  switch (problem.w.format) {
    case core::Format::bf16:
      return OperandKind::bf16;
    case core::Format::f16:
      return OperandKind::f16;
    case core::Format::mxfp4:
      return OperandKind::mxfp4;
    case core::Format::fp8:
      return OperandKind::w8a16;
    case core::Format::nvfp4:
      return OperandKind::nvfp4;
    case core::Format::int4:
      return problem.x.format == core::Format::f16 && problem.w.scaling.dtype == DType::f16
                 ? OperandKind::int4_f16
                 : OperandKind::int4;
    case core::Format::f32:
      break;
  }
  core::unknown_case();
}

inline bool has_quantized_x(const core::GemmProblem& problem) {
  return core::row_of(problem.x.format).is_quantized();
}

inline int matrix_count(const core::GemmProblem& problem) { return problem.gated ? 2 : 1; }
inline const core::Matrix& weights(const core::GemmProblem& problem, int index) {
  return index == 0 ? problem.w : problem.up;
}

inline OperandKind eight_bit_kind(const core::GemmProblem& problem) {
  return has_quantized_x(problem) ? OperandKind::fp8 : OperandKind::w4a8;
}

/// The 8-bit tiers that a GEMM may use, if they pay.
std::optional<TierRange> tiers_of(const core::GemmProblem& problem);

std::vector<Config> gemm_configs(const core::GemmProblem& problem);
bool gemm_offers(const core::GemmProblem& problem, const Config& wanted);

}  // namespace nybl::hopper

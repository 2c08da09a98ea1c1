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

/// What a GEMM tries before `kind_of`, if its MXFP4 rows' spans allow.
struct Tiers {
  OperandKind kind;
  int span = 0;               ///< The widest that any of them takes.
  int int8_span = -1;         ///< The widest that goes to INT8, which has the tiles of `kind`.
  bool divides_rows = false;  ///< Whether each row of x has a tier of its own.
};

/// None unless they pay.
std::optional<Tiers> tiers_of(const core::GemmProblem& problem);

/// Whether unpacked weights are multiplied as they lie, in `OperandKind::mxfp4_plain`.
bool reads_plain_weights(const core::GemmProblem& problem);

std::vector<Config> gemm_configs(const core::GemmProblem& problem);
bool gemm_offers(const core::GemmProblem& problem, const Config& wanted);

}  // namespace nybl::hopper

// Where a GEMM's intermediates lie in the workspace.
#pragma once

#include "core/problem.h"
#include "hopper/convert/convert.h"
#include "hopper/mainloop/params.h"
#include "hopper/plan/tiers.h"

namespace nybl::hopper {

/// Decoded weights are BF16, so other activations become a sum of one or two BF16 terms first.
/// This is 0 where x is multiplied as it is.
int bf16_terms(const core::GemmProblem& problem);

/// Activations take far more room as two BF16 terms, so a large GEMM goes in two halves.
std::int64_t rows_per_pass(const core::GemmProblem& problem);

/// One tier runs at a time, so the tiers' operands share their room.
struct Scratch {
  std::optional<Tiers> tiers;
  SplitScratch split;
  int* span = nullptr;              ///< The widest that the call has.
  core::MutableArray wide_x{};      ///< MXFP4 as BF16; FP16 or FP8 as two BF16 terms.
  std::byte* packed_tiles[2] = {};  ///< Weights that came unpacked.
  Folded folded[2] = {};            ///< Indexed by kX and kW.
  // For MXFP4 activations.
  float* x_factors = nullptr;
  std::uint16_t* row_spans[2] = {};  ///< Indexed by kX and kW, where rows are divided.
  RowTiers row_tiers{};
  std::size_t bytes = 0;

  Scratch(const core::GemmProblem& problem, Buffer workspace);
};

}  // namespace nybl::hopper

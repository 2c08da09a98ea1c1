// Where a GEMM's intermediates lie in the workspace.
#pragma once

#include "core/problem.h"
#include "hopper/convert/convert.h"
#include "hopper/mainloop/params.h"

namespace nybl::hopper {

/// Decoded weights are BF16, so other activations become a sum of one or two BF16 terms first.
/// This is 0 where x is multiplied as it is.
int bf16_terms(const core::GemmProblem& problem);

/// Activations take far more room as two BF16 terms, so a large GEMM goes in two halves.
std::int64_t rows_per_pass(const core::GemmProblem& problem);

/// Only one tier runs, so the tiers' operands share their room.
struct Scratch {
  SplitScratch split;
  Tier* found = nullptr;
  core::MutableArray wide_x{};      ///< MXFP4 as BF16; FP16 or FP8 as two BF16 terms.
  std::byte* packed_tiles[2] = {};  ///< Weights that came unpacked.
  Folded folded[3] = {};            ///< Indexed by kX, kW, kUp.
  std::size_t bytes = 0;

  Scratch(const core::GemmProblem& problem, bool has_tiers, Buffer workspace);
};

}  // namespace nybl::hopper

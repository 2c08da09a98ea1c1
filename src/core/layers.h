// The usual steps of a block and of an expert layer, joined by intermediates in the workspace. On
// no workspace they only measure.
#pragma once

#include <cstddef>

#include "core/backend.h"

namespace nybl::core {

struct BlockSteps {
  GemmProblem up;
  GemmProblem down;
  Buffer scratch;     ///< For each product in turn.
  std::size_t bytes;  ///< When measuring.

  BlockSteps(const Backend& backend, const BlockProblem& problem, Buffer workspace);
};

struct MoeSteps {
  DispatchProblem dispatch;
  BlockProblem experts;
  CombineProblem combine;
  Buffer scratch;     ///< For `experts`.
  std::size_t bytes;  ///< When measuring.

  MoeSteps(const Backend& backend, const MoeProblem& problem, Buffer workspace);
};

}  // namespace nybl::core

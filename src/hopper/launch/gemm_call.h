// One GEMM's launches of the GEMM kernel. gemm.cpp decides which there are.
#pragma once

#include <optional>

#include "hopper/launch/launcher.h"
#include "hopper/launch/scratch.h"

namespace nybl::hopper {

/// What a GEMM's last kernel leaves to the next GEMM.
struct Launched {
  int shared_bytes = 0;  ///< What it takes of an SM.
  bool gives_head_start = false;
};

/// What a GEMM knows of its layer.
struct InLayer {
  Launched first{};                              ///< If this is the second.
  const core::DispatchProblem* pairs = nullptr;  ///< If its rows of x are still to be gathered.
  std::optional<Progress*> progress{};           ///< In an expert layer.
};

class GemmCall {
 public:
  GemmCall(const core::GemmProblem& problem, const Scratch& scratch, const Launcher& launcher,
           const InLayer& layer)
      : problem_(problem), scratch_(scratch), launcher_(launcher), layer_(layer) {}

  /// For x as it lies, and the weights as they are once packed.
  GemmParams params(TierGate gate) const;

  /// Completes a copy of `given`.
  Launched launch(const GemmParams& given, OperandKind kind) const;

  /// Where gate or up lies once packed.
  core::Array weight_input(int index) const;

 private:
  const core::GemmProblem& problem_;
  const Scratch& scratch_;
  const Launcher& launcher_;
  InLayer layer_;
};

}  // namespace nybl::hopper

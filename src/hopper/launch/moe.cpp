#include "hopper/launch/moe.h"

#include <algorithm>

#include "hopper/launch/fused.h"
#include "hopper/launch/gemm.h"
#include "hopper/moe/moe.h"

namespace nybl::hopper {

using core::MoeProblem;

std::size_t moe_workspace(const core::Backend& backend, const MoeProblem& problem) {
  return std::max(core::MoeSteps(backend, problem, {}).bytes, fused_workspace(problem));
}

void run_moe(const core::Backend& backend, const MoeProblem& problem, const core::Call& call) {
  const Launcher launcher(call);
  if (run_fused(problem, call.workspace, launcher)) return;
  const core::MoeSteps steps(backend, problem, call.workspace);
  const core::BlockSteps experts(backend, steps.experts, steps.scratch);
  sort(steps.dispatch, experts.up.w, launcher);
  run_block(experts, launcher, &steps.dispatch);
  combine(steps.combine, launcher);
}

}  // namespace nybl::hopper

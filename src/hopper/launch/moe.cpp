#include "hopper/launch/moe.h"

#include <algorithm>
#include <utility>

#include "core/arena.h"
#include "hopper/launch/fused.h"
#include "hopper/launch/gemm.h"
#include "hopper/moe/moe.h"

namespace nybl::hopper {

using core::MoeProblem;

std::size_t moe_workspace(const core::Backend& backend, const MoeProblem& problem) {
  core::Arena arena;
  arena.take<Progress>(2);
  return std::max(arena.size() + core::MoeSteps(backend, problem, {}).bytes,
                  fused_workspace(problem));
}

void run_moe(const core::Backend& backend, const MoeProblem& problem, const core::Call& call) {
  const Launcher launcher(call);
  if (run_fused(problem, call.workspace, launcher)) return;
  core::Arena arena(call.workspace);
  auto* progress = arena.take<Progress>(2);
  core::MoeSteps steps(backend, problem, arena.rest_of(call.workspace));
  // Weighing costs combine nothing, and down a sixth of its store. But FP16 could overflow first.
  const float* weights = problem.x.format == core::Format::bf16
                             ? std::exchange(steps.experts.down.out_weights, nullptr)
                             : nullptr;
  const core::BlockSteps experts(backend, steps.experts, steps.scratch);
  sort(steps.dispatch, experts.up.w, progress, launcher);
  run_block(experts, launcher, &steps.dispatch, progress);
  combine(steps.combine, weights, launcher);
}

}  // namespace nybl::hopper

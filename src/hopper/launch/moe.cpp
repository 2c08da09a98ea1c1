#include "hopper/launch/moe.h"

#include "hopper/launch/gemm.h"
#include "hopper/mainloop/params.h"
#include "hopper/moe/moe.h"

namespace nybl::hopper {
namespace {

using core::MoeProblem;

/// Whether the GEMMs can find their groups themselves: see scheduler/pairs.cuh.
bool needs_no_sort(const MoeProblem& problem) {
  const auto& [up, down] = problem.experts;
  // Packing on the fly, and the 8-bit tiers that a lone expert may reach, read a sort's ends.
  const auto is_ready = [](const core::Matrix& w) {
    return w.storage == core::Storage::packed || !core::row_of(w.format).is_quantized();
  };
  return up.m() <= UnsortedPairs::kMostPairs && problem.x.rows <= UnsortedPairs::kMostTokens &&
         problem.choices.experts > 1 && up.has_output() && is_ready(up.w) &&
         (!up.gated || is_ready(up.up)) && is_ready(down.w);
}

/// Without a sort, each pair's expert has a row for every token.
core::MoeSteps unsorted_steps(const core::Backend& backend, MoeProblem problem, Buffer workspace) {
  auto& [up, down] = problem.experts;
  up.x.rows = down.x.rows = up.m() * problem.x.rows;
  return {backend, problem, workspace};
}

}  // namespace

std::size_t moe_workspace(const core::Backend& backend, const MoeProblem& problem) {
  return needs_no_sort(problem) ? unsorted_steps(backend, problem, {}).bytes
                                : core::MoeSteps(backend, problem, {}).bytes;
}

void run_moe(const core::Backend& backend, const MoeProblem& problem, const core::Call& call) {
  const Launcher launcher(call);
  const bool sorts = !needs_no_sort(problem);
  const core::MoeSteps steps = sorts ? core::MoeSteps(backend, problem, call.workspace)
                                     : unsorted_steps(backend, problem, call.workspace);
  core::BlockSteps experts(backend, steps.experts, steps.scratch);
  if (sorts) {
    dispatch(steps.dispatch, experts.up.w, launcher);
  } else {
    experts.up.x = problem.x;
  }
  run_block(experts, launcher, sorts ? nullptr : &steps.dispatch);
  combine(steps.combine, launcher);
}

}  // namespace nybl::hopper

#include "gfx950/plan.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/backend.h"
#include "gfx950/arguments.h"

namespace nybl::gfx950 {
namespace {

using core::ceil_div;

#define NYBL_ENTRY(m, n) {(m), (n)},
constexpr std::pair<int, int> kTiles[] = {NYBL_GFX950_TILES(NYBL_ENTRY)};
#undef NYBL_ENTRY

/// With the padding of packed panels, this keeps the workspace within its promised 64 MiB.
constexpr std::int64_t kMaxPartialSums = (24 << 20) / sizeof(float);

Plan plan_for(const Config& config, std::int64_t k) {
  const std::int64_t steps = std::max<std::int64_t>(ceil_div(k, kStepElements), 1);
  const std::int64_t slice_steps = ceil_div(steps, *config.split_k);
  return {*config.tile_m, *config.tile_n, ceil_div(steps, slice_steps), slice_steps};
}

/// In cycles. Only the MFMA's rate is known; the other figures are guesses that rank tiles sanely.
double estimate(const Plan& plan, const core::GemmProblem& problem) {
  constexpr int kComputeUnits = 256;
  constexpr double kProductsPerCycle = 8192;
  constexpr double kBytesPerCycle = 32;
  constexpr double kLaunchCycles = 5000;

  const double area = plan.tile_m * plan.tile_n;
  const double step = std::max(area * kStepElements / kProductsPerCycle,
                               (plan.tile_m + plan.tile_n) * kStepBytes / kBytesPerCycle);
  const double store = area * sizeof(float) / kBytesPerCycle;
  const std::int64_t workgroups =
      ceil_div(problem.m(), plan.tile_m) * ceil_div(problem.n(), plan.tile_n) * plan.slices;
  const double rounds = ceil_div(workgroups, kComputeUnits);
  return rounds * (plan.slice_steps * step + store) +
         (plan.slices > 1 ? kLaunchCycles + rounds * store : 0);
}

}  // namespace

std::vector<Config> configs(const core::GemmProblem& problem) {
  const std::int64_t sums = problem.m() * core::round_up(problem.n(), kQuad);
  std::vector<Config> result;
  for (const auto& [tile_m, tile_n] : kTiles) {
    for (const int split : {1, 2, 4, 8, 16}) {
      if (split > 1 && sums > kMaxPartialSums / split) break;
      result.push_back({tile_m, tile_n, kStepElements, split});
    }
  }
  return result;
}

Plan plan(const core::GemmProblem& problem) {
  // Every tile adds along K in the same order, so only a split chosen from M could change bits.
  Config wanted = problem.options.config;
  if (problem.options.batch_invariant && !wanted.split_k) wanted.split_k = 1;

  Plan best;
  double least = std::numeric_limits<double>::infinity();
  for (const Config& config : configs(problem)) {
    if (!core::agrees(wanted, config)) continue;
    const Plan candidate = plan_for(config, problem.k());
    if (const double cycles = estimate(candidate, problem); cycles < least) {
      best = candidate;
      least = cycles;
    }
  }
  return best;
}

}  // namespace nybl::gfx950

#include "gfx950/plan.h"

#include <algorithm>
#include <limits>
#include <span>
#include <utility>

#include "core/backend.h"
#include "gfx950/layout.h"

namespace nybl::gfx950 {
namespace {

using core::ceil_div;
using Tile = std::pair<int, int>;

#define NYBL_ENTRY(m, n) {(m), (n)},
constexpr Tile kFp4Tiles[] = {NYBL_GFX950_FP4_TILES(NYBL_ENTRY)};
constexpr Tile kFloatTiles[] = {NYBL_GFX950_FLOAT_TILES(NYBL_ENTRY)};
#undef NYBL_ENTRY

/// With the padding of packed panels, this keeps the workspace within its promised 64 MiB.
constexpr std::int64_t kMaxPartialSums = (24 << 20) / sizeof(float);

/// Up to here launches take much of a product's time, so none is spent on adding slices.
constexpr std::int64_t kFewRows = 32;

Plan plan_for(const Config& config, const core::GemmProblem& problem) {
  const std::int64_t steps = std::max<std::int64_t>(ceil_div(problem.k(), kStepElements), 1);
  const std::int64_t slice_steps = ceil_div(steps, *config.split_k);
  Plan plan{.config = config,
            .floats = extent_of(problem.x).is_float(),
            .slice_k = std::min(slice_steps * kStepElements, problem.k())};
  if (plan.waves().k == 1) plan.slices = ceil_div(steps, slice_steps);
  return plan;
}

/// In cycles. Only the MFMA's rates are known; the other figures are guesses that rank tiles
/// sanely.
double estimate(const Plan& plan, const core::GemmProblem& problem) {
  constexpr int kComputeUnits = 256;
  constexpr double kBytesPerCycle = 32;
  constexpr double kLeastStepCycles = 800;  // Memory's latency, shared by the steps in flight.
  constexpr double kLaunchCycles = 5000;
  const int terms = problem.x.format == core::Format::f16 ? 2 : 1;
  const double products_per_cycle = plan.floats ? 2048.0 / terms : 8192;
  const double x_rows = std::min<std::int64_t>(problem.m(), plan.tile_m());
  const double bytes_per_k = x_rows * (plan.floats ? 2 : 0.5) + plan.tile_n() * 0.5;

  const double area = plan.tile_m() * plan.tile_n();
  const double tile = plan.waves().k * static_cast<double>(plan.slice_k) *
                      std::max(area / products_per_cycle, bytes_per_k / kBytesPerCycle);
  const double store = plan.waves().k * area * sizeof(float) / kBytesPerCycle;
  const double steps = ceil_div(plan.slice_k, tile_k(plan.floats));
  const std::int64_t workgroups =
      ceil_div(problem.m(), plan.tile_m()) * ceil_div(problem.n(), plan.tile_n()) * plan.slices;
  const double rounds = ceil_div(workgroups, kComputeUnits);
  return std::max(rounds * tile, steps * kLeastStepCycles) + rounds * store +
         (plan.slices > 1 ? kLaunchCycles + rounds * store : 0);
}

}  // namespace

std::vector<Config> configs(const core::GemmProblem& problem) {
  const bool floats = extent_of(problem.x).is_float();
  const std::int64_t sums = problem.m() * core::round_up(problem.n(), kQuad);
  std::vector<Config> result;
  for (const auto& [m, n] : floats ? std::span<const Tile>(kFloatTiles) : kFp4Tiles) {
    if (const int waves = wave_grid(m, n, floats).k; waves > 1) {
      result.push_back({m, n, tile_k(floats), waves});
      continue;
    }
    for (const int split : {1, 2, 4, 8, 16}) {
      if (split > 1 && sums > kMaxPartialSums / split) break;
      result.push_back({m, n, tile_k(floats), split});
    }
  }
  return result;
}

Plan plan(const core::GemmProblem& problem) {
  // Every tile adds along K in the same order, so only a split chosen from M could change bits.
  const Config& wanted = problem.options.config;
  const auto splits_unasked = [&](const Plan& plan) {
    if (wanted.split_k) return false;
    if (problem.options.batch_invariant) return *plan.config.split_k > 1;
    return problem.m() <= kFewRows && plan.slices > 1;
  };

  // A plan that splits unasked is taken only if the config names a tile that always does.
  Plan best;
  std::pair least{true, std::numeric_limits<double>::infinity()};
  for (const Config& config : configs(problem)) {
    if (!core::agrees(wanted, config)) continue;
    const Plan candidate = plan_for(config, problem);
    if (const std::pair cost{splits_unasked(candidate), estimate(candidate, problem)};
        cost < least) {
      best = candidate;
      least = cost;
    }
  }
  return best;
}

}  // namespace nybl::gfx950

// Every way to run a GEMM: a tile, a cluster and a cut of K.
#pragma once

#include <vector>

#include "hopper/plan/plan.h"

namespace nybl::hopper {

/// An empty `split_k` leaves the cut to the planner.
const std::vector<Config>& configs(OperandKind kind, Family family);

bool offers(OperandKind kind, Family family, const Config& wanted);

/// `wanted`, but without a `tile_k` that names another tier's tile.
Config for_tier(OperandKind kind, Family family, Config wanted);

/// Whether a plan that agrees with `wanted` can gather the rows of x.
bool offers_gathering(OperandKind kind, const Config& wanted);

/// The likely plans among those that agree with `work.wanted`, each with its predicted time.
std::vector<Plan> candidates(const Workload& work);

}  // namespace nybl::hopper

#include "hopper/launch/kernels.h"

#include <algorithm>
#include <array>
#include <utility>

namespace nybl::hopper {
namespace {

template <OperandKind kKind>
const void* kernel_of(Family family, int tile_index) {
  if constexpr (serves(kKind, kLists)) {
    if (family == Family::list) return gemm_kernel<kKind, Family::list>(tile_index);
  }
  if constexpr (serves(kKind, kLayers)) {
    if (family == Family::gated) return gemm_kernel<kKind, Family::gated>(tile_index);
  }
  if (family != Family::linear) core::unknown_case();
  return gemm_kernel<kKind, Family::linear>(tile_index);
}

template <int... kKinds>
constexpr auto kernels_by_kind(std::integer_sequence<int, kKinds...>) {
  return std::array{&kernel_of<static_cast<OperandKind>(kKinds)>...};
}

constexpr auto kKernels = kernels_by_kind(std::make_integer_sequence<int, kOperandKindCount>{});

/// The most splits that stream-K gives any tile of a dense GEMM.
int stream_k_splits(const GemmParams& params, const Plan& plan, unsigned workers) {
  const TileGrid grid(params.m, params.n, plan.tile.tokens, plan.tile.features,
                      {params.log_cluster_m, params.log_cluster_n, 0});
  int most = 1;
  for (unsigned worker = 0; worker < workers; ++worker) {
    SplitSchedule schedule(grid.count(), params.k_blocks, plan.tile.k_blocks, plan.split, worker,
                           workers);
    for (KSplit split{}; schedule.next(split);) most = std::max(most, split.fixup.partials() + 1);
  }
  return most;
}

}  // namespace

GemmLaunch::GemmLaunch(Workload work, const Launcher& launcher)
    : launcher_(launcher), kind_(work.kind), family_(work.family) {
  work.memory_gbps = launcher.memory_gbps();
  if (choose(work)) return;
  work.allows_clusters = false;
  if (!choose(work)) throw Error("config: expected a cluster that fits the SMs of the stream");
}

bool GemmLaunch::choose(const Workload& work) {
  plan_ = hopper::plan(work);
  kernel_ = kKernels.at(static_cast<int>(kind_))(family_, plan_.tile_index);
  const bool in_cluster = plan_.split.in_cluster;
  const int cluster = in_cluster ? plan_.split.splits : plan_.cluster.m * plan_.cluster.n;
  // The workspace has a slot for each block, which a split within a cluster does not use.
  const int blocks =
      in_cluster ? plan_.blocks : std::min(plan_.blocks, kMaxSms * plan_.blocks_per_sm);
  const int clusters = std::max(blocks / cluster, 1);
  shape_ = {static_cast<unsigned>(clusters * cluster), static_cast<unsigned>(plan_.tile.threads),
            plan_.shared_bytes, cluster};
  if (cluster == 1) return true;
  const int resident = launcher_.resident_clusters(kernel_, shape_);
  if (!in_cluster) shape_.blocks = std::min(clusters, resident) * cluster;
  return resident > 0;
}

void GemmLaunch::launch(GemmParams& params) const {
  params.log_cluster_m = plan_.cluster.m / 2;
  params.log_cluster_n = plan_.cluster.n / 2;
  params.split = plan_.split;
  params.streams_weights = plan_.streams_weights;
  params.stages = plan_.stages;
  params.stage_tokens = plan_.stage_tokens;
  params.staging_bytes = plan_.staging_bytes;
  if (plan_.split.in_cluster) {
    params.finished_tokens =
        core::round_up(core::ceil_div(plan_.share(params.m), plan_.split.splits), 8);
  }
  launcher_.launch({"gemm", params.gate.is_conditional()}, kernel_, shape_, &params);
  if (launcher_.dry_run() != nullptr) describe(params, launcher_.dry_run()->back());
}

void GemmLaunch::describe(const GemmParams& params, Step& step) const {
  const SplitPolicy& split = plan_.split;
  int splits = std::max(split.splits, split.stream_k_splits);
  if (split.stream_k_splits > 1 && params.groups == 1) {
    splits = stream_k_splits(params, plan_, shape_.blocks / shape_.cluster);
  }
  step.tier = traits_of(kind_).tier;
  step.reduction = splits == 1                ? ""
                   : split.in_cluster         ? "cluster"
                   : plan_.tile.tags_partials ? "tagged"
                                              : "flagged";
  step.claims_tiles = split.claims;
  step.has_head_start = params.takes_head_start;
  step.config = {plan_.tile.tokens, plan_.tile.features,
                 plan_.tile.k_blocks * k_block_elements(kind_), splits, plan_.cluster};
  if (family_ == Family::list) step.config.tensormap_update = params.list.update;
}

}  // namespace nybl::hopper

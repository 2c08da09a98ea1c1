#include "hopper/plan/candidates.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "core/backend.h"
#include "hopper/plan/estimate.h"
#include "hopper/plan/pipeline_size.h"

namespace nybl::hopper {
namespace {

/// Calls `visit(tile index, config)` for every tile and cluster, with the other fields left empty.
template <class Visit>
void for_each_shape(OperandKind kind, Family family, Visit visit) {
  for (int index = 0; index < kTileCount; ++index) {
    const TileLayout tile = tile_layout(kind, family, index);
    if (!tile.exists) continue;
    for (const Cluster cluster : {Cluster{1, 1}, Cluster{1, 2}, Cluster{2, 1}, Cluster{2, 2}}) {
      if (!tile.has_clusters && cluster != Cluster{}) continue;
      visit(index, tile,
            Config{.tile_m = tile.tokens,
                   .tile_n = tile.features,
                   .tile_k = tile.k_blocks * k_block_elements(kind),
                   .cluster = cluster});
    }
  }
}

/// Multicast needs TMA, which cannot gather.
bool gathers(const TileLayout& tile, const Config& shape) {
  return tile.gathers && shape.cluster == Cluster{};
}

/// What `for_each_shape` gives of it.
Config shape_of(Config config) {
  config.split_k.reset();
  config.tensormap_update.reset();
  return config;
}

/// Whether the tile would copy without TMA what others load by TMA. A few tokens do not matter.
bool copies_needlessly(const Workload& work, const TileLayout& tile) {
  const bool copies_x =
      !tile.loads_transposed_x() && tile.tokens > kSlabRows && !work.wanted.tile_m;
  const bool copies_w = !tile.loads_transposed_w() && !work.wanted.tile_n;
  return work.has_transposed_operand && (copies_x || copies_w);
}

/// Calls `visit` with each cut of K that suits the workload.
template <class Visit>
void for_each_split(const Workload& work, const Estimate& estimate, const TileLayout& tile,
                    Visit visit) {
  constexpr int kMaxKBlocks = 1 << 22;  // Keeps the schedule's arithmetic within 32 bits.
  const bool claims = work.may_claim && tile.claims && estimate.fits_claims();
  if (work.wanted.split_k || work.batch_invariant || !tile.splits_k || work.k_blocks == 0 ||
      work.k_blocks > kMaxKBlocks) {
    const int splits = work.wanted.split_k.value_or(1);
    visit({.splits = splits, .claims = claims && splits == 1});
    if (splits > 1 && estimate.fits_clusters(splits)) visit({.splits = splits, .in_cluster = true});
  } else if (work.groups > 1) {
    visit(estimate.split_for_any_routing());
    for (const int splits : {1, 2, 4}) {
      if (splits == 1 || estimate.fits_workers(splits)) visit({.splits = splits, .claims = claims});
    }
  } else {
    double previous = 0;
    for (const int splits : {1, 2, 3, 4, 6, 8, kMaxStreamKSplits}) {
      const SplitPolicy split{.stream_k_splits = splits,
                              .stream_k_tiles = std::numeric_limits<int>::max()};
      // Once the SMs are full, a higher limit changes nothing.
      const double cycles = estimate.cycles(split);
      if (cycles != previous) visit(split);
      previous = cycles;
    }
    const auto step = static_cast<std::int8_t>(tile.k_blocks);
    for (int splits = 2; splits <= kMaxClusterSplits && estimate.fits_clusters(splits); ++splits) {
      visit({.splits = splits, .step = step, .in_cluster = true});
    }
  }
}

/// `plan` has only its tile and its cluster.
void add_plans(const Workload& work, Plan plan, std::vector<Plan>& plans) {
  for (const auto& [blocks_per_sm, leaves_room] : {std::pair{1, true}, {2, false}, {1, false}}) {
    const bool halves_sm = leaves_room || blocks_per_sm == 2;
    if (halves_sm && plan.tile.blocks_per_sm == 1) continue;
    // One dense wave of unpacked weights measures a quarter slower on halves of SMs.
    if (halves_sm && work.kind == OperandKind::mxfp4_plain && work.groups == 1) continue;
    if (blocks_per_sm == 2 && plan.cluster != Cluster{}) continue;
    plan.blocks_per_sm = blocks_per_sm;
    plan.leaves_room = leaves_room;
    size_pipeline(work, plan);
    const Estimate estimate(work, plan);
    for_each_split(work, estimate, plan.tile, [&](const SplitPolicy& split) {
      if (split.in_cluster && !pipeline_holds_accumulators(plan)) return;
      Plan& added = plans.emplace_back(plan);
      added.split = split;
      added.blocks = estimate.busy_blocks(split);
      added.cycles = estimate.cycles(split);
      choose_caching(work, added);
    });
  }
}

std::vector<Config> enumerate_configs(OperandKind kind, Family family) {
  std::vector<Config> all;
  for_each_shape(kind, family, [&](int, const TileLayout& tile, Config config) {
    if (family == Family::list) {
      config.split_k = 1;
      for (const auto update : {TensormapUpdate::smem, TensormapUpdate::gmem}) {
        config.tensormap_update = update;
        all.push_back(config);
      }
      return;
    }
    all.push_back(config);
    for (const int splits : {1, 2, 4, 8}) {
      config.split_k = splits;
      if (splits == 1 || tile.splits_k) all.push_back(config);
    }
  });
  return all;
}

}  // namespace

const std::vector<Config>& configs(OperandKind kind, Family family) {
  // Listing takes several microseconds, and a tuned call asks many times.
  static const auto lists = [] {
    std::array<std::array<std::vector<Config>, kFamilyCount>, kOperandKindCount> all;
    for (int i = 0; i < kOperandKindCount; ++i) {
      for (int j = 0; j < kFamilyCount; ++j) {
        all[i][j] = enumerate_configs(static_cast<OperandKind>(i), static_cast<Family>(j));
      }
    }
    return all;
  }();
  return lists[static_cast<int>(kind)][static_cast<int>(family)];
}

bool offers(OperandKind kind, Family family, const Config& wanted) {
  return wanted == Config{} || core::is_offered(wanted, configs(kind, family));
}

Config for_tier(OperandKind kind, Family family, Config wanted) {
  if (!offers(kind, family, wanted)) wanted.tile_k.reset();
  return wanted;
}

bool offers_gathering(OperandKind kind, const Config& wanted) {
  static const auto gathering = [] {
    std::array<std::vector<Config>, kOperandKindCount> all;
    for (int i = 0; i < kOperandKindCount; ++i) {
      for_each_shape(static_cast<OperandKind>(i), Family::gated,
                     [&](int, const TileLayout& tile, const Config& config) {
                       if (gathers(tile, config)) all[i].push_back(config);
                     });
    }
    return all;
  }();
  return core::is_offered(shape_of(for_tier(kind, Family::gated, wanted)),
                          gathering[static_cast<int>(kind)]);
}

std::vector<Plan> candidates(const Workload& work) {
  const Config shape = shape_of(work.wanted);
  std::vector<Plan> plans;
  for_each_shape(
      work.kind, work.family, [&](int index, const TileLayout& tile, const Config& config) {
        const Cluster cluster = config.cluster.value_or(Cluster{});
        // These would multicast nothing. But an even number of tiles may fill a dense GEMM's waves.
        const bool loses = !multicasts_weights(work.kind) && cluster.m == 2 && work.groups > 1;
        const bool is_able = (!work.is_gathered || gathers(tile, config)) &&
                             (tile.splits_k || work.wanted.split_k.value_or(1) == 1);
        if (is_able && core::agrees(shape, config) &&
            (shape.cluster || (!loses && (work.allows_clusters || cluster == Cluster{}))) &&
            !copies_needlessly(work, tile)) {
          add_plans(work, {.tile_index = index, .tile = tile, .cluster = cluster}, plans);
        }
      });
  return plans;
}

}  // namespace nybl::hopper

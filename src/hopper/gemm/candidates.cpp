#include "hopper/gemm/candidates.h"

#include <algorithm>
#include <array>
#include <limits>

#include "core/backend.h"
#include "hopper/gemm/estimate.h"
#include "hopper/gemm/ring_size.h"

namespace nybl::hopper {
namespace {

/// Calls `visit(tile index, config)` for every tile and cluster, with the other fields left empty.
template <class Visit>
void for_each_shape(Format format, Family family, Visit visit) {
  for (int index = 0; index < kTileCount; ++index) {
    const TileLayout tile = tile_layout(format, family, index);
    if (!tile.exists) continue;
    for (const Cluster cluster : {Cluster{1, 1}, Cluster{1, 2}, Cluster{2, 1}, Cluster{2, 2}}) {
      if (!tile.has_clusters && cluster != Cluster{}) continue;
      visit(index, tile,
            Config{.tile_m = tile.tokens,
                   .tile_n = tile.features,
                   .tile_k = tile.chunks * chunk_elements(format),
                   .cluster = cluster});
    }
  }
}

/// Whether the tile would copy by hand what others load by TMA. A few tokens do not matter.
bool copies_needlessly(const Workload& work, const TileLayout& tile) {
  const bool copies_x =
      !tile.loads_transposed_x() && tile.tokens > kSlabRows && !work.wanted.tile_m;
  const bool copies_w = !tile.loads_transposed_w() && !work.wanted.tile_n;
  return work.has_transposed_operand && (copies_x || copies_w);
}

/// Calls `visit` with each cut of K that suits the workload.
template <class Visit>
void for_each_split(const Workload& work, const Estimate& estimate, Visit visit) {
  constexpr int kMaxChunks = 1 << 22;  // Keeps the schedule's arithmetic within 32 bits.
  if (work.wanted.split_k || work.batch_invariant || work.family == Family::list ||
      work.chunks == 0 || work.chunks > kMaxChunks) {
    const int pieces = work.wanted.split_k.value_or(1);
    visit({.pieces = pieces});
    if (pieces > 1 && estimate.fits_clusters(pieces)) visit({.pieces = pieces, .in_cluster = true});
  } else if (work.groups > 1) {
    visit(estimate.split_for_any_routing());
  } else {
    for (const int pieces : {1, 2, 3, 4, 6, 8, kMaxTailPieces}) {
      visit({.tail_pieces = pieces, .tail_tiles = std::numeric_limits<int>::max()});
    }
    const auto step = static_cast<std::int8_t>(estimate.tile().chunks);
    for (int pieces = 2; pieces <= kMaxClusterPieces && estimate.fits_clusters(pieces); ++pieces) {
      visit({.pieces = pieces, .step = step, .in_cluster = true});
    }
  }
}

void add_plans(const Workload& work, int index, const TileLayout& tile, Cluster cluster,
               std::vector<Plan>& plans) {
  for (int blocks = 1; blocks <= (cluster == Cluster{} ? tile.blocks_per_sm : 1); ++blocks) {
    const Estimate estimate(work, tile, cluster, blocks);
    for_each_split(work, estimate, [&](const SplitPolicy& split) {
      Plan plan{.tile_index = index,
                .tile = tile,
                .cluster = cluster,
                .split = split,
                .blocks_per_sm = blocks,
                .blocks = estimate.busy_blocks(split),
                .cycles = estimate.cycles(split)};
      size_ring(work, plan);
      if (!split.in_cluster || ring_holds_sums(plan)) plans.push_back(plan);
    });
  }
}

std::vector<Config> enumerate_configs(Format format, Family family) {
  std::vector<Config> all;
  for_each_shape(format, family, [&](int, const TileLayout&, Config config) {
    if (family == Family::list) {
      config.split_k = 1;
      for (const auto update : {TensormapUpdate::smem, TensormapUpdate::gmem}) {
        config.tensormap_update = update;
        all.push_back(config);
      }
      return;
    }
    all.push_back(config);
    for (const int pieces : {1, 2, 4, 8}) {
      config.split_k = pieces;
      all.push_back(config);
    }
  });
  return all;
}

}  // namespace

const std::vector<Config>& configs(Format format, Family family) {
  // Listing takes several microseconds, and a tuned call asks many times.
  static const auto lists = [] {
    std::array<std::array<std::vector<Config>, kFamilyCount>, kFormatCount> all;
    for (int i = 0; i < kFormatCount; ++i) {
      for (int j = 0; j < kFamilyCount; ++j) {
        all[i][j] = enumerate_configs(static_cast<Format>(i), static_cast<Family>(j));
      }
    }
    return all;
  }();
  return lists[static_cast<int>(format)][static_cast<int>(family)];
}

bool offers(Format format, Family family, const Config& wanted) {
  return wanted == Config{} || core::is_offered(wanted, configs(format, family));
}

std::vector<Plan> candidates(const Workload& work) {
  Config shape = work.wanted;
  shape.split_k.reset();
  shape.tensormap_update.reset();
  std::vector<Plan> plans;
  for_each_shape(
      work.format, work.family, [&](int index, const TileLayout& tile, const Config& config) {
        const Cluster cluster = config.cluster.value_or(Cluster{});
        // Clusters of four leave SMs idle, and stacked blocks have no patches to share.
        const bool loses = cluster.m == 2 && (cluster.n == 2 || has_patches(work.format));
        if (core::agrees(shape, config) && (shape.cluster || !loses) &&
            !copies_needlessly(work, tile)) {
          add_plans(work, index, tile, cluster, plans);
        }
      });
  return plans;
}

}  // namespace nybl::hopper

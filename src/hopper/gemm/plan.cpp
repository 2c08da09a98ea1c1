#include "hopper/gemm/plan.h"

#include <algorithm>
#include <array>
#include <limits>

#include "core/backend.h"
#include "hopper/gemm/estimate.h"

namespace nybl::hopper {
namespace {

constexpr int kPrefetchBytes = 16 << 10;  // More would hold up the kernel before.
constexpr double kShortKernelCycles = 60000;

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

/// Of `best` and this tile's ways to fill the SMs and to cut K, keeps the fastest.
void consider(const Workload& work, int index, const TileLayout& tile, Cluster cluster,
              Plan& best) {
  for (int blocks = 1; blocks <= (cluster == Cluster{} ? tile.blocks_per_sm : 1); ++blocks) {
    const Estimate estimate(work, tile, cluster, blocks);
    const auto try_split = [&](const SplitPolicy& split) {
      const double cycles = estimate.cycles(split);
      if (cycles >= best.cycles) return;
      best = {.tile_index = index,
              .tile = tile,
              .cluster = cluster,
              .split = split,
              .blocks_per_sm = blocks,
              .cycles = cycles};
    };
    constexpr int kMaxChunks = 1 << 22;  // Keeps the schedule's arithmetic within 32 bits.
    if (work.wanted.split_k || work.batch_invariant || work.family == Family::list ||
        work.chunks == 0 || work.chunks > kMaxChunks) {
      try_split({.pieces = work.wanted.split_k.value_or(1)});
    } else if (work.groups > 1) {
      try_split(estimate.split_for_any_routing());
    } else {
      for (const int pieces : {1, 2, 3, 4, 8, kMaxTailPieces}) {
        try_split({.tail_pieces = pieces, .tail_tiles = std::numeric_limits<int>::max()});
      }
    }
  }
}

Plan search(const Workload& work) {
  Config shape = work.wanted;
  shape.split_k.reset();
  shape.tensormap_update.reset();
  Plan best{.cycles = std::numeric_limits<double>::infinity()};
  for_each_shape(
      work.format, work.family, [&](int index, const TileLayout& tile, const Config& config) {
        const Cluster cluster = config.cluster.value_or(Cluster{});
        // Clusters of four leave SMs idle, and stacked blocks have no patches to share.
        const bool loses = cluster.m == 2 && (cluster.n == 2 || has_patches(work.format));
        if (core::agrees(shape, config) && (shape.cluster || !loses))
          consider(work, index, tile, cluster, best);
      });

  const TileLayout& tile = best.tile;
  best.prefetch_chunks =
      std::max(kPrefetchBytes / (tile.consumers * tile.slabs * tile.slab_bytes), 1);
  // An early start hides the next launch. It measured slower for decoded weights, whose loads its
  // prefetch holds up, unless an expert layer's small kernels follow, and for undecoded groups,
  // which leave SMs idle for the next kernel to crowd.
  const bool gains = has_patches(work.format) == (work.groups > 1);
  best.starts_next_early = gains && best.cycles < kShortKernelCycles;
  // Weights that are read once should not push the activations and the code out of L2.
  const int few_rows = has_patches(work.format) ? 32 : 8;
  best.streams_weights =
      work.family != Family::list && work.tokens <= std::max(256, few_rows * work.groups);
  // Or the first SMs to come free would take two blocks each, and leave none for the last.
  const bool keeps_others_out = work.follows_large_blocks && best.blocks_per_sm == 1;
  best.shared_bytes = std::max(tile.shared_bytes, keeps_others_out ? kSmBytes / 2 : 0);
  return best;
}

}  // namespace

std::vector<Config> configs(Format format, Family family) {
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

bool offers(Format format, Family family, const Config& wanted) {
  return wanted == Config{} || std::ranges::any_of(configs(format, family), [&](const Config& c) {
           return core::agrees(wanted, c);
         });
}

Plan plan(const Workload& workload) {
  // A model asks for the same few plans over and over.
  constexpr std::size_t kRemembered = 16;
  thread_local std::array<std::pair<Workload, Plan>, kRemembered> recent;
  thread_local std::size_t oldest = 0;
  for (const auto& [known, answer] : recent) {
    if (known == workload) return answer;
  }
  auto& entry = recent[oldest++ % kRemembered];
  entry = {workload, search(workload)};
  return entry.second;
}

}  // namespace nybl::hopper

#include "hopper/gemm/plan.h"

#include <algorithm>
#include <array>
#include <limits>

#include "core/backend.h"
#include "hopper/gemm/estimate.h"

namespace nybl::hopper {
namespace {

constexpr int kHalfSm = kSmBytes / 2 - kReservedPerBlock;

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
              .blocks = estimate.busy_blocks(split),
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

/// A block's share of its SM's shared memory. A layer's two kernels share each SM, and one takes a
/// little over half, so that its blocks cannot crowd two to an SM: the second where the first
/// leaves SMs empty, and else the first.
int room_for(const Workload& work, const Plan& plan) {
  constexpr int kLarger = kHalfSm + (8 << 10);
  const TileLayout& tile = plan.tile;
  const int even = kSmBytes / tile.blocks_per_sm - kReservedPerBlock;
  const bool leaves_room = plan.blocks_per_sm < tile.blocks_per_sm;
  if (leaves_room && work.family == Family::gated) {
    return work.groups == 1 && plan.blocks >= 0.95 * work.sm_count ? kLarger : kHalfSm - 1;
  }
  if (work.gated_bytes == 0) return even;
  const int rest =
      (kSmBytes - kReservedPerBlock - work.gated_bytes) / plan.blocks_per_sm - kReservedPerBlock;
  if (leaves_room) return work.gated_bytes > kLarger ? kLarger : std::min(rest, kLarger);
  return rest >= tile.fixed_bytes + 4 * tile.stage_bytes ? std::min(even, rest) : even;
}

void size_ring(const Workload& work, Plan& plan) {
  const TileLayout& tile = plan.tile;
  const bool fits = tile.fits_stages && !work.is_ragged && !work.has_transposed_operand;
  plan.stage_tokens = fits ? core::round_up(plan.share(work.tokens), kTokenStep) : tile.tokens;
  const int stage_bytes = tile.stage_bytes_for(plan.stage_tokens);
  const int room = room_for(work, plan);
  plan.stages = std::min((room - tile.fixed_bytes) / stage_bytes, kMaxStages);
  plan.shared_bytes = tile.fixed_bytes + plan.stages * stage_bytes;
  if (work.gated_bytes > 0 && room > kHalfSm) {
    plan.shared_bytes = std::max(plan.shared_bytes, std::min(room, kSmBytes / 2));
  }
}

/// About what DRAM delivers between two kernels. More, or the same weights asked for by several
/// blocks, would hold up the kernel before.
int prefetch_chunks(const Workload& work, const Plan& plan) {
  constexpr double kAllBytes = 4.5e6, kMostBytes = 72e3;
  const TileLayout& tile = plan.tile;
  const auto readers = static_cast<double>(core::ceil_div(work.tokens, tile.tokens));
  const double bytes =
      work.groups > 1 ? kMostBytes / plan.blocks_per_sm : kAllBytes / (plan.blocks * readers);
  const int stage_bytes = tile.chunks * tile.consumers * tile.slabs * tile.slab_bytes;
  return tile.chunks * std::max(static_cast<int>(std::min(bytes, kMostBytes)) / stage_bytes, 1);
}

/// Whether the tile would copy by hand what others load by TMA. A few tokens do not matter.
bool copies_needlessly(const Workload& work, const TileLayout& tile) {
  const bool copies_x =
      !tile.loads_transposed_x() && tile.tokens > kSlabRows && !work.wanted.tile_m;
  const bool copies_w = !tile.loads_transposed_w() && !work.wanted.tile_n;
  return work.has_transposed_operand && (copies_x || copies_w);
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
        if (core::agrees(shape, config) && (shape.cluster || !loses) &&
            !copies_needlessly(work, tile)) {
          consider(work, index, tile, cluster, best);
        }
      });

  best.prefetch_chunks = prefetch_chunks(work, best);
  // Weights that are read once should not push the activations and the code out of L2.
  const int few_rows = has_patches(work.format) ? 32 : 8;
  best.streams_weights =
      work.family != Family::list && work.tokens <= std::max(256, few_rows * work.groups);
  size_ring(work, best);
  return best;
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

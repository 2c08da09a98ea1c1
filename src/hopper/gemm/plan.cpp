#include "hopper/gemm/plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/backend.h"

namespace nybl::hopper {
namespace {

// The card, in bytes a cycle and in cycles. The first is an H100's, and the rest are fitted.
constexpr double kDramRate = 1750;
constexpr double kL2Rate = 7000;
constexpr double kSmRate = 80;
constexpr double kStoreRate = 65;
constexpr double kShortestStage = 350;
constexpr double kDecodingStage = 170;  // Added to every stage that is decoded.
constexpr double kDecodingPatch = 135;
constexpr double kFoldingChunk = 240;
constexpr double kLoneConsumer = 1.8;  // Decoding by one warpgroup, over that by two.
constexpr double kOverlapLoss = 0.3;   // The share of the shorter of decoding and wgmma that shows.
constexpr double kTileCycles = 730;
constexpr double kHandoverCycles = 2400;
constexpr double kClusterCycles = 900;
constexpr double kLateStartCycles = 1500;  // Of a tile that cannot start beside the last kernel.
constexpr double kClusterSlowdown = 1.0;
constexpr double kSharedSmSlowdown = 1.5;  // Of a block beside another.
constexpr double kLimitLoss = 0.45;  // The share of the shorter of DRAM and SM time that shows.
constexpr int kMaxTailPieces = 16;
constexpr int kPrefetchBytes = 32 << 10;  // More would hold up the kernel before.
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

/// A cluster stays within a GPC, so clusters of four leave some SMs idle.
int resident_clusters(int sm_count, Cluster cluster) {
  const int size = cluster.m * cluster.n;
  return size == 4 ? sm_count * 10 / 44 : sm_count / size;
}

/// The cost of a tile and a cluster on one workload.
class Estimate {
 public:
  Estimate(const Workload& work, const TileLayout& tile, Cluster cluster)
      : work_(work),
        tile_(tile),
        cluster_(cluster),
        slabs_(tile.consumers * tile.slabs),
        workers_(
            std::max(resident_clusters(work.sm_count, cluster), work.wanted.split_k.value_or(1))) {
    if (work.groups == 1) {
      add_groups(1, static_cast<double>(work.tokens));
    } else {
      // Routers favour some experts: these are the quartiles of their loads over the mean.
      const double mean = static_cast<double>(work.tokens) / work.groups;
      for (const double share : {0.2, 0.55, 1.05, 2.2}) {
        const double busy = 1 - std::exp(-mean * share);
        add_groups(busy * work.groups / 4, mean * share / busy);
      }
    }
    // Decoding waits on latency, which a second block hides. It needs tiles enough to stay busy.
    if (work.format == Format::mxfp4 && tile.blocks_per_sm == 2 && cluster == Cluster{} &&
        tiles_ >= 1.5 * workers_) {
      blocks_per_sm_ = 2;
      workers_ *= 2;
      sm_cycles_ *= kSharedSmSlowdown;
    }
    if (cluster != Cluster{}) sm_cycles_ *= kClusterSlowdown;
  }

  int blocks_per_sm() const { return blocks_per_sm_; }

  SplitPolicy split() const {
    if (work_.wanted.split_k) return {.pieces = *work_.wanted.split_k};
    constexpr int kMaxChunks = 1 << 22;  // Keeps the schedule's arithmetic within 32 bits.
    if (work_.batch_invariant || work_.family == Family::list || work_.chunks == 0 ||
        work_.chunks > kMaxChunks) {
      return {};
    }
    const double tile_cycles = chunk_cycles() * work_.chunks;
    const double dram_cycles_per_tile = weight_bytes_ / tiles_ / kDramRate;
    const auto best_pieces = static_cast<int>(std::sqrt(tile_cycles / piece_cycles()));
    return {.tail_pieces = std::clamp(best_pieces, 1, kMaxTailPieces),
            // With this many tiles left DRAM is busy anyway.
            .tail_tiles = static_cast<int>(std::min(tile_cycles / dram_cycles_per_tile, 1e3)),
            .tail_cost = static_cast<int>((kHandoverCycles + 2 * piece_cycles()) /
                                          (chunk_cycles() * tile_.chunks))};
  }

  double cycles(const SplitPolicy& split) const {
    const auto tiles = static_cast<std::int64_t>(std::ceil(tiles_ - 1e-6));
    const int teams = workers_ / split.pieces;
    const auto left = static_cast<std::uint32_t>(tiles % teams);
    const double full_waves = std::floor(static_cast<double>(tiles) / teams);
    const auto [full, full_after] = wave_cycles(teams, split);
    const auto [last, last_after] = wave_cycles(left, split);
    const double busy = full_waves * (full + full_after) + last + last_after;
    const double streaming = weight_bytes_ / kDramRate + (left > 0 ? last_after : full_after);
    return std::max(busy, streaming) + kLimitLoss * std::min(busy, streaming) +
           (cluster_ != Cluster{} ? kClusterCycles : 0) +
           (tile_.blocks_per_sm == 1 ? kLateStartCycles : 0);
  }

 private:
  void add_groups(double count, double rows) {
    const double down = std::ceil(rows / (tile_.tokens * cluster_.m));
    const auto across =
        static_cast<double>(core::ceil_div(work_.features, tile_.features * cluster_.n));
    const double each = rows / (down * cluster_.m);
    const double width = each <= 16 ? 16 : std::ceil(each / tile_.width_step) * tile_.width_step;
    const double tiles = count * down * across;
    const double w_bytes = slabs_ * tile_.slab_bytes;
    const double x_bytes = std::max<double>(width, tile_.token_step) * kChunkBytes;
    tiles_ += tiles;
    widths_ += tiles * width;
    sm_cycles_ += tiles * std::max({multiply_cycles(width), (w_bytes + x_bytes) / kSmRate,
                                    kShortestStage / tile_.chunks});
    l2_bytes_ += tiles * (w_bytes * cluster_.n * (has_patches(work_.format) ? cluster_.m : 1) +
                          x_bytes * cluster_.m);
    weight_bytes_ += count * static_cast<double>(core::ceil_div(work_.features, kSlabRows)) *
                     tile_.matrices * tile_.slab_bytes * work_.chunks;
  }

  /// For one chunk. Narrow wgmmas wait on shared memory, or on decoding.
  double multiply_cycles(double width) const {
    const double tensor_cores = 2 * width;
    if (!has_patches(work_.format)) return slabs_ * std::max(tensor_cores, 72 + 1.15 * width);
    const double decoding = work_.format == Format::w4a8
                                ? kFoldingChunk
                                : kDecodingPatch * (tile_.consumers == 1 ? kLoneConsumer : 1);
    const double patch =
        std::max(tensor_cores, decoding) + kOverlapLoss * std::min(tensor_cores, decoding);
    return slabs_ * patch + kDecodingStage / tile_.chunks;
  }

  double chunk_cycles(double busy_workers) const {
    return std::max(sm_cycles_, l2_bytes_ * busy_workers / kL2Rate) / tiles_;
  }
  double chunk_cycles() const { return chunk_cycles(std::min<double>(workers_, tiles_)); }

  double sum_bytes() const { return widths_ / tiles_ * slabs_ * kSlabRows * sizeof(float); }
  double piece_cycles() const { return 100 + sum_bytes() / kSmRate; }

  /// The K loops of a wave of `tiles`, and what follows them.
  std::array<double, 2> wave_cycles(std::uint32_t tiles, const SplitPolicy& split) const {
    Piece first{};
    if (!PieceSchedule(tiles, work_.chunks, tile_.chunks, split, 0, workers_).next(first))
      return {};
    const double pieces = first.chunks > 0 ? static_cast<double>(work_.chunks) / first.chunks : 1;
    const double store = kTileCycles + sum_bytes() / tile_.matrices / kStoreRate;
    const double handover =
        first.helpers > 0 ? kHandoverCycles + (first.helpers + 1) * piece_cycles() : 0;
    return {first.chunks * chunk_cycles(tiles * pieces), store + handover};
  }

  const Workload& work_;
  const TileLayout& tile_;
  Cluster cluster_;
  int slabs_;
  int workers_;
  int blocks_per_sm_ = 1;
  double tiles_ = 0;
  double widths_ = 0;  ///< This and the next two are sums over the tiles, for one chunk.
  double sm_cycles_ = 0;
  double l2_bytes_ = 0;
  double weight_bytes_ = 0;
};

Plan search(const Workload& work) {
  Config shape = work.wanted;
  shape.split_k.reset();
  shape.tensormap_update.reset();
  Plan best{.cycles = std::numeric_limits<double>::infinity()};
  const auto consider = [&](int index, const TileLayout& tile, const Config& config) {
    const Cluster cluster = config.cluster.value_or(Cluster{});
    // Clusters of four leave SMs idle, and have won on no shape measured.
    if (!core::agrees(shape, config) || (cluster == Cluster{2, 2} && !shape.cluster)) return;
    const Estimate estimate(work, tile, cluster);
    const SplitPolicy split = estimate.split();
    const double cycles = estimate.cycles(split);
    if (cycles >= best.cycles) return;
    best = {.tile_index = index,
            .tile = tile,
            .cluster = cluster,
            .split = split,
            .blocks_per_sm = estimate.blocks_per_sm(),
            .cycles = cycles};
  };
  for_each_shape(work.format, work.family, consider);
  const TileLayout& tile = best.tile;
  best.prefetch_chunks = kPrefetchBytes / (tile.consumers * tile.slabs * tile.slab_bytes);
  best.starts_next_early = work.groups > 1 && best.cycles < kShortKernelCycles;
  // Weights that are read once should not push the activations and the code out of L2.
  best.streams_weights =
      work.family != Family::list && work.tokens <= std::max(256, 32 * work.groups);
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

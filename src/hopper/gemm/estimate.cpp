#include "hopper/gemm/estimate.h"

#include <algorithm>
#include <cmath>

namespace nybl::hopper {
namespace {

// Fitted to every tile's time on an H100, for 130 shapes. Rates are bytes a cycle, losses are the
// share that shows of the shorter of two things that overlap, and the rest are cycles.
constexpr double kDramRate = 2000;
constexpr double kL2Rate = 7430;
constexpr double kSmRate = 66.3;
constexpr double kHandoverRate = 27.3;
constexpr double kDramLoss = 0.321;
constexpr double kL2Loss = 0.103;
constexpr double kDecodingLoss = 0.505;
constexpr double kLatency = 1620;
constexpr double kSharedStage = 112;
constexpr double kSharedSlab = 131;
constexpr double kDecodingStage = 105;
constexpr double kDecodingPatch = 121;
constexpr double kFlaggedHandover = 1520;
constexpr double kTaggedHandover = 600;
constexpr double kHelperCycles = 433;
constexpr double kSecondPiece = 2860;
constexpr double kClusterStart = 1900;
constexpr double kLateStart = 2000;
constexpr double kLateExpertLayer = 3660;
// Factors.
constexpr double kLoneConsumer = 1.7;
constexpr double kSharedSmDecoding = 1.65;
constexpr double kSharedSm = 1.21;
constexpr double kRampStages = 2.84;

double overlap(double a, double b, double loss) { return std::max(a, b) + loss * std::min(a, b); }

/// A cluster stays within a GPC, so clusters of four leave some SMs idle.
int resident_clusters(int sm_count, Cluster cluster) {
  const int size = cluster.m * cluster.n;
  return size == 4 ? sm_count * 10 / 44 : sm_count / size;
}

}  // namespace

Estimate::Estimate(const Workload& work, const TileLayout& tile, Cluster cluster, int blocks_per_sm)
    : work_(work),
      tile_(tile),
      cluster_(cluster),
      blocks_per_sm_(blocks_per_sm),
      slabs_(tile.consumers * tile.slabs),
      workers_(std::max(resident_clusters(work.sm_count, cluster) * blocks_per_sm,
                        work.wanted.split_k.value_or(1))) {
  if (work.groups == 1) {
    add_groups(1, static_cast<double>(work.tokens));
    return;
  }
  // Routers favour some experts: these are the quartiles of their loads over the mean.
  const double mean = static_cast<double>(work.tokens) / work.groups;
  for (const double share : {0.2, 0.55, 1.05, 2.2}) {
    const double busy = 1 - std::exp(-mean * share);
    add_groups(busy * work.groups / 4, mean * share / busy);
  }
}

double Estimate::cycles(const SplitPolicy& split) const {
  const auto tiles = static_cast<std::int64_t>(std::ceil(tiles_ - 1e-6));
  const int teams = workers_ / split.pieces;
  const auto left = static_cast<std::uint32_t>(tiles % teams);
  const double full_waves = std::floor(static_cast<double>(tiles) / teams);
  const Wave full = wave(teams, split);
  const Wave last = wave(left, split);
  const double busy = full_waves * (full.loops + full.after) + last.loops + last.after;
  const double streaming = weight_bytes_ / kDramRate + (left > 0 ? last : full).after;
  const bool starts_late = tile_.blocks_per_sm == blocks_per_sm_;
  return overlap(busy, streaming, kDramLoss) + (cluster_ != Cluster{} ? kClusterStart : 0) +
         (starts_late ? (work_.groups > 1 ? kLateExpertLayer : kLateStart) : 0);
}

double Estimate::busy_share(const SplitPolicy& split) const {
  return std::min(tiles_ * split.pieces * split.tail_pieces / workers_, 1.0);
}

SplitPolicy Estimate::split_for_any_routing() const {
  const double chunk = chunk_cycles(std::min<double>(workers_, tiles_));
  const double tile = chunk * work_.chunks;
  const double each_helper = handover_cycles(2) - handover_cycles(1);
  return {
      .tail_pieces = std::clamp(static_cast<int>(std::sqrt(tile / each_helper)), 1, kMaxTailPieces),
      // With this many tiles left DRAM is busy anyway.
      .tail_tiles = static_cast<int>(std::min(tile * kDramRate * tiles_ / weight_bytes_, 1e3)),
      .tail_cost = static_cast<int>(handover_cycles(1) / (chunk * tile_.chunks))};
}

void Estimate::add_groups(double count, double rows) {
  const double down = std::ceil(rows / (tile_.tokens * cluster_.m));
  const auto across =
      static_cast<double>(core::ceil_div(work_.features, tile_.features * cluster_.n));
  const double each = rows / (down * cluster_.m);
  const double width = std::ceil(each / tile_.width_step) * tile_.width_step;
  const double tiles = count * down * across;
  const double w_bytes = slabs_ * tile_.slab_bytes;
  const double x_bytes = std::max<double>(width, tile_.token_step) * kChunkBytes;
  // One stage of the ring is always with the consumers.
  const double loading =
      std::max((w_bytes + x_bytes) / kSmRate, kLatency / ((tile_.stages - 1) * tile_.chunks));
  tiles_ += tiles;
  widths_ += tiles * width;
  sm_cycles_ += tiles * std::max(multiply_cycles(width), loading);
  l2_bytes_ += tiles * (w_bytes * cluster_.n * (has_patches(work_.format) ? cluster_.m : 1) +
                        x_bytes * cluster_.m);
  weight_bytes_ += count * static_cast<double>(core::ceil_div(work_.features, kSlabRows)) *
                   tile_.matrices * tile_.slab_bytes * work_.chunks;
}

/// For one chunk. Narrow wgmmas wait on shared memory, or on decoding.
double Estimate::multiply_cycles(double width) const {
  const double tensor_cores = 2 * width;
  if (!has_patches(work_.format)) {
    return slabs_ * std::max(tensor_cores, kSharedSlab + width) +
           kSharedStage / (tile_.chunks * tile_.consumers);
  }
  const double patches = static_cast<double>(tile_.slab_bytes) / kPatchBytes;
  const double decoding = patches * kDecodingPatch * (tile_.consumers == 1 ? kLoneConsumer : 1);
  return slabs_ * overlap(tensor_cores, decoding, kDecodingLoss) + kDecodingStage / tile_.chunks;
}

double Estimate::chunk_cycles(double busy_workers) const {
  double slowdown = 1;
  // Decoding waits on latency, which a second block on the SM hides.
  if (blocks_per_sm_ == 2) slowdown = has_patches(work_.format) ? kSharedSmDecoding : kSharedSm;
  return overlap(sm_cycles_ * slowdown, l2_bytes_ * busy_workers / kL2Rate, kL2Loss) / tiles_;
}

double Estimate::sum_bytes() const { return widths_ / tiles_ * slabs_ * kSlabRows * sizeof(float); }

double Estimate::handover_cycles(int helpers) const {
  return (tile_.tags_sums ? kTaggedHandover : kFlaggedHandover) + helpers * kHelperCycles +
         (helpers + 1) * sum_bytes() / (kHandoverRate * tile_.consumers);
}

Estimate::Wave Estimate::wave(std::uint32_t tiles, const SplitPolicy& split) const {
  Piece first{};
  if (!PieceSchedule(tiles, work_.chunks, tile_.chunks, split, 0, workers_).next(first)) return {};
  const double pieces = first.chunks > 0 ? static_cast<double>(work_.chunks) / first.chunks : 1;
  Wave result{(first.chunks + kRampStages * tile_.chunks) * chunk_cycles(tiles * pieces)};
  if (first.helpers > 0) result.after = handover_cycles(first.helpers);
  const bool straddles_tiles =
      first.helpers > 0 && (first.helpers + 1) * tiles > static_cast<unsigned>(workers_);
  if (straddles_tiles) result.loops += kSecondPiece;
  return result;
}

}  // namespace nybl::hopper

#include "hopper/gemm/estimate.h"

#include <algorithm>
#include <cmath>

namespace nybl::hopper {
namespace {

// Fitted to the times of all likely plans, for about 1,000 random shapes and the benchmark's models
// on an H100. Rates are bytes a cycle.
constexpr double kDramRate = 1910;
constexpr double kSmDramRate = 58;
constexpr double kL2Rate = 6080;
constexpr double kStaggeredL2Rate = 3460;
constexpr double kSharedRate = 137;
constexpr double kHandoverRate = 21.4;  ///< For each consumer.
constexpr double kTaggedRate = 11.1;
constexpr double kStoreRate = 36.6;
constexpr double kCachedBytes =
    3.63e7;  ///< With this much to read, half of all repeated reads miss L2.
// Cycles.
constexpr double kLatency = 1670;       ///< From freeing a stage to its being full again,
constexpr double kPatchLatency = 3160;  ///< and the same for packed weights.
constexpr double kSharedStage = 84.8;   ///< What a consumer's loop adds to each stage,
constexpr double kDecodingStage = 150;  ///< and the same where it decodes.
constexpr double kDecodingGap = 47;     ///< Of that, what the other consumer does not hide.
constexpr double kDecodingPatch = 106;  ///< Of the SM's issue slots,
constexpr double kConsumerPatch = 247;  ///< and of one consumer's time.
constexpr double kFlaggedHandover = 2380;
constexpr double kTaggedHandover = 563;
constexpr double kHelperCycles = 235;
constexpr double kNextTile = 2120;  ///< While a lone block schedules, DRAM idles.
constexpr double kSecondPiece = 1050;
constexpr double kClusterStart = 2150;
constexpr double kLateStart = 2940;
constexpr double kLateSecondBlock = 4370;
constexpr double kLateExpertLayer = 5460;
// Shares.
constexpr double kDramLoss = 0.175;  ///< See `overlap`.
constexpr double kDecodingLoss = 0.707;
constexpr double kRereadShare = 0.192;       ///< Of the repeated reads of staggered pieces,
constexpr double kGroupRereadShare = 0.271;  ///< and of those of a group's further tiles.
constexpr double kUnevenGroups =
    0.134;  ///< Of a wave, for which the widest tiles keep the others waiting.
constexpr double kUnevenPairs = 0.0839;  ///< See `streaming_cycles`.
constexpr double kHeldStages = 1.07;     ///< Those that are with the consumers.

/// Two things at once take the longer time, and up to `loss` more where they are about even.
double overlap(double a, double b, double loss) {
  const auto [shorter, longer] = std::minmax(a, b);
  return longer + loss * shorter * shorter / std::max(longer, 1.0);
}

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
  double busy = full_waves * (full.loops + full.after) + last.loops + last.after;
  if (work_.groups > 1) busy += kUnevenGroups * (full_waves > 0 ? full : last).loops;
  const double streaming =
      full_waves * full.streaming + last.streaming + (left > 0 ? last : full).after;
  return overlap(busy, streaming, kDramLoss) + start_cycles();
}

/// Blocks that find no room beside the kernel before cannot get ready while it ends.
double Estimate::start_cycles() const {
  const double cluster = cluster_ != Cluster{} ? kClusterStart : 0;
  if (blocks_per_sm_ < tile_.blocks_per_sm) return cluster;
  if (blocks_per_sm_ == 2) return kLateSecondBlock;
  return cluster + (work_.groups > 1 ? kLateExpertLayer : kLateStart);
}

bool Estimate::fits_clusters(int pieces) const {
  return tile_.splits_in_clusters && cluster_ == Cluster{} && work_.groups == 1 &&
         !work_.is_ragged && std::lround(tiles_) * pieces <= work_.sm_count * blocks_per_sm_;
}

int Estimate::busy_blocks(const SplitPolicy& split) const {
  if (split.in_cluster) return static_cast<int>(std::lround(tiles_)) * split.pieces;
  const int all = work_.sm_count * blocks_per_sm_;
  if (work_.groups > 1 || work_.family == Family::list || tiles_ >= workers_) return all;
  const auto tiles = static_cast<int>(std::lround(tiles_));
  Piece first{};
  PieceSchedule(tiles, work_.chunks, tile_.chunks, split, 0, workers_).next(first);
  return std::min(tiles * (first.helpers + 1) * cluster_.m * cluster_.n, all);
}

SplitPolicy Estimate::split_for_any_routing() const {
  const double chunk = chunk_cycles(std::min<double>(workers_, tiles_), kL2Rate);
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
  const double x_bytes = std::ceil(width / tile_.token_step) * tile_.token_step * kChunkBytes;
  tiles_ += tiles;
  widths_ += tiles * width;
  sm_cycles_ += tiles * sm_cycles(width, w_bytes + x_bytes);
  l2_bytes_ += tiles * (w_bytes * cluster_.n * (has_patches(work_.format) ? cluster_.m : 1) +
                        x_bytes * cluster_.m);
  const double reads = work_.groups > 1 ? 1 + kGroupRereadShare * (down - 1) : 1;
  weight_bytes_ += reads * count * static_cast<double>(core::ceil_div(work_.features, kSlabRows)) *
                   tile_.matrices * tile_.slab_bytes * work_.chunks;
}

/// For one chunk of a block, which loads `bytes`.
double Estimate::sm_cycles(double width, double bytes) const {
  const double tensor_cores = slabs_ * 2 * width;
  double shared_units;  // What the SM's blocks take turns at,
  double alone;         // and how long one takes by itself.
  double latency = kLatency;
  if (has_patches(work_.format)) {
    const double patches = static_cast<double>(tile_.slab_bytes) / kPatchBytes;
    shared_units = overlap(tensor_cores, slabs_ * patches * kDecodingPatch, kDecodingLoss) +
                   kDecodingGap / tile_.chunks;
    alone = tile_.slabs * (patches * kConsumerPatch + 2 * width * kDecodingLoss) +
            kDecodingStage / tile_.chunks;
    latency = kPatchLatency;
  } else {
    // Narrow wgmmas wait on shared memory, which the copies write as well.
    const double operand_bytes = slabs_ * (kSlabRows + width) * kChunkBytes;
    shared_units = std::max(tensor_cores, (operand_bytes + bytes) / kSharedRate);
    alone = shared_units / tile_.consumers + kSharedStage / tile_.chunks;
  }
  const double stages = tile_.fits_stages && work_.groups == 1
                            ? tile_.stages * tile_.stage_bytes / bytes
                            : tile_.stages;
  const double ring =
      latency / ((std::min<double>(stages, kMaxStages) - kHeldStages) * tile_.chunks);
  return std::max({blocks_per_sm_ * shared_units, alone, ring});
}

double Estimate::chunk_cycles(double busy_workers, double l2_rate) const {
  return std::max(sm_cycles_, l2_bytes_ * busy_workers / l2_rate) / tiles_;
}

double Estimate::sum_bytes() const { return widths_ / tiles_ * slabs_ * kSlabRows * sizeof(float); }

double Estimate::handover_cycles(int helpers) const {
  const double bytes = (helpers + 1) * sum_bytes();
  return tile_.tags_sums ? kTaggedHandover + bytes / kTaggedRate
                         : kFlaggedHandover + helpers * kHelperCycles +
                               bytes / (kHandoverRate * tile_.consumers);
}

double Estimate::streaming_cycles(double bytes, double blocks) const {
  const double sms = std::min<double>(blocks, work_.sm_count);
  // Just past half of the SMs it measures slow, likely as a few then share their TPC and lag.
  const double idle = 2 * (1 - sms / work_.sm_count);
  const double lag = idle < 1 && cluster_ == Cluster{} ? kUnevenPairs * idle : 0;
  return (1 + lag) * bytes / std::min(kDramRate, sms * kSmDramRate) +
         (work_.groups > 1 && blocks_per_sm_ == 1 ? kNextTile : 0);
}

Estimate::Wave Estimate::wave(std::uint32_t tiles, const SplitPolicy& split) const {
  Piece first{};
  if (!PieceSchedule(tiles, work_.chunks, tile_.chunks, split, 0, workers_).next(first)) return {};
  const double pieces = first.chunks > 0 ? static_cast<double>(work_.chunks) / first.chunks : 1;
  // Where pieces straddle tiles, neighbours are at different k, and no longer share their reads.
  const bool staggered =
      first.helpers > 0 && (first.helpers + 1) * tiles > static_cast<unsigned>(workers_);
  const double chunk = chunk_cycles(tiles * pieces, staggered ? kStaggeredL2Rate : kL2Rate);
  Wave result{first.chunks * chunk + sum_bytes() / kStoreRate};
  if (first.helpers > 0) result.after = handover_cycles(first.helpers);
  if (split.in_cluster) result.after = 3000 + sum_bytes() / 20;
  double dram_bytes = weight_bytes_ * tiles / tiles_;
  if (staggered) {
    result.loops += kSecondPiece;
    const double all_x = static_cast<double>(work_.tokens) * work_.chunks * kChunkBytes;
    const double distinct = (weight_bytes_ + all_x) * tiles / tiles_;
    const double read = l2_bytes_ * work_.chunks * tiles / tiles_;
    const double misses = distinct * distinct / (distinct * distinct + kCachedBytes * kCachedBytes);
    dram_bytes += std::max(read - distinct, 0.0) * misses * kRereadShare;
  }
  result.streaming = streaming_cycles(dram_bytes, tiles * pieces * cluster_.m * cluster_.n);
  return result;
}

}  // namespace nybl::hopper

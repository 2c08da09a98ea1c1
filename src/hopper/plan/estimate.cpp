#include "hopper/plan/estimate.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace nybl::hopper {
namespace {

// For an H100. They need not be exact, but the correction must be fitted again after a change.
// Bytes a cycle.
constexpr double kDramRate = 1900;
constexpr double kL2Rate = 6300;
constexpr double kStaggeredL2Rate = 3700;
constexpr double kSharedRate = 147;
constexpr double kFlaggedRate = 27;  ///< For each consumer.
constexpr double kTaggedRate = 26;
constexpr double kClusterRate = 15;
constexpr double kStoreRate = 42;
// Cycles.
constexpr double kLatency = 1700;        ///< From freeing a stage to its being full again,
constexpr double kPackedLatency = 3160;  ///< and the same for packed weights.
constexpr double kSharedStage = 35;      ///< What a consumer's loop adds to each stage,
constexpr double kDecodingStage = 115;   ///< and the same where it decodes.
constexpr double kDecodingGap = 56;      ///< Of that, what the other consumer does not hide.
constexpr double kDecodingTile = 100;    ///< Of the SM's issue slots,
constexpr double kConsumerTile = 240;    ///< and of one consumer's time.
constexpr double kFlaggedFixup = 2100;
constexpr double kTaggedFixup = 780;
constexpr double kEachPartial = 170;
constexpr double kEachTile = 850;
constexpr double kExchange = 1400;
constexpr double kSecondSplit = 1070;
constexpr double kLaunch = 1900;
constexpr double kGroupLaunch = 4700;
constexpr double kClusterStart = 1100;
constexpr double kLateStart = 1900;
constexpr double kLateSecondBlock = 2850;
constexpr double kLateLayer = 3100;
// Shares.
constexpr double kDramLoss = 0.28;  ///< See `overlap`.
constexpr double kDecodingLoss = 0.7;
constexpr double kGroupRereadShare = 0.14;  ///< Of the repeated reads of a group's further tiles.
constexpr double kUnevenGroups = 0.1;  ///< Of a wave, while the widest tiles keep the rest waiting.
constexpr double kHeldStages = 0.6;    ///< Those that are with the consumers.

/// Two things at once take the longer time, and up to `loss` more where they are about even.
double overlap(double a, double b, double loss) {
  const auto [shorter, longer] = std::minmax(a, b);
  return longer + loss * shorter * shorter / std::max(longer, 1.0);
}

}  // namespace

int resident_clusters(int sm_count, int size) {
  constexpr std::array<int, kMaxClusterSplits> kOn132Sms = {132, 66, 39, 30, 22, 17, 15, 15};
  return sm_count * kOn132Sms.at(size - 1) / 132;
}

Estimate::Estimate(const Workload& work, const Plan& plan)
    : work_(work),
      plan_(plan),
      tile_(plan.tile),
      cluster_(plan.cluster),
      slabs_(tile_.consumers * tile_.slabs),
      workers_(std::max(
          resident_clusters(work.sm_count, cluster_.m * cluster_.n) * plan.blocks_per_sm, 1)) {
  if (work.groups == 1) {
    add_groups(1, static_cast<double>(work.tokens));
    return;
  }
  // Routers favour some experts: these are the octiles of their loads over the mean.
  constexpr std::array kLoads = {0.17, 0.34, 0.5, 0.68, 0.9, 1.2, 1.61, 2.6};
  const double mean = static_cast<double>(work.tokens) / work.groups;
  for (const double load : kLoads) {
    const double busy = 1 - std::exp(-mean * load);
    add_groups(busy * work.groups / kLoads.size(), mean * load / busy);
  }
}

Traits Estimate::traits(const SplitPolicy& split) const {
  const Run all = run(split);
  const Wave& last = all.last;
  const double sms = work_.sm_count;
  const double across =
      static_cast<double>(core::ceil_div(work_.features, tile_.features * cluster_.n));
  const auto flag = [](bool is) { return is ? 1.0 : 0.0; };
  return {std::log(all.cycles),
          std::log(all.busy / std::max(all.streaming, 1.0)),
          std::log(l2_bytes_ * std::min<double>(workers_, tiles_ * last.splits) / sm_cycles_),
          last.after / all.cycles,
          last.loops / all.cycles,
          std::log1p(all.full_waves),
          last.blocks / sms,
          std::min(tiles_ * cluster_.m * cluster_.n / sms, 4.0),
          flag(2 * last.blocks > sms),
          std::log(last.splits),
          std::log1p(work_.k_blocks / last.splits),
          flag(last.is_staggered),
          flag(split.in_cluster),
          std::log(widths_ / tiles_),
          std::log(static_cast<double>(work_.tokens) / busy_groups_),
          std::log(tiles_ / across / busy_groups_),
          std::log(busy_groups_),
          flag(work_.groups > 1),
          flag(work_.k_blocks % 2 == 1),
          flag(is_packed(work_.kind)),
          flag(work_.family == Family::gated),
          static_cast<double>(work_.previous_bytes) / kSmBytes,
          std::log(tile_.tokens),
          std::log(tile_.features),
          std::log(tile_.k_blocks),
          std::log(plan_.stages),
          std::log(cluster_.m),
          std::log(cluster_.n),
          std::log(plan_.blocks_per_sm),
          flag(plan_.leaves_room)};
}

bool Estimate::fits_clusters(int splits) const {
  return tile_.splits_in_clusters && work_.allows_clusters && cluster_ == Cluster{} &&
         work_.groups == 1 && !work_.is_ragged &&
         std::lround(tiles_) <= resident_clusters(work_.sm_count, splits) * plan_.blocks_per_sm;
}

int Estimate::busy_blocks(const SplitPolicy& split) const {
  if (split.in_cluster) return static_cast<int>(std::lround(tiles_)) * split.splits;
  const int all = work_.sm_count * plan_.blocks_per_sm;
  if (work_.groups > 1 || work_.family == Family::list || tiles_ >= workers_) return all;
  const auto tiles = static_cast<int>(std::lround(tiles_));
  KSplit first{};
  SplitSchedule(tiles, work_.k_blocks, tile_.k_blocks, split, 0, workers_).next(first);
  return std::min(tiles * (first.fixup.partials() + 1) * cluster_.m * cluster_.n, all);
}

SplitPolicy Estimate::split_for_any_routing() const {
  const double k_block = k_block_cycles(std::min<double>(workers_, tiles_), kL2Rate);
  const double tile = k_block * work_.k_blocks;
  const double each_partial = fixup_cycles(2) - fixup_cycles(1);
  return {
      .stream_k_splits =
          std::clamp(static_cast<int>(std::sqrt(tile / each_partial)), 1, kMaxStreamKSplits),
      // With this many tiles left DRAM is busy anyway.
      .stream_k_tiles = static_cast<int>(std::min(tile * kDramRate * tiles_ / weight_bytes_, 1e3)),
      .stream_k_cost = static_cast<int>(fixup_cycles(1) / (k_block * tile_.k_blocks))};
}

void Estimate::add_groups(double count, double rows) {
  const double down = std::ceil(rows / (tile_.tokens * cluster_.m));
  const auto across =
      static_cast<double>(core::ceil_div(work_.features, tile_.features * cluster_.n));
  const double each = rows / (down * cluster_.m);
  const double width = std::ceil(each / tile_.width_step) * tile_.width_step;
  const double tiles = count * down * across;
  const double w_bytes = slabs_ * tile_.slab_bytes;
  const double x_bytes = std::ceil(width / tile_.token_step) * tile_.token_step * kKBlockBytes;
  tiles_ += tiles;
  busy_groups_ += count;
  widths_ += tiles * width;
  sm_cycles_ += tiles * sm_cycles(width, w_bytes + x_bytes);
  l2_bytes_ += tiles * (w_bytes * cluster_.n * (multicasts_weights(work_.kind) ? 1 : cluster_.m) +
                        x_bytes * cluster_.m * (work_.is_gathered ? cluster_.n : 1));
  const double reads = work_.groups > 1 ? 1 + kGroupRereadShare * (down - 1) : 1;
  weight_bytes_ += reads * count * static_cast<double>(core::ceil_div(work_.features, kSlabRows)) *
                   tile_.matrices * tile_.slab_bytes * work_.k_blocks;
}

/// For one k-block of a block, which loads `bytes`.
double Estimate::sm_cycles(double width, double bytes) const {
  const double tensor_cores = slabs_ * 2 * width;
  double shared_units;  // What the SM's blocks take turns at,
  double alone;         // and how long one takes by itself.
  double latency = kLatency;
  if (is_packed(work_.kind)) {
    const double packed_tiles = static_cast<double>(tile_.slab_bytes) / kPackedTileBytes;
    shared_units = overlap(tensor_cores, slabs_ * packed_tiles * kDecodingTile, kDecodingLoss) +
                   kDecodingGap / tile_.k_blocks;
    alone = tile_.slabs * (packed_tiles * kConsumerTile + 2 * width * kDecodingLoss) +
            kDecodingStage / tile_.k_blocks;
    latency = kPackedLatency;
  } else {
    // Narrow wgmmas wait on shared memory, which the copies write as well.
    const double operand_bytes = slabs_ * (kSlabRows + width) * kKBlockBytes;
    shared_units = std::max(tensor_cores, (operand_bytes + bytes) / kSharedRate);
    alone = shared_units / tile_.consumers + kSharedStage / tile_.k_blocks;
  }
  const double pipeline = latency / ((plan_.stages - kHeldStages) * tile_.k_blocks);
  return std::max({plan_.blocks_per_sm * shared_units, alone, pipeline});
}

double Estimate::k_block_cycles(double busy_workers, double l2_rate) const {
  return std::max(sm_cycles_, l2_bytes_ * busy_workers / l2_rate) / tiles_;
}

double Estimate::accumulator_bytes() const {
  return widths_ / tiles_ * slabs_ * kSlabRows * sizeof(float);
}

double Estimate::fixup_cycles(int partials) const {
  const double bytes = (partials + 1) * accumulator_bytes();
  return tile_.tags_partials
             ? kTaggedFixup + bytes / kTaggedRate
             : kFlaggedFixup + partials * kEachPartial + bytes / (kFlaggedRate * tile_.consumers);
}

/// Blocks that find no room beside the kernel before cannot get ready while it ends.
double Estimate::start_cycles(const SplitPolicy& split) const {
  const double launch =
      (work_.groups > 1 ? kGroupLaunch : kLaunch) + (cluster_ != Cluster{} ? kClusterStart : 0);
  const bool is_layer = work_.family == Family::gated || work_.previous_bytes > 0;
  if (plan_.leaves_room || (!is_layer && 2 * busy_blocks(split) <= work_.sm_count)) return launch;
  return launch + (plan_.blocks_per_sm == 2 ? kLateSecondBlock
                   : is_layer               ? kLateLayer
                                            : kLateStart);
}

Estimate::Wave Estimate::wave(std::uint32_t tiles, const SplitPolicy& split) const {
  KSplit first{};
  if (!SplitSchedule(tiles, work_.k_blocks, tile_.k_blocks, split, 0, workers_).next(first))
    return {};
  const bool is_serial = split.splits > 1 && !split.in_cluster && !fits_workers(split.splits);
  const int k_blocks = is_serial ? work_.k_blocks : first.k_blocks;
  const int partials = is_serial ? 0 : first.fixup.partials();
  Wave wave;
  wave.splits = k_blocks > 0 ? static_cast<double>(work_.k_blocks) / k_blocks : 1;
  wave.blocks = tiles * wave.splits * cluster_.m * cluster_.n;
  // Where splits straddle tiles, neighbours are at different k, and no longer share their reads.
  wave.is_staggered = partials > 0 && (partials + 1) * tiles > static_cast<unsigned>(workers_);
  const double l2_rate = wave.is_staggered ? kStaggeredL2Rate : kL2Rate;
  wave.loops = k_blocks * k_block_cycles(tiles * wave.splits, l2_rate) + kEachTile +
               accumulator_bytes() / kStoreRate +
               (tile_.exchange != Exchange::none ? kExchange : 0) +
               (wave.is_staggered ? kSecondSplit : 0);
  if (partials > 0) wave.after = fixup_cycles(partials);
  if (is_serial) wave.after = (split.splits - 1) * fixup_cycles(1);
  if (split.in_cluster)
    wave.after = split.splits * kEachPartial + accumulator_bytes() / kClusterRate;
  wave.streaming = weight_bytes_ * tiles / tiles_ / kDramRate;
  return wave;
}

Estimate::Run Estimate::run(const SplitPolicy& split) const {
  const auto tiles = static_cast<std::int64_t>(std::max(std::ceil(tiles_ - 1e-6), 1.0));
  const std::int64_t earlier = (tiles - 1) / workers_;
  const Wave full = earlier > 0 ? wave(workers_, split) : Wave{};
  const Wave last = wave(static_cast<std::uint32_t>(tiles - earlier * workers_), split);
  const auto full_waves = static_cast<double>(earlier);
  double busy = full_waves * (full.loops + full.after) + last.loops + last.after;
  if (work_.groups > 1) busy += kUnevenGroups * std::max(full.loops, last.loops);
  const double streaming = full_waves * full.streaming + last.streaming + last.after;
  return {overlap(busy, streaming, kDramLoss) + start_cycles(split), busy, streaming, full_waves,
          last};
}

}  // namespace nybl::hopper

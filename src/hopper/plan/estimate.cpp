#include "hopper/plan/estimate.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace nybl::hopper {
namespace {

/// Routers favour some experts: these are the octiles of their loads over the mean.
constexpr std::array kLoads = {0.17, 0.34, 0.5, 0.68, 0.9, 1.2, 1.61, 2.6};

}  // namespace

double overlap(double a, double b, double loss) {
  const auto [shorter, longer] = std::minmax(a, b);
  return longer + loss * shorter * shorter / std::max(longer, 1.0);
}

double experts_in_use(double pairs, int experts) {
  double in_use = 0;
  for (const double load : kLoads) in_use += 1 - std::exp(-pairs / experts * load);
  return in_use * experts / kLoads.size();
}

int resident_clusters(int sm_count, int size) {
  constexpr std::array<int, kMaxClusterSplits> kOn132Sms = {132, 66, 39, 30, 22, 17, 15, 15};
  return sm_count * kOn132Sms.at(size - 1) / 132;
}

Estimate::Estimate(const Workload& work, const Plan& plan, const Card& card)
    : card_(card),
      work_(work),
      plan_(plan),
      tile_(plan.tile),
      cluster_(plan.cluster),
      slabs_(tile_.consumers * tile_.slabs),
      blocks_(cluster_.m * cluster_.n),
      workers_(std::max(resident_clusters(work.sm_count, blocks_) * plan.blocks_per_sm, 1)) {
  if (work.groups == 1) {
    add_groups(1, static_cast<double>(work.tokens));
    return;
  }
  const double mean = static_cast<double>(work.tokens) / work.groups;
  for (const double load : kLoads) {
    const double busy = 1 - std::exp(-mean * load);
    add_groups(busy * work.groups / kLoads.size(), mean * load / busy);
  }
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
  return std::min(tiles * (first.fixup.partials() + 1) * blocks_, all);
}

SplitPolicy Estimate::split_for_any_routing() const {
  const double busy = std::min<double>(workers_, tiles_);
  const double k_block = k_block_cycles(busy, card_.l2_rate, busy > work_.sm_count ? 1 : 0);
  const double tile = k_block * work_.k_blocks;
  const double each_partial = fixup_cycles(2) - fixup_cycles(1);
  const double enough_for_dram = tile * dram_rate() * tiles_ / dram_bytes_;
  // Workers drift apart, which a last wave's slack hides and its splits would wait for. Packed
  // tiles are dealt by their widths, and stay level.
  const double drift = is_packed(work_.kind) ? 0 : card_.drift * std::floor(tiles_ / workers_);
  const double nearly_full = workers_ * std::max(1 - drift, 2.0 / 3);
  return {.stream_k_splits =
              std::clamp(static_cast<int>(std::sqrt(tile / each_partial)), 1, kMaxStreamKSplits),
          .stream_k_tiles = static_cast<int>(std::min(enough_for_dram, nearly_full)),
          .stream_k_cost = static_cast<int>(fixup_cycles(1) / (k_block * tile_.k_blocks))};
}

void Estimate::add_groups(double count, double rows) {
  const double down = std::ceil(rows / (tile_.tokens * cluster_.m));
  const auto across =
      static_cast<double>(core::ceil_div(work_.features, tile_.features * cluster_.n));
  const double tiles = count * down * across;
  const double each = rows / (down * cluster_.m);
  const auto rounded = [&](int step) { return std::ceil(each / step) * step; };
  const double width = rounded(tile_.width_step);
  const double w_bytes = slabs_ * tile_.slab_bytes;
  const double x_bytes = (work_.is_gathered ? width : rounded(tile_.token_step)) * kKBlockBytes;
  const double l2_bytes = w_bytes * cluster_.n * (multicasts_weights(work_.kind) ? 1 : cluster_.m) +
                          x_bytes * cluster_.m * card_.x_traffic;
  // Tiles that all run at once wait for the same weights together.
  const double readers = work_.groups == 1 && tiles <= workers_ ? 1 : down;
  const std::array own{sm_cycles(width, 1, readers), sm_cycles(width, 2, readers)};
  tiles_ += tiles;
  widths_ += tiles * width;
  partial_widths_ += tiles * rounded(tile_.partial_step);
  sm_cycles_[0] += tiles * own[0];
  sm_cycles_[1] += tiles * own[1];
  slowest_ = std::max(slowest_, own.at(plan_.blocks_per_sm - 1));
  l2_bytes_ += tiles * l2_bytes;
  power_cycles_ +=
      tiles * (card_.wgmma_power * slabs_ * width + (w_bytes + x_bytes) / card_.stage_power_rate +
               l2_bytes / (blocks_ * card_.l2_power_rate));
  const auto all_slabs =
      static_cast<double>(core::ceil_div(work_.features, kSlabRows) * tile_.matrices);
  const double group_reread = work_.may_claim ? card_.group_reread : card_.dealt_reread;
  const double rereads =
      work_.groups > 1 ? group_reread * (down - 1) : card_.dense_reread * std::min(down - 1, 3.0);
  dram_bytes_ += (1 + rereads) * count * all_slabs * tile_.slab_bytes * work_.k_blocks;
}

double Estimate::decoding_cycles() const {
  switch (work_.kind) {
    case OperandKind::mxfp4:
    case OperandKind::mxfp4_f16:
    case OperandKind::mxfp4_plain:
      return card_.decode_mxfp4;
    case OperandKind::nvfp4:
      return card_.decode_nvfp4;
    case OperandKind::int4:
    case OperandKind::int4_f16:
      return card_.decode_int4;
    case OperandKind::w8a16:
      return card_.decode_fp8;
    case OperandKind::w4a8:
      return card_.fold_mxfp4;
    case OperandKind::w8a8:
      return card_.load_fp8;
    case OperandKind::bf16:
    case OperandKind::f16:
    case OperandKind::int8:
    case OperandKind::fp8:
      break;
  }
  return 0;
}

/// For one k-block of a block, with so many `blocks` on its SM and `readers` of its weights.
double Estimate::sm_cycles(double width, int blocks, double readers) const {
  const double wgmmas = card_.each_token * width;  // Of one slab.
  double shared_units = slabs_ * wgmmas;           // What the SM's blocks take turns at,
  double alone = tile_.slabs * wgmmas;             // and how long one takes by itself.
  double latency =
      card_.latency + (work_.groups > 1 ? card_.group_dram_latency : card_.dram_latency) / readers;
  if (is_packed(work_.kind)) {
    const bool rescales = work_.kind == OperandKind::w8a16 || work_.kind == OperandKind::w8a8;
    const double rescaling = card_.rescaling * wgmmas + card_.rescaling_stage / tile_.slabs;
    const double decoding = decoding_cycles() * (tile_.tokens > 64 ? 1 + card_.wide_decoding : 1) +
                            (rescales ? rescaling / tile_.k_blocks : 0);
    const double slowness = tile_.consumers == 1 ? 1 : card_.lone_consumer;
    const double stage = tile_.k_blocks == 1 ? card_.short_decoding_stage : card_.decoding_stage;
    shared_units = slabs_ * overlap(wgmmas, decoding, card_.decoding_loss);
    alone = std::max(tile_.slabs * decoding * slowness + stage / tile_.k_blocks, card_.wgmma_chain);
    latency = card_.packed_latency;
  }
  const double consuming = overlap(blocks * shared_units, alone, card_.issue_loss);
  const double producing = std::max(latency / plan_.stages, card_.producer_stage) / tile_.k_blocks;
  return overlap(consuming, producing, card_.latency_loss) +
         (work_.is_gathered ? card_.gathered_token * width : 0) +
         (blocks_ > 1 ? card_.multicast_stage / tile_.k_blocks : 0);
}

/// `sharing` runs from 0, where each block has an SM to itself, to 1, where two share one.
double Estimate::k_block_cycles(double busy_workers, double l2_rate, double sharing) const {
  const double own = std::lerp(sm_cycles_[0], sm_cycles_[1] * (1 + card_.second_block), sharing);
  const double from_dram =
      (1 + sharing) * dram_bytes_ / card_.sm_dram_rate / (std::max(work_.k_blocks, 1) * blocks_);
  const double from_l2 = l2_bytes_ * busy_workers / l2_rate;
  const double loaded = overlap(overlap(own, from_dram, card_.load_loss), from_l2, card_.load_loss);
  // The clock drops to keep within the power limit, so idle SMs let the others run faster.
  return std::max(loaded, power_cycles_ * busy_workers * blocks_ / work_.sm_count) / tiles_;
}

/// Of the clusters that fit at one block to an SM, how many `blocks` make.
double Estimate::fullness(double blocks, const SplitPolicy& split) const {
  const int size = split.in_cluster ? split.splits : blocks_;
  return blocks / (size * std::max(resident_clusters(work_.sm_count, size), 1));
}

/// Blocks of half an SM may land two to one while others idle, where those of the kernel before
/// have ended unevenly. That takes long K loops, or clusters that barely fit.
double Estimate::sharing(double full, bool is_staggered, const SplitPolicy& split) const {
  if (tile_.blocks_per_sm == 1 || 2 * (plan_.shared_bytes + kReservedPerBlock) > kSmBytes) return 0;
  if (full > 1) return 1;
  const double crowded = work_.groups > 1   ? card_.group_crowding * full * full
                         : split.in_cluster ? card_.cluster_crowding * std::pow(full, 6)
                                            : 0;
  if (work_.groups > 1 && (split.claims || work_.family != Family::gated)) return crowded;
  const double k_blocks = tiles_ * work_.k_blocks * blocks_ / busy_blocks(split);
  const double length = std::clamp(k_blocks / card_.crowding_k_blocks - 1, 0.0, 1.0);
  const bool is_uneven = is_staggered || tiles_ > workers_ || split.in_cluster;
  return crowded +
         (is_uneven ? card_.uneven_crowding : card_.even_crowding) * length * std::pow(full, 5);
}

/// Only the bytes that several workers read are slowed.
double Estimate::staggered_l2_rate() const {
  const double shared = std::max(1 - dram_bytes_ / (l2_bytes_ * work_.k_blocks + 1), 0.0);
  return 1 / std::lerp(1 / card_.l2_rate, 1 / card_.staggered_l2_rate, shared);
}

double Estimate::epilogue_cycles() const {
  return card_.each_tile + card_.each_accumulator * tile_.accumulators +
         sum_bytes(widths_) / card_.store_rate +
         (tile_.exchange == Exchange::between_consumers ? card_.consumer_exchange : 0);
}

double Estimate::sum_bytes(double widths) const {
  return widths / tiles_ * slabs_ * kSlabRows * sizeof(float);
}

/// Tagged sums need no fence, so nothing waits for them to leave.
double Estimate::leaving_cycles() const {
  if (tile_.tags_partials) return 0;
  return sum_bytes(partial_widths_) / (card_.leaving_rate * tile_.consumers);
}

double Estimate::fixup_cycles(int partials) const {
  const double rate = tile_.tags_partials ? card_.tagged_rate : card_.flagged_rate;
  return card_.fixup + leaving_cycles() + partials * sum_bytes(partial_widths_) / rate;
}

/// Blocks that find no room beside the kernel before cannot get ready while it ends.
double Estimate::late_cycles(double blocks, const SplitPolicy& split) const {
  if (plan_.leaves_room) return work_.is_in_layer() && blocks_ > 1 ? card_.layer_cluster : 0;
  if (!work_.is_in_layer() && 2 * fullness(blocks, split) <= plan_.blocks_per_sm) return 0;
  if (plan_.blocks_per_sm == 2) {
    // Two blocks leave no registers for a pass over x either: it is late too, and the GEMM again.
    const int delays = work_.follows_pass ? 3 : 1;
    return delays * (work_.groups > 1 ? card_.late_group_block : card_.late_second_block);
  }
  // Groups can find no tile until the kernel before has ended anyway.
  if (!work_.is_in_layer()) return work_.groups > 1 ? 0 : card_.late_start;
  return work_.family == Family::gated ? card_.late_first : card_.late_second;
}

double Estimate::start_cycles(const SplitPolicy& split) const {
  const int blocks = busy_blocks(split);
  const bool is_dense_layer = work_.groups == 1 && work_.is_in_layer();
  const bool is_down = is_dense_layer && work_.family != Family::gated;
  // A K loop is unrolled over a stage, and all of that code must be fetched. Without decoding that
  // shows only at the end of a dense layer.
  const int unrolled = is_packed(work_.kind) ? tile_.slabs * tile_.k_blocks
                       : is_down             ? tile_.k_blocks
                                             : 0;
  return blocks * (is_down ? card_.each_block_of_down : card_.each_block) +
         unrolled * (is_dense_layer ? card_.layer_code : card_.cold_code) +
         (blocks_ > 1 ? card_.cluster_start : 0) + late_cycles(blocks, split);
}

/// How much longer DRAM takes than its rate allows, with `busy` blocks for each SM.
double Estimate::dram_slowness(double busy, double full) const {
  // Unpacked rows lie apart, so a stage and the pipeline bound how much is read in one run.
  const double runs = card_.short_pipeline / (plan_.stages * tile_.k_blocks) +
                      (tile_.k_blocks == 1 ? card_.short_reads : 0);
  // SMs get equal shares, so those with two blocks end last.
  const double uneven = full > 1 ? card_.uneven_sms * std::max(2 / full - 1, 0.0) : 0;
  // Groups keep DRAM busy, and x competes with it: once in L2, and again on its way to each SM.
  const double x_share = widths_ / tiles_ / (slabs_ * kSlabRows) * (1 + 1.0 / cluster_.n) / 2;
  const double x_delay = work_.groups > 1 ? card_.x_beside_weights * std::min(x_share, 1.0) : 0;
  return (is_packed(work_.kind) ? 1 : 1 + runs + x_delay) *
         (1 + uneven + card_.idle_sms * std::max(1 - busy, 0.0) +
          (cluster_.m == 2 ? card_.shared_weights : 0));
}

Estimate::Wave Estimate::wave(std::uint32_t tiles, const SplitPolicy& split) const {
  KSplit first{};
  if (!SplitSchedule(tiles, work_.k_blocks, tile_.k_blocks, split, 0, workers_).next(first))
    return {};
  const bool is_serial = split.splits > 1 && !split.in_cluster && !fits_workers(split.splits);
  const int k_blocks = is_serial ? work_.k_blocks : first.k_blocks;
  const int partials = is_serial ? 0 : first.fixup.partials();
  const double splits = k_blocks > 0 ? static_cast<double>(work_.k_blocks) / k_blocks : 1;
  const double busy = tiles * splits;
  const double full = fullness(split.in_cluster ? tiles * split.splits : busy * blocks_, split);
  // Where splits straddle tiles, a worker has two, and neighbours no longer share their reads.
  const bool is_staggered =
      partials > 0 && (partials + 1) * tiles > static_cast<unsigned>(workers_);
  const double shared = sharing(full, is_staggered, split);
  const double k_block =
      k_block_cycles(busy, is_staggered ? staggered_l2_rate() : card_.l2_rate, shared);
  const int odd_k_blocks = is_packed(work_.kind) ? k_blocks % tile_.k_blocks : 0;

  Wave wave;
  wave.stage = k_block * tile_.k_blocks;
  wave.loops = k_blocks * k_block + odd_k_blocks * tile_.slabs * card_.odd_k_block +
               epilogue_cycles() * (1 + shared * card_.second_block);
  if (is_staggered) {
    const bool precedes_down =
        plan_.leaves_room && work_.groups == 1 && work_.family == Family::gated;
    wave.loops +=
        card_.second_split + leaving_cycles() + (precedes_down ? card_.staggered_first : 0);
  }
  if (partials > 0) wave.after = fixup_cycles(partials);
  if (is_serial) wave.after = (split.splits - 1) * fixup_cycles(1);
  if (split.in_cluster) {
    // A layer's second GEMM places its clusters while the first still runs.
    const double placing =
        (split.splits % 2 * card_.odd_cluster + full * card_.full_clusters) *
        (work_.previous_bytes > 0 && plan_.leaves_room ? card_.early_clusters : 1);
    wave.after =
        split.splits * card_.each_split + placing + sum_bytes(widths_) / card_.cluster_rate;
  }
  wave.streaming = dram_bytes_ * tiles / tiles_ / dram_rate() *
                   dram_slowness(busy * blocks_ / work_.sm_count, full);
  return wave;
}

double Estimate::cycles(const SplitPolicy& split) const {
  const auto tiles = static_cast<std::int64_t>(std::max(std::ceil(tiles_ - 1e-6), 1.0));
  const std::int64_t earlier = (tiles - 1) / workers_;
  const Wave full = earlier > 0 ? wave(workers_, split) : Wave{};
  const Wave last = wave(static_cast<std::uint32_t>(tiles - earlier * workers_), split);
  const auto full_waves = static_cast<double>(earlier);
  double busy = full_waves * (full.loops + full.after) + last.loops + last.after;
  double streaming = full_waves * full.streaming + last.streaming;
  if (work_.groups > 1) {
    const double longest = std::max(full.loops, last.loops);
    if (last.after == 0) {
      // Tiles of unequal widths blur the waves.
      const double waves = tiles_ / workers_ + (split.claims ? 0 : card_.dealt_tail);
      busy = std::lerp(busy, waves * longest, full_waves / (full_waves + card_.sharp_waves));
    }
    // The widest tile keeps the rest waiting, and under a fixed deal the workers drift apart.
    const double excess = slowest_ * tiles_ / sm_cycles_[plan_.blocks_per_sm - 1] - 1;
    const double drift = split.claims ? 0 : card_.drift * full_waves;
    busy += (excess * (split.claims ? card_.claimed_tail : 1) + drift) * longest;
    streaming += drift * full.streaming;
  }
  busy += work_.groups > 1 ? card_.group_first_stage : card_.first_stage;
  // DRAM idles at the end, and earlier waves cannot use all of the last one's slack.
  const double spare = std::min(std::max(last.loops - last.streaming, 0.0),
                                std::max(full.streaming - full.loops, 0.0) * full_waves);
  streaming +=
      last.stage + last.after + card_.last_store * epilogue_cycles() + card_.lone_tail * spare;
  const bool decodes_densely = work_.groups == 1 && is_packed(work_.kind);
  return overlap(busy, streaming, decodes_densely ? card_.packed_dram_loss : card_.dram_loss) +
         start_cycles(split);
}

}  // namespace nybl::hopper

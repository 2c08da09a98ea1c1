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
      workers_(std::max(
          resident_clusters(work.sm_count, cluster_.m * cluster_.n) * plan.blocks_per_sm, 1)) {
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
  return std::min(tiles * (first.fixup.partials() + 1) * cluster_.m * cluster_.n, all);
}

SplitPolicy Estimate::split_for_any_routing() const {
  const double k_block = k_block_cycles(std::min<double>(workers_, tiles_), card_.l2_rate);
  const double tile = k_block * work_.k_blocks;
  const double each_partial = fixup_cycles(2) - fixup_cycles(1);
  return {
      .stream_k_splits =
          std::clamp(static_cast<int>(std::sqrt(tile / each_partial)), 1, kMaxStreamKSplits),
      // With this many tiles left DRAM is busy anyway.
      .stream_k_tiles = static_cast<int>(std::min(tile * dram_rate() * tiles_ / dram_bytes_, 1e3)),
      .stream_k_cost = static_cast<int>(fixup_cycles(1) / (k_block * tile_.k_blocks))};
}

void Estimate::add_groups(double count, double rows) {
  const double down = std::ceil(rows / (tile_.tokens * cluster_.m));
  const auto across =
      static_cast<double>(core::ceil_div(work_.features, tile_.features * cluster_.n));
  const double each = rows / (down * cluster_.m);
  const double width = std::ceil(each / tile_.width_step) * tile_.width_step;
  const double tiles = count * down * across;
  const auto all_slabs =
      static_cast<double>(core::ceil_div(work_.features, kSlabRows) * tile_.matrices);
  const bool has_many_waves = work_.groups * down * across > 2 * workers_;
  // The last tile across may be short. That helps only where a worker has others too.
  const double slabs =
      has_many_waves && cluster_.n == 1 ? std::min<double>(all_slabs / across, slabs_) : slabs_;
  const double w_bytes = slabs * tile_.slab_bytes;
  const double x_bytes =
      (work_.is_gathered ? width : std::ceil(width / tile_.token_step) * tile_.token_step) *
      kKBlockBytes;
  tiles_ += tiles;
  widths_ += tiles * width;
  sm_cycles_[0] += tiles * sm_cycles(width, slabs, w_bytes + x_bytes, 1, down);
  sm_cycles_[1] += tiles * sm_cycles(width, slabs, w_bytes + x_bytes, plan_.blocks_per_sm, down);
  l2_bytes_ += tiles * (w_bytes * cluster_.n * (multicasts_weights(work_.kind) ? 1 : cluster_.m) +
                        x_bytes * cluster_.m * (work_.is_gathered ? cluster_.n : 1));
  double reads = 1 + (work_.groups > 1 ? card_.group_reread * (down - 1)
                                       : card_.dense_reread * std::min(down - 1, 3.0));
  if (!is_packed(work_.kind) && tile_.k_blocks == 1) reads *= 1 + card_.short_reads;
  if (plan_.stages <= 3 && tile_.consumers == 1) reads *= 1 + card_.short_pipeline;
  dram_bytes_ += reads * count * all_slabs * tile_.slab_bytes * work_.k_blocks;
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

/// For one k-block of a block, which loads `bytes`. Its weights have this many `readers`.
double Estimate::sm_cycles(double width, double slabs, double bytes, int blocks,
                           double readers) const {
  const double wgmmas = 2 * width;  // Of one slab.
  double shared_units;              // What the SM's blocks take turns at,
  double alone;                     // and how long one takes by itself.
  double latency = card_.latency + card_.dram_latency / readers;
  double multicast = card_.multicast_stage;
  if (is_packed(work_.kind)) {
    const bool rescales = work_.kind == OperandKind::w8a16 || work_.kind == OperandKind::w8a8;
    const double decoding =
        decoding_cycles() * (tile_.tokens > 64 ? 1 + card_.wide_decoding : 1) +
        (rescales
             ? (card_.rescaling * wgmmas + card_.rescaling_stage / tile_.slabs) / tile_.k_blocks
             : 0);
    const double slowness = tile_.consumers == 1 ? card_.only_consumer : card_.lone_consumer;
    shared_units = slabs * overlap(wgmmas, decoding, card_.decoding_loss);
    alone = tile_.slabs * (decoding * slowness + wgmmas * card_.lone_wgmma) +
            card_.decoding_stage / tile_.k_blocks;
    latency = card_.packed_latency;
    multicast = card_.packed_multicast_stage;
  } else {
    // Narrow wgmmas wait on shared memory, which the copies write as well.
    const double operand_bytes = slabs * (kSlabRows + width) * kKBlockBytes;
    shared_units = std::max(slabs * wgmmas, (operand_bytes + bytes) / card_.shared_rate);
    alone = shared_units / tile_.consumers;
  }
  shared_units = std::max(shared_units, bytes / card_.sm_load_rate);
  const double pipeline = latency / ((plan_.stages - card_.held_stages) * tile_.k_blocks);
  const double consuming = overlap(blocks * shared_units, alone, card_.issue_loss);
  const double least_stage = work_.is_gathered ? card_.gathering_stage : card_.producer_stage;
  const double producing = std::max(pipeline, least_stage / tile_.k_blocks);
  return overlap(consuming, producing, card_.latency_loss) +
         (cluster_ != Cluster{} ? multicast / tile_.k_blocks : 0);
}

double Estimate::k_block_cycles(double busy_workers, double l2_rate) const {
  const bool shares_sm = busy_workers > work_.sm_count;
  const double own = shares_sm ? sm_cycles_[1] * (1 + card_.second_block) : sm_cycles_[0];
  const double streaming = (shares_sm ? 2 : 1) * dram_bytes_ / card_.sm_dram_rate /
                           (std::max(work_.k_blocks, 1) * cluster_.m * cluster_.n);
  return overlap(std::max(own, streaming), l2_bytes_ * busy_workers / l2_rate, card_.l2_loss) /
         tiles_;
}

/// Only the bytes that several workers read are slowed.
double Estimate::staggered_l2_rate() const {
  const double shared = std::max(1 - dram_bytes_ / (l2_bytes_ * work_.k_blocks + 1), 0.0);
  return 1 / std::lerp(1 / card_.l2_rate, 1 / card_.staggered_l2_rate, shared);
}

double Estimate::epilogue_cycles() const {
  const bool ends_in_stage = is_packed(work_.kind) && work_.k_blocks % tile_.k_blocks != 0;
  return card_.each_tile +
         tile_.slabs * (card_.each_slab + (ends_in_stage ? card_.half_stage : 0)) +
         accumulator_bytes() / (tile_.stores_by_tma ? card_.tma_store_rate : card_.store_rate) +
         (tile_.exchange == Exchange::between_consumers ? card_.consumer_exchange : 0) +
         (tile_.exchange == Exchange::between_warps ? card_.warp_exchange : 0);
}

double Estimate::accumulator_bytes() const {
  return widths_ / tiles_ * slabs_ * kSlabRows * sizeof(float);
}

double Estimate::fixup_cycles(int partials) const {
  const double bytes = (partials + 1) * accumulator_bytes();
  return tile_.tags_partials ? card_.tagged_fixup + bytes / card_.tagged_rate
                             : card_.flagged_fixup + partials * card_.each_partial +
                                   bytes / (card_.flagged_rate * tile_.consumers);
}

/// Blocks that find no room beside the kernel before cannot get ready while it ends.
double Estimate::start_cycles(const SplitPolicy& split) const {
  const bool has_whole_sms = plan_.blocks_per_sm == 1 && !plan_.leaves_room;
  const double launch = (work_.groups > 1 ? card_.group_launch : card_.launch) +
                        (cluster_ != Cluster{} ? card_.cluster_start : 0) +
                        (split.in_cluster && has_whole_sms ? card_.late_cluster : 0);
  const bool is_layer = work_.family == Family::gated || work_.previous_bytes > 0;
  const bool fills_half = 2 * busy_blocks(split) <= work_.sm_count * plan_.blocks_per_sm;
  if (plan_.leaves_room && is_layer && cluster_ != Cluster{}) return launch + card_.layer_cluster;
  if (plan_.leaves_room || (!is_layer && fills_half)) return launch;
  // Two blocks leave no registers for a pass over x either: it is late too, and the GEMM again.
  const int delays = work_.follows_pass ? 3 : 1;
  if (plan_.blocks_per_sm == 2) return launch + delays * card_.late_second_block;
  if (!is_layer) return launch + card_.late_start;
  return launch + (work_.family == Family::gated ? card_.late_first : card_.late_second);
}

Estimate::Wave Estimate::wave(std::uint32_t tiles, const SplitPolicy& split) const {
  KSplit first{};
  if (!SplitSchedule(tiles, work_.k_blocks, tile_.k_blocks, split, 0, workers_).next(first))
    return {};
  const bool is_serial = split.splits > 1 && !split.in_cluster && !fits_workers(split.splits);
  const int k_blocks = is_serial ? work_.k_blocks : first.k_blocks;
  const int partials = is_serial ? 0 : first.fixup.partials();
  const double splits = k_blocks > 0 ? static_cast<double>(work_.k_blocks) / k_blocks : 1;
  // Where splits straddle tiles, neighbours are at different k, and no longer share their reads.
  const bool is_staggered =
      partials > 0 && (partials + 1) * tiles > static_cast<unsigned>(workers_);
  const double l2_rate = is_staggered ? staggered_l2_rate() : card_.l2_rate;
  Wave wave;
  wave.loops = k_blocks * k_block_cycles(tiles * splits, l2_rate) + epilogue_cycles() +
               (is_staggered ? card_.second_split : 0);
  if (partials > 0) wave.after = fixup_cycles(partials);
  if (is_serial) wave.after = (split.splits - 1) * fixup_cycles(1);
  if (const double busy = tiles * splits / work_.sm_count;
      work_.groups > 1 && (plan_.leaves_room || (plan_.blocks_per_sm == 2 && busy <= 1))) {
    wave.loops *= 1 + card_.group_crowding * std::pow(std::min(busy, 1.0), 2);
  }
  if (split.in_cluster) {
    // Blocks of half an SM then land two to one, while others idle.
    const double full =
        tiles / std::max<double>(resident_clusters(work_.sm_count, split.splits), 1);
    if (tile_.blocks_per_sm == 2 && (plan_.leaves_room || plan_.blocks_per_sm == 2)) {
      wave.loops *= 1 + card_.crowding * std::pow(std::min(full, 1.0), 4);
    }
    wave.after = card_.cluster_fixup + split.splits % 2 * card_.odd_cluster +
                 split.splits * card_.each_partial + accumulator_bytes() / card_.cluster_rate;
  }
  wave.streaming = dram_bytes_ * tiles / tiles_ / dram_rate();
  if (!is_packed(work_.kind) && work_.groups == 1 && partials == 0 && !split.in_cluster) {
    const double busy = static_cast<double>(tiles) * cluster_.m * cluster_.n / work_.sm_count;
    wave.streaming *= 1 + card_.idle_sms * std::max(1 - busy, 0.0);
  }
  return wave;
}

double Estimate::cycles(const SplitPolicy& split) const {
  const auto tiles = static_cast<std::int64_t>(std::max(std::ceil(tiles_ - 1e-6), 1.0));
  const std::int64_t earlier = (tiles - 1) / workers_;
  const Wave full = earlier > 0 ? wave(workers_, split) : Wave{};
  const Wave last = wave(static_cast<std::uint32_t>(tiles - earlier * workers_), split);
  const auto full_waves = static_cast<double>(earlier);
  double busy = full_waves * (full.loops + full.after) + last.loops + last.after;
  const double longest = std::max(full.loops, last.loops);
  if (split.claims) {
    const double tail = work_.is_gathered ? card_.hidden_tail : card_.claimed_tail;
    busy = (tiles_ / workers_ + tail) * longest;
  } else if (work_.groups > 1) {
    busy += (card_.uneven_groups + card_.drift * full_waves) * longest;
  }
  const double streaming = full_waves * full.streaming + last.streaming + last.after;
  const double spare = std::min(std::max(last.loops - last.streaming, 0.0),
                                std::max(full.streaming - full.loops, 0.0) * full_waves);
  return overlap(busy, streaming + card_.lone_tail * spare, card_.dram_loss) + start_cycles(split);
}

}  // namespace nybl::hopper

// What limits an H100, as the cost model sees it. `nybl_plan_score --calibrate` measures these from
// a sweep; see docs/hopper.md. They need not be exact: only the order of the plans matters.
#pragma once

namespace nybl::hopper {

/// By its clock and its bus. An H200 differs in this alone.
inline constexpr int kH100MemoryGbps = 3352;

struct Card {
  // Bytes a cycle.
  double dram_rate = 1800;  ///< At `kH100MemoryGbps`.
  double l2_rate = 8000;
  double staggered_l2_rate = 4140;  ///< Where neighbours are at different k.
  double sm_load_rate = 74.2;
  double shared_rate = 169;
  double store_rate = 37.3;      ///< Of an SM's sums, in FP32,
  double tma_store_rate = 61.8;  ///< and the same where TMA takes them away.
  double flagged_rate = 24.1;    ///< Of partial sums, for each consumer.
  double tagged_rate = 17.3;
  double cluster_rate = 32.9;

  // Cycles in a K loop.
  double latency = 1700;          ///< From freeing a stage to its being full again,
  double packed_latency = 3160;   ///< and the same for packed weights.
  double direct_stage = 12.5;     ///< What a consumer's loop adds to each stage,
  double decoding_stage = 86.4;   ///< and the same where it decodes.
  double decoding_gap = 19.1;     ///< Of that, what the other consumer does not hide.
  double multicast_stage = 5.26;  ///< For keeping a cluster in step.
  double producer_stage = 200;    ///< The least that its loop takes.
  double rescaling_stage = 66.7;  ///< Where FP8 sums change units, with no wgmma in flight.
  double gathered_row = 0.333;

  // Cycles of an SM's issue slots, for one k-block of a slab.
  double decode_mxfp4 = 100;
  double decode_nvfp4 = 104;
  double decode_int4 = 120;
  double decode_fp8 = 66.7;
  double fold_mxfp4 = 200;
  double load_fp8 = 60;

  // Cycles for a tile.
  double each_tile = 1010;
  double each_group_tile = 300;  ///< More, to find it among ragged groups.
  double consumer_exchange = 4260;
  double warp_exchange = 500;
  double flagged_fixup = 2250;
  double tagged_fixup = 712;
  double cluster_fixup = 231;
  double each_partial = 170;
  double second_split = 713;

  // Cycles for a launch.
  double launch = 1700;
  double group_launch = 3750;
  double cluster_start = 1230;
  double late_cluster = 1510;  ///< Of whole SMs, which must all come free in one GPC.
  double late_start = 2130;    ///< Where blocks find no room beside the kernel before.
  double late_second_block = 2190;
  double late_layer = 4010;

  // Shares.
  double lone_consumer = 2.4;  ///< How much longer one takes to decode than the SM's slots allow.
  double wide_decoding = 0.1;  ///< More, in tiles with no registers to decode 64 k at once.
  double dram_loss = 0.264;    ///< See `overlap`.
  double l2_loss = 0.0513;
  double decoding_loss = 0.935;
  double lone_wgmma = 0.66;      ///< Of its own wgmmas, what a decoding consumer waits for.
  double rescaling = 0.26;       ///< Of a k-block's wgmmas, for changing the units of FP8 sums.
  double short_reads = 0.0866;   ///< Of DRAM's rate, lost where a stage has 128 bytes of each row.
  double short_pipeline = 0.05;  ///< The same, for three stages.
  double guessed_split = 0.05;   ///< Of split-K among groups, which may have too many tiles for it.
  double crowding = 0.276;       ///< Of a cluster's loops, where nearly as many run as fit.
  double dense_reread = 0.219;   ///< Of the weights, for a second tile of tokens.
  double lone_tail = 0.114;      ///< Of a last wave's slack in DRAM, what earlier waves cannot use.
  double group_reread = 0.273;   ///< Of the repeated reads of a group's further tiles.
  double uneven_groups = 0.248;  ///< Of a wave, while the widest tiles keep the rest waiting.
  double held_stages = 0.297;    ///< Those that are with the consumers.
};

inline constexpr Card kH100{};

}  // namespace nybl::hopper

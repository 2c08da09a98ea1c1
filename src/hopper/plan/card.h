// What limits an H100, as the cost model sees it. `nybl_plan_score --calibrate` measures these from
// a sweep; see docs/hopper.md. They need not be exact: only the order of the plans matters.
#pragma once

namespace nybl::hopper {

struct Card {
  // Bytes a cycle.
  double dram_rate = 1750;
  double l2_rate = 6300;
  double staggered_l2_rate = 3700;  ///< Where neighbours are at different k.
  double shared_rate = 147;
  double store_rate = 42;      ///< Of an SM's sums, in FP32,
  double tma_store_rate = 60;  ///< and the same where TMA takes them away.
  double flagged_rate = 27;    ///< Of partial sums, for each consumer.
  double tagged_rate = 26;
  double cluster_rate = 15;

  // Cycles in a K loop.
  double latency = 1700;         ///< From freeing a stage to its being full again,
  double packed_latency = 3160;  ///< and the same for packed weights.
  double direct_stage = 35;      ///< What a consumer's loop adds to each stage,
  double decoding_stage = 115;   ///< and the same where it decodes.
  double decoding_gap = 56;      ///< Of that, what the other consumer does not hide.
  double multicast_stage = 20;   ///< For keeping a cluster in step.
  double gathered_row = 0.5;

  // Cycles of an SM's issue slots, for one k-block of a slab.
  double decode_mxfp4 = 100;
  double decode_nvfp4 = 110;
  double decode_int4 = 120;
  double decode_fp8 = 150;
  double fold_mxfp4 = 200;
  double load_fp8 = 60;

  // Cycles for a tile.
  double each_tile = 850;
  double exchange = 1400;
  double flagged_fixup = 2100;
  double tagged_fixup = 780;
  double cluster_fixup = 200;
  double each_partial = 170;
  double second_split = 1070;

  // Cycles for a launch.
  double launch = 1900;
  double group_launch = 4700;
  double cluster_start = 1100;
  double late_start = 1900;  ///< Where blocks find no room beside the kernel before.
  double late_second_block = 2850;
  double late_layer = 3100;

  // Shares.
  double lone_consumer = 2.4;  ///< How much longer one takes to decode than the SM's slots allow.
  double dram_loss = 0.28;     ///< See `overlap`.
  double l2_loss = 0.1;
  double decoding_loss = 0.7;
  double lone_wgmma = 0.7;     ///< Of its own wgmmas, what a decoding consumer waits for.
  double rescaling = 0.3;      ///< Of a k-block's wgmmas, for changing the units of FP8 sums.
  double group_reread = 0.14;  ///< Of the repeated reads of a group's further tiles.
  double uneven_groups = 0.1;  ///< Of a wave, while the widest tiles keep the rest waiting.
  double held_stages = 0.6;    ///< Those that are with the consumers.
};

inline constexpr Card kH100{};

}  // namespace nybl::hopper

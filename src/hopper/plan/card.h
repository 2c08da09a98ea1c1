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
  double staggered_l2_rate = 3340;  ///< Where neighbours are at different k.
  double sm_load_rate = 130;
  double sm_dram_rate = 59;  ///< Of that, what may come from DRAM.
  double shared_rate = 173;
  double store_rate = 123;       ///< Of an SM's sums, in FP32,
  double tma_store_rate = 72.8;  ///< and the same where TMA takes them away.
  double flagged_rate = 25.4;    ///< Of partial sums, for each consumer.
  double tagged_rate = 17.9;
  double cluster_rate = 21.7;

  // Cycles in a K loop.
  double latency = 1340;                 ///< From freeing a stage to its being full again,
  double dram_latency = 272;             ///< more where its weights come from DRAM,
  double packed_latency = 2970;          ///< and in all for packed weights.
  double direct_stage = 2.74;            ///< What a consumer's loop adds to each stage,
  double decoding_stage = 104;           ///< and the same where it decodes.
  double multicast_stage = 13.4;         ///< For keeping a cluster in step,
  double packed_multicast_stage = 26.2;  ///< and the same where it decodes.
  double producer_stage = 214;           ///< The least that its loop takes.
  double gathering_stage = 300;          ///< The same where it gathers x.
  double rescaling_stage = 42.7;         ///< Where FP8 sums change units, with no wgmma in flight.

  // Cycles of an SM's issue slots, for one k-block of a slab.
  double decode_mxfp4 = 83.3;
  double decode_nvfp4 = 87.4;
  double decode_int4 = 93.9;
  double decode_fp8 = 76.9;
  double fold_mxfp4 = 190;
  double load_fp8 = 61.9;

  // Cycles for a tile.
  double each_tile = 284;
  double each_slab = 529;   ///< Of a consumer.
  double half_stage = 275;  ///< For each slab, where decoding ends in the middle of a stage.
  double consumer_exchange = 4440;
  double warp_exchange = 594;
  double flagged_fixup = 2350;
  double tagged_fixup = 931;
  double cluster_fixup = 39.9;
  double odd_cluster = 240;  ///< More, since those pack badly into a GPC.
  double each_partial = 185;
  double second_split = 589;

  // Cycles for a launch.
  double launch = 2180;
  double group_launch = 4420;
  double cluster_start = 1440;
  double late_cluster = 1220;  ///< Of whole SMs, which must all come free in one GPC.
  double late_start = 1670;    ///< Where blocks find no room beside the kernel before.
  double late_second_block = 2510;
  double late_first = 6630;  ///< The same for a layer's two GEMMs.
  double late_second = 3240;

  // Shares.
  double lone_consumer = 2.59;   ///< How much longer one takes to decode than the SM's slots allow.
  double only_consumer = 1.76;   ///< The same where it is its block's only one.
  double second_block = 0.162;   ///< Of the loops, lost where two blocks share an SM.
  double wide_decoding = 0.138;  ///< More, in tiles with no registers to decode 64 k at once.
  double dram_loss = 0.212;      ///< See `overlap`.
  double l2_loss = 0.115;
  double issue_loss = 0.12;      ///< Between the time of one consumer and that of all.
  double latency_loss = 0.0318;  ///< Between that and the pipeline.
  double decoding_loss = 0.798;
  double lone_wgmma = 0.339;      ///< Of its own wgmmas, what a decoding consumer waits for.
  double rescaling = 0.291;       ///< Of a k-block's wgmmas, for changing the units of FP8 sums.
  double short_reads = 0.0834;    ///< Of DRAM's rate, lost where a stage has 128 bytes of each row.
  double short_pipeline = 0.103;  ///< The same, for three stages.
  double crowding = 0.474;        ///< Of a cluster's loops, where nearly as many run as fit.
  double group_crowding =
      0.224;  ///< The same for groups, whose blocks may pair up if they leave room.
  double dense_reread = 0.173;   ///< Of the weights, for a second tile of tokens.
  double lone_tail = 0.223;      ///< Of a last wave's slack in DRAM, what earlier waves cannot use.
  double group_reread = 0.224;   ///< Of the repeated reads of a group's further tiles.
  double uneven_groups = 0.206;  ///< Of a wave, while the widest tiles keep the rest waiting.
  double held_stages = 0.267;    ///< Those that are with the consumers.
};

inline constexpr Card kH100{};

}  // namespace nybl::hopper

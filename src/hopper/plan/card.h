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
  double staggered_l2_rate = 3380;  ///< Where neighbours are at different k.
  double sm_load_rate = 119;
  double sm_dram_rate = 59.5;  ///< Of that, what may come from DRAM.
  double shared_rate = 173;
  double store_rate = 251;       ///< Of an SM's sums, in FP32,
  double tma_store_rate = 91.7;  ///< and the same where TMA takes them away.
  double flagged_rate = 25.4;    ///< Of partial sums, for each consumer.
  double tagged_rate = 18.7;
  double cluster_rate = 22.4;

  // Cycles in a K loop.
  double latency = 1280;                 ///< From freeing a stage to its being full again,
  double dram_latency = 335;             ///< more where its weights come from DRAM,
  double packed_latency = 3000;          ///< and in all for packed weights.
  double decoding_stage = 120;           ///< What a decoding consumer's loop adds to each stage.
  double multicast_stage = 17;           ///< For keeping a cluster in step,
  double packed_multicast_stage = 23.6;  ///< and the same where it decodes.
  double producer_stage = 222;           ///< The least that its loop takes.
  double gathering_stage = 483;          ///< The same where it gathers x.
  double rescaling_stage = 36.4;         ///< Where FP8 sums change units, with no wgmma in flight.

  // Cycles of an SM's issue slots, for one k-block of a slab.
  double decode_mxfp4 = 81.9;
  double decode_nvfp4 = 87.4;
  double decode_int4 = 94.5;
  double decode_fp8 = 79.3;
  double fold_mxfp4 = 186;
  double load_fp8 = 51.2;

  // Cycles for a tile.
  double each_tile = 350;
  double each_slab = 457;   ///< Of a consumer.
  double half_stage = 326;  ///< For each slab, where decoding ends in the middle of a stage.
  double consumer_exchange = 4140;
  double warp_exchange = 141;
  double flagged_fixup = 2360;
  double tagged_fixup = 958;
  double cluster_fixup = 21.7;
  double odd_cluster = 422;  ///< More, since those pack badly into a GPC.
  double each_partial = 177;
  double second_split = 676;

  // Cycles for a launch.
  double launch = 2110;
  double group_launch = 4280;
  double cluster_start = 1460;
  double layer_cluster = 700;  ///< More, where a layer's kernels share the SMs.
  double late_cluster = 1330;  ///< Of whole SMs, which must all come free in one GPC.
  double late_start = 1770;    ///< Where blocks find no room beside the kernel before.
  double late_second_block = 2450;
  double late_first = 6880;  ///< The same for a layer's two GEMMs.
  double late_second = 2900;

  // Shares.
  double lone_consumer = 2.59;  ///< How much longer one takes to decode than the SM's slots allow.
  double only_consumer = 1.71;  ///< The same where it is its block's only one.
  double second_block = 0.174;  ///< Of the loops, lost where two blocks share an SM.
  double wide_decoding = 0.17;  ///< More, in tiles with no registers to decode 64 k at once.
  double dram_loss = 0.227;     ///< See `overlap`.
  double l2_loss = 0.122;
  double issue_loss = 0.125;     ///< Between the time of one consumer and that of all.
  double latency_loss = 0.0398;  ///< Between that and the pipeline.
  double decoding_loss = 0.793;
  double lone_wgmma = 0.153;    ///< Of its own wgmmas, what a decoding consumer waits for.
  double rescaling = 0.305;     ///< Of a k-block's wgmmas, for changing the units of FP8 sums.
  double short_reads = 0.0697;  ///< Of DRAM's rate, lost where a stage has 128 bytes of each row.
  double short_pipeline = 0.0893;  ///< The same, for three stages.
  double idle_sms = 0.2;   ///< The same, times the share of SMs that whole 16-bit tiles leave idle.
  double crowding = 0.44;  ///< Of a cluster's loops, where nearly as many run as fit.
  double group_crowding = 0.203;  ///< The same for groups, in blocks that leave room.
  double dense_reread = 0.155;    ///< Of the weights, for a second tile of tokens.
  double lone_tail = 0.143;      ///< Of a last wave's slack in DRAM, what earlier waves cannot use.
  double group_reread = 0.168;   ///< Of the repeated reads of a group's further tiles.
  double uneven_groups = 0.206;  ///< Of a wave, while the widest tiles keep the rest waiting.
  double drift = 0.033;          ///< More for each earlier wave, where tiles are dealt.
  double claimed_tail = 0.5;     ///< Of a wave, while the last claimed tiles keep the rest waiting,
  double hidden_tail = 0.25;     ///< and the same where the next GEMM has a head start.
  double held_stages = 0.248;    ///< Those that are with the consumers.
};

inline constexpr Card kH100{};

}  // namespace nybl::hopper

// What limits an H100, as the cost model sees it. `nybl_plan_score --calibrate` measures these from
// a sweep; see docs/hopper.md. They need not be exact: only the order of the plans matters.
#pragma once

namespace nybl::hopper {

/// By its clock and its bus. An H200 differs in this alone.
inline constexpr int kH100MemoryGbps = 3352;

struct Card {
  // The calibration holds these two, which show too little in the order of the plans.
  double dram_rate = 1800;   ///< Bytes a cycle, at `kH100MemoryGbps`.
  double wgmma_chain = 160;  ///< Cycles for a k-block's wgmmas from registers, one after another.

  // Bytes a cycle.
  double l2_rate = 13400;
  double staggered_l2_rate = 3800;  ///< Where neighbours are at different k.
  double sm_dram_rate = 82.8;       ///< Into one SM.
  double l2_power_rate = 89.5;      ///< What would take an SM's whole share of the power: from L2,
  double stage_power_rate = 150;    ///< and into its stages.
  double store_rate = 95.2;         ///< Of an SM's sums, in FP32.
  double leaving_rate = 22.5;       ///< Of flagged partial sums, for each consumer.
  double flagged_rate = 50.2;       ///< Of adding partial sums, in each of the three ways.
  double tagged_rate = 13.4;
  double cluster_rate = 21;

  // Cycles in a K loop.
  double latency = 1350;              ///< From freeing a stage to its being full again,
  double dram_latency = 344;          ///< more where its weights come from DRAM,
  double group_dram_latency = 1340;   ///< or that for groups, which keep DRAM busy,
  double packed_latency = 2560;       ///< and in all for packed weights.
  double decoding_stage = 144;        ///< What a decoding consumer's loop adds to each stage,
  double short_decoding_stage = 183;  ///< and to one of a single k-block.
  double multicast_stage = 14.7;      ///< For keeping a cluster in step.
  double producer_stage = 235;        ///< The least that its loop takes.
  double rescaling_stage = 29.8;      ///< Where FP8 sums change units, with no wgmma in flight.
  double each_token = 1.79;           ///< Of a slab's k-block, in the tensor cores,
  double wgmma_power = 0.547;         ///< and by the power limit.
  double gathered_token = 2.71;       ///< More, for a block's k-block.

  // Cycles of an SM's issue slots, for one k-block of a slab.
  double decode_mxfp4 = 91.3;
  double decode_nvfp4 = 95.7;
  double decode_int4 = 111;
  double decode_fp8 = 92.2;
  double fold_mxfp4 = 247;
  double load_fp8 = 71.2;

  // Cycles for a tile.
  double each_tile = 1340;
  double each_accumulator = 12.7;  ///< Of a thread, in use or not.
  double odd_k_block = 306;        ///< For each slab, where decoding ends within a stage.
  double consumer_exchange = 2980;
  double fixup = 1760;
  double second_split = 305;
  double staggered_first = 1770;  ///< More, in a dense layer's first GEMM that leaves room.
  double each_split = 202;        ///< Of a cluster that adds its own,
  double odd_cluster = 651;       ///< more where it packs badly into a GPC,
  double full_clusters = 791;     ///< and more where as many run as fit.

  // Cycles for a launch.
  double first_stage = 459;  ///< Until it is full, with DRAM already at work.
  double group_first_stage = 3860;
  double each_block = 1.74;
  double each_block_of_down = 8.93;  ///< In a dense layer.
  double cold_code = 118;            ///< For each packed tile in a consumer's stage,
  double layer_code = 551;           ///< and the same where a dense layer's two kernels alternate.
  double cluster_start = 1430;
  double layer_cluster = 1130;      ///< More, where a layer's kernels share the SMs.
  double late_start = 2050;         ///< Where blocks find no room beside the kernel before.
  double late_first = 3750;         ///< The same for a layer's first GEMM,
  double late_second = 2850;        ///< for its second,
  double late_second_block = 1890;  ///< for two blocks to an SM,
  double late_group_block = 656;    ///< and for those of groups.

  // Counts.
  double crowding_k_blocks = 54.5;  ///< A block's, from which the next kernel's begin to crowd.
  double sharp_waves = 1.43;        ///< After so many, groups' waves are half blurred.

  // Shares.
  double lone_consumer = 2.12;       ///< How much slower one of two decodes than the slots allow.
  double second_block = 0.194;       ///< Of the loops, lost where two blocks share an SM.
  double wide_decoding = 0.0828;     ///< More, in tiles with no registers to decode 64 k at once.
  double rescaling = 0.345;          ///< Of a k-block's wgmmas, for changing the units of FP8 sums.
  double x_traffic = 0.546;          ///< Of x, what counts against L2: many read it at once.
  double dram_loss = 0.171;          ///< See `overlap`.
  double packed_dram_loss = 0.0847;  ///< The same for dense packed weights.
  double load_loss = 0.485;          ///< Between an SM's work and its loads.
  double issue_loss = 0.255;         ///< Between the time of one consumer and that of all.
  double latency_loss = 0.107;       ///< Between that and the pipeline.
  double decoding_loss = 0.552;
  double even_crowding = 0.0575;    ///< Of sharing an SM, after long loops that end together,
  double uneven_crowding = 0.485;   ///< after those that do not,
  double cluster_crowding = 0.204;  ///< in as many clusters as fit,
  double group_crowding = 0.255;    ///< and in groups.
  double short_reads = 0.0313;    ///< Of DRAM's time, more where a stage has 128 bytes of each row,
  double short_pipeline = 0.424;  ///< over the pipeline's k-blocks,
  double x_beside_weights = 0.05;  ///< times the bytes of x over those of groups' weights,
  double idle_sms = 0.17;          ///< times the share of SMs that idle,
  double uneven_sms = 0.196;       ///< where few SMs have a second block,
  double shared_weights = 0.0666;  ///< and where a cluster's blocks have the same weights.
  double early_clusters = 0.703;  ///< Of placing clusters, what a layer's first GEMM does not hide.
  double dense_reread = 0.153;    ///< Of the weights, for a second tile of tokens.
  double group_reread = 0.302;    ///< The same for each further tile of a group.
  double dealt_reread = 0.4;      ///< More where those are dealt, and so drift apart.
  double last_store = 0.248;      ///< Of an epilogue, while DRAM idles.
  double lone_tail = 0.619;     ///< Of a last wave's slack in DRAM, what earlier waves cannot use.
  double dealt_tail = 0.436;    ///< Of a wave, for the last of blurred ones.
  double drift = 0.0825;        ///< Of each earlier wave, where tiles are dealt.
  double claimed_tail = 0.663;  ///< Of the widest tile's excess, what claims do not hide.
};

inline constexpr Card kH100{};

}  // namespace nybl::hopper

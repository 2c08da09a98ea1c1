// The table of tiles, from which the kernels, the planner and `configs` all follow.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "hopper/operands/kinds.h"

namespace nybl::hopper {

/// A scheduler and an epilogue.
enum class Family : std::uint8_t { linear, gated, list };
inline constexpr int kFamilyCount = static_cast<int>(Family::list) + 1;

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kSmBytes = 228 << 10;
inline constexpr int kReservedPerBlock = 1024;
inline constexpr int kMaxStages = 12;
/// Activations are loaded, and outputs stored, this many tokens at a time.
inline constexpr int kTokenStep = 32;
/// Of a thread, in a tile whose K may be cut: the workspace has room for so many partial sums.
inline constexpr int kMostSplitAccumulators = 128;

struct TileShape {
  int tokens;
  int features;
  int k_blocks;  ///< In a stage.
  unsigned uses;
  unsigned linear_only = 0;  ///< The sets that have it only without a gate.
};

/// Beside the sets of kinds.h.
inline constexpr unsigned kForLists = 1 << 16, kForExchange = 1 << 17, kGatedOnly = 1 << 18;
/// A lone consumer that decodes gets as many packed tiles in a stage without a gate as with one.
inline constexpr unsigned kDeepens = 1 << 19;

inline constexpr std::array kTileShapes{
    TileShape{16, 64, 1, kFor16Bit | kForDecoded},
    TileShape{16, 64, 2, kFor16Bit | kForMxfp4 | kDeepens, kForMxfp4},
    TileShape{16, 128, 2, kForDecoded, kForBytes},
    TileShape{32, 64, 2, kForBf16, kForBf16},
    TileShape{32, 128, 2, kForMxfp4 | kForPlain, kForMxfp4},
    TileShape{32, 256, 2, kForMxfp4},
    TileShape{64, 64, 1, kFor16Bit | kForDecoded | kForLists},
    TileShape{64, 64, 2, kFor16Bit},
    TileShape{64, 128, 2, kForMxfp4 | kForNibbles | kForBytes},
    TileShape{64, 256, 2, kForMxfp4 | kForNibbles},
    TileShape{128, 64, 1, kFor16Bit | kForLists, kFor16Bit},
    TileShape{128, 128, 1, kFor16Bit | kFor8Bit | kForBytes | kForBlockScaled | kForLists},
    TileShape{128, 128, 2, kForMxfp4 | kForNibbles | kForF16Nibbles},
    TileShape{128, 256, 1, kForBf16 | kFor8Bit | kForBytes | kForBlockScaled | kForLists},
    TileShape{128, 256, 2, kForMxfp4},
    TileShape{256, 128, 1,
              kFor16Bit | kForDecoded | kFor8Bit | kForBlockScaled | kForLargeGemms | kForLists},
    TileShape{256, 64, 1,
              kForExchange | kGatedOnly | kFor16Bit | kFor8Bit | kForMxfp4 | kForLargeGemms},
    TileShape{64, 32, 1, kFor16Bit | kGatedOnly},
    TileShape{160, 128, 2, kForMxfp4},
    TileShape{160, 128, 1, kForFolded | kGatedOnly},
};
inline constexpr int kTileCount = kTileShapes.size();

constexpr int tile_index(int tokens, int features) {
  const auto matches = [&](TileShape s) { return s.tokens == tokens && s.features == features; };
  return static_cast<int>(std::ranges::find_if(kTileShapes, matches) - kTileShapes.begin());
}

/// How the accumulators of gate and up meet, where no thread holds both; see exchange.cuh.
enum class Exchange : std::uint8_t { none, between_consumers, between_warps };

/// How a kernel spends its threads and its shared memory on a tile.
struct TileLayout {
  bool exists;
  int tokens;
  int features;
  int k_blocks;
  int matrices;       ///< 2 where gate and up are multiplied side by side.
  int consumers;      ///< Warpgroups that multiply.
  int slabs;          ///< Of weights, for each consumer.
  int accumulators;   ///< Of a thread.
  int token_step;     ///< `kTokenStep`, or the whole of a smaller tile.
  int width_step;     ///< Between the widths of its K loops.
  int partial_step;   ///< A fix-up moves the sums of a multiple of this many tokens.
  int slab_bytes;     ///< Of one slab's one k-block.
  int stage_bytes;    ///< Of activations and weights together.
  int staging_bytes;  ///< For each consumer's epilogue, at least.
  int fixed_bytes;    ///< All but the stages.
  int blocks_per_sm;
  int consumer_registers;
  int producer_registers;
  int stages;  ///< In an even share of an SM. The plan has the last word.
  int threads;
  Exchange exchange;
  /// Whether the epilogue borrows the tile's last stage, which leaves room for a longer pipeline.
  bool stores_through_stage;
  bool stores_by_tma;  ///< So that the next tile starts while this one leaves.
  bool fits_stages;    ///< Whether its stages shrink to the tokens that tiles really get.
  bool claims;         ///< Whether it can claim tiles, in an expert layer,
  bool gathers;        ///< and gather the rows of x.
  bool splits_k;
  bool tags_partials;       ///< Whether its splits of K are added as in reduce/tagged.cuh.
  bool has_clusters;        ///< Narrow tiles wait on DRAM, where multicast gains nothing.
  bool splits_in_clusters;  ///< Whether they can also be added as in reduce/cluster.cuh.
  bool evens_waves;         ///< Whether groups run in the order of their tiles' widths.

  /// An MN-major box is 64 rows wide. Other tiles copy such an operand without TMA.
  constexpr bool loads_transposed_x() const { return tokens % kSlabRows == 0; }
  constexpr bool loads_transposed_w() const { return features % kSlabRows == 0; }

  constexpr int stage_bytes_for(int stage_tokens) const {
    return stage_bytes - (tokens - stage_tokens) * k_blocks * kKBlockBytes;
  }
};

constexpr TileLayout tile_layout(OperandKind kind, Family family, int index) {
  constexpr int kBookkeepingBytes = 1024;
  constexpr int kMostAccumulators = 160, kSmRegisters = 64 << 10;

  TileShape shape = kTileShapes.at(index);
  const OperandTraits operands = traits_of(kind);
  if ((shape.uses & kDeepens) != 0 && operands.is_packed && family == Family::linear)
    shape.k_blocks *= 2;
  TileLayout tile{};
  tile.tokens = shape.tokens;
  tile.features = shape.features;
  tile.k_blocks = shape.k_blocks;
  tile.matrices = family == Family::gated ? 2 : 1;
  tile.exchange = (shape.uses & kForExchange) != 0 ? Exchange::between_consumers
                  : shape.features < kSlabRows     ? Exchange::between_warps
                                                   : Exchange::none;
  tile.consumers = tile.exchange == Exchange::between_consumers
                       ? 2
                       : std::clamp(shape.features / kSlabRows, 1, 2);
  tile.slabs = std::max(shape.features * tile.matrices / kSlabRows / tile.consumers, 1);
  tile.threads = (tile.consumers + 1) * kWarpgroupThreads;
  tile.stores_through_stage = tile.consumers == 1 && !operands.is_packed;
  tile.stores_by_tma = tile.consumers == 2 && shape.tokens >= 64 && family != Family::list;
  tile.fits_stages = shape.tokens == 256 && shape.k_blocks == 1;
  tile.tags_partials = shape.tokens <= 32;
  tile.partial_step = tile.tags_partials ? shape.tokens / 2 : shape.tokens % 64 == 0 ? 64 : 32;
  const int accumulators = tile.accumulators = tile.slabs * shape.tokens / 2;
  tile.has_clusters = shape.tokens >= 64 && accumulators <= kMostSplitAccumulators;
  tile.splits_k = family != Family::list && accumulators <= kMostSplitAccumulators;
  tile.splits_in_clusters = tile.splits_k && accumulators < kMostSplitAccumulators;
  // This code would slow small dense layers by 1%, and experts do as well with other tiles.
  const bool is_for_small_layers =
      tile.stores_through_stage && shape.tokens == 64 && shape.k_blocks == 1;
  tile.claims = serves(kind, kLayers) && family != Family::list && !is_for_small_layers;
  tile.gathers = tile.claims && family == Family::gated;
  // Undecoded narrow tiles wait on DRAM and wide ones do not, so those do better mixed.
  tile.evens_waves = operands.is_packed && shape.tokens > 16;
  tile.token_step = std::min(shape.tokens, kTokenStep);
  // Each width is a loop to compile, and GEMMs in 8 bits have hundreds of tokens.
  const bool has_few_widths =
      is_8_bit(kind) || family == Family::list ||
      ((operands.tiles & (kForScaled | kForLargeGemms)) != 0 && shape.tokens > 128);
  // A wgmma holds up decoding for about two thirds of its length.
  tile.width_step = has_few_widths ? 32 : operands.is_packed && shape.tokens == 16 ? 8 : 16;
  tile.slab_bytes = operands.slab_bytes;
  tile.stage_bytes = shape.k_blocks *
                     (shape.tokens * kKBlockBytes + tile.consumers * tile.slabs * tile.slab_bytes);
  tile.staging_bytes = tile.token_step * kSlabRows * int{sizeof(float)};

  // Small tiles leave room for a second block, so that the next kernel starts while this one ends.
  tile.fixed_bytes =
      kBookkeepingBytes + (tile.stores_through_stage ? 0 : tile.consumers * tile.staging_bytes);
  const auto stages_with = [&](int blocks) {
    return std::min((kSmBytes / blocks - kReservedPerBlock - tile.fixed_bytes) / tile.stage_bytes,
                    kMaxStages);
  };
  const int most_to_share = tile.consumers == 1 && !operands.is_packed ? 64 : 32;
  const int fewest_stages = shape.k_blocks == 1 || operands.is_packed ? 4 : 3;
  tile.blocks_per_sm = accumulators <= most_to_share && stages_with(2) >= fewest_stages ? 2 : 1;
  const int even_share = std::min(kSmRegisters / (tile.blocks_per_sm * tile.threads) / 8 * 8, 248);
  tile.consumer_registers = tile.consumers == 1       ? std::max(even_share, 184)
                            : tile.blocks_per_sm == 2 ? 96
                                                      : operands.consumer_registers;
  tile.producer_registers = even_share - tile.consumers * (tile.consumer_registers - even_share);
  tile.stages = stages_with(tile.blocks_per_sm);

  const unsigned use = family == Family::list ? kForLists : operands.tiles;
  const bool suits_family =
      family == Family::gated ? (shape.linear_only & use) == 0 : (shape.uses & kGatedOnly) == 0;
  tile.exists = (shape.uses & use) != 0 && suits_family && tile.slabs <= 2 &&
                accumulators <= kMostAccumulators;
  return tile;
}

}  // namespace nybl::hopper

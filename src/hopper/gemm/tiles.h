// The table of tiles, from which the kernels, the planner and `configs` all follow.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "hopper/packed_layout.h"

namespace nybl::hopper {

/// What the kernel's stages hold. `mxfp4` is packed weights against BF16 activations, and
/// `w4a8` the same against FP8.
enum class Format : std::uint8_t { bf16, f16, mxfp4, int8, fp8, w4a8 };
inline constexpr int kFormatCount = static_cast<int>(Format::w4a8) + 1;

/// A scheduler and an epilogue.
enum class Family : std::uint8_t { linear, gated, list };
inline constexpr int kFamilyCount = static_cast<int>(Family::list) + 1;

/// K advances in chunks: 128 bytes of a row of activations, which is one swizzle span.
inline constexpr int kChunkBytes = 128;
/// Weights are wgmma's A operand, which comes in slabs of 64 rows.
inline constexpr int kSlabRows = 64;
inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kSmBytes = 228 << 10;
inline constexpr int kReservedPerBlock = 1024;
inline constexpr int kMaxStages = 12;
/// Activations are loaded, and outputs stored, this many tokens at a time.
inline constexpr int kTokenStep = 32;

constexpr bool is_8_bit(Format format) { return format >= Format::int8; }
constexpr bool has_patches(Format format) {
  return format == Format::mxfp4 || format == Format::w4a8;
}
constexpr int chunk_elements(Format format) { return is_8_bit(format) ? 128 : 64; }

struct TileShape {
  int tokens;
  int features;
  int chunks;  ///< In a stage.
  unsigned uses;
};

inline constexpr unsigned kFor16Bit = 1, kForMxfp4 = 2, kFor8Bit = 4, kForLists = 8,
                          kForTrading = 16;

inline constexpr std::array kTileShapes{
    TileShape{16, 64, 1, kFor16Bit | kForMxfp4},
    TileShape{16, 64, 2, kFor16Bit},
    TileShape{16, 128, 2, kForMxfp4},
    TileShape{32, 64, 2, kFor16Bit},
    TileShape{32, 128, 2, kForMxfp4},
    TileShape{32, 256, 2, kForMxfp4},
    TileShape{64, 64, 1, kFor16Bit | kForMxfp4 | kForLists},
    TileShape{64, 64, 2, kFor16Bit},
    TileShape{64, 128, 1, kFor16Bit},
    TileShape{64, 128, 2, kForMxfp4},
    TileShape{64, 256, 2, kForMxfp4},
    TileShape{128, 64, 1, kFor16Bit | kForLists},
    TileShape{128, 128, 1, kFor16Bit | kFor8Bit | kForLists},
    TileShape{128, 128, 2, kForMxfp4},
    TileShape{128, 256, 1, kFor16Bit | kFor8Bit | kForLists},
    TileShape{128, 256, 2, kForMxfp4},
    TileShape{256, 128, 1, kFor16Bit | kForMxfp4 | kFor8Bit | kForLists},
    TileShape{256, 64, 1, kForTrading},
    TileShape{64, 32, 1, kFor16Bit},
    TileShape{160, 128, 2, kForMxfp4},
};
inline constexpr int kTileCount = kTileShapes.size();

constexpr int tile_index(int tokens, int features) {
  const auto matches = [&](TileShape s) { return s.tokens == tokens && s.features == features; };
  return static_cast<int>(std::ranges::find_if(kTileShapes, matches) - kTileShapes.begin());
}

/// How the sums of gate and up meet, where no thread holds both; see trade.cuh.
enum class Trade : std::uint8_t { none, between_consumers, between_warps };

/// How a kernel spends its threads and its shared memory on a tile.
struct TileLayout {
  bool exists;
  int tokens;
  int features;
  int chunks;
  int matrices;       ///< 2 where gate and up are multiplied side by side.
  int consumers;      ///< Warpgroups that multiply.
  int slabs;          ///< Of weights, for each consumer.
  int token_step;     ///< `kTokenStep`, or the whole of a smaller tile.
  int width_step;     ///< Between the widths of its K loops.
  int slab_bytes;     ///< Of one slab's one chunk.
  int stage_bytes;    ///< Of activations and weights together.
  int staging_bytes;  ///< For each consumer's epilogue.
  int fixed_bytes;    ///< All but the stages.
  int blocks_per_sm;
  int consumer_registers;
  int producer_registers;
  int stages;  ///< In an even share of an SM. The plan has the last word.
  int threads;
  Trade trade;
  /// Whether the epilogue borrows the tile's last stage, which leaves room for a longer ring.
  bool stores_through_ring;
  bool fits_stages;         ///< Whether its stages shrink to the tokens that tiles really get.
  bool tags_sums;           ///< Whether the pieces of a split meet as in tagged_sums.cuh.
  bool has_clusters;        ///< Narrow tiles wait on DRAM, where sharing loads gains nothing.
  bool splits_in_clusters;  ///< Whether its pieces can also meet as in cluster_sums.cuh.
  bool evens_waves;         ///< Whether groups run in the order of their tiles' widths.

  /// An MN-major box is 64 rows wide. Other tiles copy such an operand by hand.
  constexpr bool loads_transposed_x() const { return tokens % kSlabRows == 0; }
  constexpr bool loads_transposed_w() const { return features % kSlabRows == 0; }

  constexpr int stage_bytes_for(int stage_tokens) const {
    return stage_bytes - (tokens - stage_tokens) * chunks * kChunkBytes;
  }
};

constexpr TileLayout tile_layout(Format format, Family family, int index) {
  constexpr int kBookkeepingBytes = 1024;
  constexpr int kMaxSums = 128, kSmRegisters = 64 << 10;

  const TileShape shape = kTileShapes.at(index);
  TileLayout tile{};
  tile.tokens = shape.tokens;
  tile.features = shape.features;
  tile.chunks = shape.chunks;
  tile.matrices = family == Family::gated ? 2 : 1;
  tile.trade = shape.uses == kForTrading    ? Trade::between_consumers
               : shape.features < kSlabRows ? Trade::between_warps
                                            : Trade::none;
  tile.consumers =
      tile.trade == Trade::between_consumers ? 2 : std::clamp(shape.features / kSlabRows, 1, 2);
  tile.slabs = std::max(shape.features * tile.matrices / kSlabRows / tile.consumers, 1);
  tile.threads = (tile.consumers + 1) * kWarpgroupThreads;
  tile.stores_through_ring = tile.consumers == 1 && !has_patches(format);
  tile.fits_stages = shape.tokens > 128 && shape.chunks == 1;
  tile.tags_sums = shape.tokens <= 32;
  tile.has_clusters = shape.tokens >= 64;
  // Undecoded narrow tiles wait on DRAM and wide ones do not, so those do better mixed.
  tile.evens_waves = has_patches(format) && shape.tokens > 16;
  tile.token_step = std::min(shape.tokens, kTokenStep);
  // Each width is a loop to compile, and products in 8 bits have hundreds of tokens.
  tile.width_step = is_8_bit(format) || family == Family::list ? 32 : 16;
  tile.slab_bytes = has_patches(format) ? kPatchBytes * chunk_elements(format) / kPatchSide
                                        : kSlabRows * kChunkBytes;
  tile.stage_bytes =
      shape.chunks * (shape.tokens * kChunkBytes + tile.consumers * tile.slabs * tile.slab_bytes);
  tile.staging_bytes = tile.token_step * kSlabRows * int{sizeof(float)};

  // Small tiles leave room for a second block, so that the next kernel starts while this one ends.
  tile.fixed_bytes =
      kBookkeepingBytes + (tile.stores_through_ring ? 0 : tile.consumers * tile.staging_bytes);
  const auto stages_with = [&](int blocks) {
    return std::min((kSmBytes / blocks - kReservedPerBlock - tile.fixed_bytes) / tile.stage_bytes,
                    kMaxStages);
  };
  const int sums = tile.slabs * shape.tokens / 2;
  tile.splits_in_clusters = family != Family::list && sums < kMaxSums;
  const int most_sums_to_share = tile.consumers == 1 && format != Format::mxfp4 ? 64 : 32;
  const int fewest_stages = shape.chunks == 1 || format == Format::mxfp4 ? 4 : 3;
  tile.blocks_per_sm = sums <= most_sums_to_share && stages_with(2) >= fewest_stages ? 2 : 1;
  const int even_share = std::min(kSmRegisters / (tile.blocks_per_sm * tile.threads) / 8 * 8, 248);
  tile.consumer_registers = tile.consumers == 1       ? std::max(even_share, 184)
                            : tile.blocks_per_sm == 2 ? 96
                            : format == Format::fp8   ? 232
                                                      : 224;
  tile.producer_registers = even_share - tile.consumers * (tile.consumer_registers - even_share);
  tile.stages = stages_with(tile.blocks_per_sm);

  const unsigned use = family == Family::list    ? kForLists
                       : format == Format::mxfp4 ? kForMxfp4
                       : is_8_bit(format)        ? kFor8Bit
                                                 : kFor16Bit;
  const bool wanted = (shape.uses & (use | kForTrading)) != 0 &&
                      (tile.trade == Trade::none || family == Family::gated);
  tile.exists = wanted && tile.slabs <= 2 && sums <= kMaxSums;
  return tile;
}

/// The kernel for a row of the table, or null. Defined in instantiate.cuh.
template <Format kFormat, Family kFamily>
const void* gemm_kernel(int tile_index);

}  // namespace nybl::hopper

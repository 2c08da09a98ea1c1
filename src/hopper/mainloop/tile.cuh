// A row of the tile table as a type, and the shape of its stages.
#pragma once

#include "hopper/mainloop/params.h"
#include "hopper/ptx/wgmma.cuh"

namespace nybl::hopper {

/// A tile as the epilogue sees it, after any exchange (see epilogue/exchange.cuh). Its rows hold
/// only `kFeatures` features: further rows, or the second consumer, repeat them for the next
/// tokens.
template <class Shape, int kFeatures, Exchange kAfter, bool kByTma>
struct StoredTile : Shape {
  static constexpr bool kStoresByTma = kByTma;

  static __device__ int feature_of(int row) {
    return kAfter == Exchange::between_warps ? row % kFeatures : row;
  }
  static __device__ int first_token_of(int warpgroup, int row) {
    const int part = kAfter == Exchange::between_warps       ? row / kFeatures
                     : kAfter == Exchange::between_consumers ? warpgroup
                                                             : 0;
    return part * Shape::kTokens;
  }
};

/// A row of the tile table as a type.
template <OperandKind kTileKind, Family kFamily, int kIndex>
struct Tile {
  static constexpr OperandKind kKind = kTileKind;
  static constexpr TileLayout kLayout = tile_layout(kKind, kFamily, kIndex);
  static constexpr bool kServesLayers = serves(kKind, kLayers) && kFamily != Family::list;
  static constexpr bool kMayClaim = kLayout.claims;
  static constexpr bool kMayGather = kLayout.gathers;
  /// The two kinds among which MXFP4 activations divide their rows.
  static constexpr bool kMayScatter =
      kFamily == Family::linear && (kKind == OperandKind::int8 || kKind == OperandKind::mxfp4);
  /// The type of output that has an unrolled store.
  static constexpr DType kUsualOut = usual_out(kKind);
  static constexpr int kOutMap = out_map_index(kKind, kFamily);
  static constexpr bool kTakesXTerms = takes_x_terms(kKind);
  static constexpr int kTokens = kLayout.tokens;
  static constexpr int kFeatures = kLayout.features;
  static constexpr int kKBlocks = kLayout.k_blocks;
  static constexpr int kMatrices = kLayout.matrices;
  static constexpr int kConsumers = kLayout.consumers;
  static constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
  static constexpr int kSlabs = kLayout.slabs;
  static constexpr int kAllSlabs = kConsumers * kSlabs;
  static constexpr int kTokenStep = kLayout.token_step;
  static constexpr int kWidthStep = kLayout.width_step;
  static constexpr int kSlabBytes = kLayout.slab_bytes;
  static constexpr int kStagingBytes = kLayout.staging_bytes;
  static constexpr int kThreads = kLayout.threads;
  static constexpr int kBlocksPerSm = kLayout.blocks_per_sm;
  static constexpr Exchange kExchange = kLayout.exchange;
  static constexpr bool kStoresThroughStage = kLayout.stores_through_stage;
  static constexpr bool kStoresByTma = kLayout.stores_by_tma;
  static constexpr bool kDrainsStages = false;  ///< Its wgmmas run on into the next stage.
  static constexpr bool kFitsStages = kLayout.fits_stages;
  static constexpr bool kHasClusters = kLayout.has_clusters;
  static constexpr bool kSplitsInClusters = kLayout.splits_in_clusters;
  static constexpr bool kEvensWaves = kLayout.evens_waves;

  /// A consumer thread's accumulators. See `ptx::Wgmma` for where each lies: rows are features.
  using AccumulatorBits = std::uint32_t[kSlabs][kTokens / 2];
  /// The same, once the K loop has ended.
  using Accumulators = float[kSlabs][kTokens / 2];

  using StageX = std::byte[kKBlocks][kTokens * kKBlockBytes];
  using StageW = std::byte[kAllSlabs][kKBlocks][kSlabBytes];

  /// The tile that a consumer's epilogue sees.
  using Stored =
      StoredTile<Tile<kKind, kFamily,
                      kExchange == Exchange::none ? kIndex : tile_index(kTokens / 2, kSlabRows)>,
                 kFeatures, kExchange, kStoresByTma>;

  /// Which of all slabs is a consumer's `own`.
  static __device__ int slab_of(int warpgroup, int own) {
    return kConsumers == 1 ? own : warpgroup * kSlabs + own;
  }

  /// Gate and up alternate, so that one thread holds both accumulators of an output.
  static __device__ int first_feature(int slab) { return slab / kMatrices * kSlabRows; }
  static __device__ int matrix(int slab) { return slab % kMatrices; }
};

/// A full stage, as one consumer sees it.
template <class Tile>
struct Stage {
  std::uint64_t first_x_tile;
  std::uint64_t first_w_tile;
  const std::byte (*slabs)[Tile::kKBlocks][Tile::kSlabBytes];  ///< This consumer's.
  int k_blocks;  ///< Past the end of K, swizzled tiles hold zeros, and packed tiles anything.

  __device__ std::uint64_t x_tile(int k_block) const {
    return ptx::advance_bytes(first_x_tile, k_block * Tile::kTokens * kKBlockBytes);
  }
  __device__ std::uint64_t w_tile(int slab, int k_block) const {
    return ptx::advance_bytes(first_w_tile, (slab * Tile::kKBlocks + k_block) * Tile::kSlabBytes);
  }
};

}  // namespace nybl::hopper

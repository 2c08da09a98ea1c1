// What the mainloop and its policies say to each other.
#pragma once

#include <cuda/std/array>
#include <cuda/std/bit>

#include "hopper/gemm/params.h"
#include "hopper/ptx/wgmma.cuh"

namespace nybl::hopper {

/// A tile whose rows hold only `kFeatures` features: further rows repeat them for the next tokens.
template <class Shape, int kFeatures>
struct StoredTile : Shape {
  static __device__ int feature_of(int row) {
    return kFeatures < kSlabRows ? row % kFeatures : row;
  }
  static __device__ int first_token_of(int row) {
    return kFeatures < kSlabRows ? row / kFeatures * Shape::kTokens : 0;
  }
};

/// A row of the tile table as a type.
template <Format kTileFormat, Family kFamily, int kIndex>
struct Tile {
  static constexpr Format kFormat = kTileFormat;
  static constexpr TileLayout kLayout = tile_layout(kFormat, kFamily, kIndex);
  static constexpr int kTokens = kLayout.tokens;
  static constexpr int kFeatures = kLayout.features;
  static constexpr int kChunks = kLayout.chunks;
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
  static constexpr Trade kTrade = kLayout.trade;
  static constexpr bool kStoresThroughRing = kLayout.stores_through_ring;
  static constexpr bool kFitsStages = kLayout.fits_stages;
  static constexpr bool kHasClusters = kLayout.has_clusters;
  static constexpr bool kSplitsInClusters = kLayout.splits_in_clusters;
  static constexpr bool kEvensWaves = kLayout.evens_waves;

  /// A consumer thread's accumulators. See `ptx::Mma` for where each lies: rows are features.
  using Accumulators = std::uint32_t[kSlabs][kTokens / 2];
  /// The same, once the K loop has ended.
  using Sums = float[kSlabs][kTokens / 2];

  using StageX = std::byte[kChunks][kTokens * kChunkBytes];
  using StageW = std::byte[kAllSlabs][kChunks][kSlabBytes];

  /// The tile that a consumer's epilogue sees.
  using Stored = StoredTile<
      Tile<kFormat, kFamily, kTrade == Trade::none ? kIndex : tile_index(kTokens / 2, kSlabRows)>,
      kFeatures>;

  /// Which of all slabs is a consumer's `own`.
  static __device__ int slab_of(int warpgroup, int own) {
    return kConsumers == 1 ? own : warpgroup * kSlabs + own;
  }

  /// Gate and up alternate, so that one thread holds both sums of an output.
  static __device__ int first_feature(int slab) { return slab / kMatrices * kSlabRows; }
  static __device__ int matrix(int slab) { return slab % kMatrices; }
};

/// A full stage, as one consumer sees it.
template <class Tile>
struct Stage {
  std::uint64_t first_x_tile;
  std::uint64_t first_w_tile;
  const std::byte (*slabs)[Tile::kChunks][Tile::kSlabBytes];  ///< This consumer's.
  int chunks;  ///< Past the end of K, swizzled tiles hold zeros, and patches anything.

  __device__ std::uint64_t x_tile(int chunk) const {
    return ptx::advance_bytes(first_x_tile, chunk * Tile::kTokens * kChunkBytes);
  }
  __device__ std::uint64_t w_tile(int slab, int chunk) const {
    return ptx::advance_bytes(first_w_tile, (slab * Tile::kChunks + chunk) * Tile::kSlabBytes);
  }
};

/// A region of one group's output, and the part of K to sum over.
struct alignas(16) Work {
  Region region;
  int group;  ///< Negative for rows that belong to no group.
  int first_chunk;
  int chunks;  ///< `kNoMoreWork` ends the block.
  std::int8_t helpers;
  bool is_last;  ///< If known: it spares the consumers a wait for `kNoMoreWork`.
  Route x_route;
  Route w_route;

  __device__ __forceinline__ Work uniform() const {
    using Words = cuda::std::array<int, sizeof(Work) / sizeof(int)>;
    auto words = cuda::std::bit_cast<Words>(*this);
#pragma unroll
    for (int& word : words) word = ptx::uniform(word);
    return cuda::std::bit_cast<Work>(words);
  }
};

inline constexpr int kNoMoreWork = -1;

/// One of x, w and up, for the current work.
struct Input {
  const void* map;
  core::Array array;
  int k;
};

/// Where the current work goes: array = alpha·result + beta·array.
struct Output {
  core::MutableArray array;
  float alpha;
  float beta;
};

/// A thread's place in its warpgroup.
struct Seat {
  int warpgroup;  ///< Consumers come first.
  int warp;
  int lane;

  /// The same seat, but new to the compiler. Addresses made from it are worked out where they are
  /// used, and do not sit in registers all through the K loop.
  __device__ Seat afresh() const {
    int new_lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(new_lane));
    __builtin_assume(new_lane >= 0 && new_lane < 32);
    return {warpgroup, warp, new_lane};
  }

  __device__ int thread() const { return warp * 32 + lane; }
  __device__ int consumer_thread() const { return warpgroup * kWarpgroupThreads + thread(); }
  /// The first of this thread's two rows in a slab. The other is 8 further.
  __device__ int row() const { return warp * 16 + lane / 4; }
};

template <class Tile>
__device__ __forceinline__ ClusterPlace cluster_place(const GemmParams& params) {
  if (!Tile::kHasClusters) return {};
  const int size = 1 << (params.log_cluster_m + params.log_cluster_n);
  return {params.log_cluster_m, params.log_cluster_n, static_cast<int>(blockIdx.x) & (size - 1)};
}

/// Whether a cluster's blocks have the pieces of one tile. Each then counts as a worker of its own.
template <class Tile>
__device__ __forceinline__ bool splits_in_cluster(const GemmParams& params) {
  return Tile::kSplitsInClusters && params.split.in_cluster;
}

__device__ __forceinline__ std::uint32_t worker_count(const GemmParams& params) {
  return gridDim.x >> (params.log_cluster_m + params.log_cluster_n);
}

/// Workers are numbered against the order of launch. An owner then waits only for blocks that
/// started before it, so there is no deadlock when another stream holds some of the SMs.
__device__ __forceinline__ std::uint32_t worker_index(const GemmParams& params) {
  return (gridDim.x - 1 - blockIdx.x) >> (params.log_cluster_m + params.log_cluster_n);
}

}  // namespace nybl::hopper

// What the mainloop and its policies say to each other.
#pragma once

#include <cuda/std/array>
#include <cuda/std/bit>

#include "hopper/mainloop/params.h"
#include "hopper/mainloop/tile.cuh"

namespace nybl::hopper {

/// A tile of one group's output, and the part of K to sum over.
struct alignas(16) Work {
  TileBounds bounds;
  int group;  ///< Or `kNoGroup` or `kFaultyGroups`, with no K.
  int first_k_block;
  int k_blocks;  ///< `kNoMoreWork` ends the block.
  Fixup fixup;
  bool is_last;  ///< If known: it spares the consumers a wait for `kNoMoreWork`.
  LoadPath x_path;
  LoadPath w_path;

  __device__ __forceinline__ Work uniform() const {
    using Words = cuda::std::array<int, sizeof(Work) / sizeof(int)>;
    auto words = cuda::std::bit_cast<Words>(*this);
#pragma unroll
    for (int& word : words) word = ptx::uniform(word);
    return cuda::std::bit_cast<Work>(words);
  }
};

inline constexpr int kNoMoreWork = -1;
inline constexpr int kNoGroup = -1;       ///< Rows past the last end, which become 0.
inline constexpr int kFaultyGroups = -2;  ///< All rows, which become NaN, where ends are bad.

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
  /// Whether it is aligned rows of the tile's usual type, with no beta, and a quick form serves.
  bool is_usual;
  const CUtensorMap* map = nullptr;    ///< To store through.
  const std::int32_t* rows = nullptr;  ///< As `GemmParams::out_rows`.
};

/// What an operand policy need not say.
struct OperandDefaults {
  static constexpr bool kMapsWeights = false;  ///< Whether its weights have tensor maps.
  static constexpr bool kAnyXPath = false;  ///< Whether x may be MN-major, or copied without TMA,
  static constexpr bool kAnyWPath = false;  ///< and the same for w.
  /// Whether `multiply` itself waits for the next stage and looks at it.
  static constexpr bool kLooksAhead = false;
  /// Whether it has `multiply_rare`, for stages of which `is_rare` holds.
  static constexpr bool kHasRareStages = false;

  /// Starts the loads that a full stage's first wgmma waits for.
  template <class Tile>
  static __device__ void look_at(const Stage<Tile>&) {}
};

/// A thread's place in its warpgroup.
struct ThreadCoord {
  int warpgroup;  ///< Consumers come first.
  int warp;
  int lane;

  /// The same coordinates, but new to the compiler. Addresses made from it are worked out where
  /// they are used, and do not sit in registers all through the K loop.
  __device__ ThreadCoord afresh() const {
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

/// Which token a thread's sum `i` is for.
__device__ __forceinline__ int token_of_sum(int i, int lane) {
  return i / 4 * 8 + lane % 4 * 2 + i % 2;
}

/// Where a row's `unit` of 16 bytes lies in a tile under TMA's 128-byte swizzle.
template <class Int>
__device__ __forceinline__ Int swizzled_offset(Int row, Int unit) {
  return row * kKBlockBytes + (unit ^ row % 8) * 16;
}

/// A value for each of 32 tokens takes one register: each lane holds that of this token,
__device__ __forceinline__ int lent_token(int lane) {
  return lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2;
}

/// and gets that of its sum `i` of 16 from the lane with the same place in its quad.
__device__ __forceinline__ float lent_value(float own, int i) {
  return ptx::shfl_quad(own, i / 4 * 2 + i % 2);
}

template <class Tile>
__device__ __forceinline__ ClusterPlace cluster_place(const GemmParams& params) {
  if (!Tile::kHasClusters) return {};
  const int size = 1 << (params.log_cluster_m + params.log_cluster_n);
  return {params.log_cluster_m, params.log_cluster_n, static_cast<int>(blockIdx.x) & (size - 1)};
}

/// Whether a cluster's blocks have the splits of one tile. Each then counts as a worker of its own.
template <class Tile>
__device__ __forceinline__ bool splits_in_cluster(const GemmParams& params) {
  return Tile::kSplitsInClusters && params.split.in_cluster;
}

__device__ __forceinline__ std::uint32_t worker_count(const GemmParams& params) {
  return gridDim.x >> (params.log_cluster_m + params.log_cluster_n);
}

/// Workers are numbered against the order of launch. A fix-up then waits only for blocks that
/// started before it, so there is no deadlock however few SMs the kernel gets.
__device__ __forceinline__ std::uint32_t worker_index(const GemmParams& params) {
  return (gridDim.x - 1 - blockIdx.x) >> (params.log_cluster_m + params.log_cluster_n);
}

}  // namespace nybl::hopper

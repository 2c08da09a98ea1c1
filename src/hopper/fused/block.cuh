// What the producer and the consumers of a fused layer share: a tile's shape, and memory.
#pragma once

#include "hopper/fused/params.h"
#include "hopper/mainloop/work.cuh"

namespace nybl::hopper {

/// What the operand policies see: one slab, on a share of an SM.
template <OperandKind kTileKind>
struct FusedTile {
  static constexpr OperandKind kKind = kTileKind;
  static constexpr bool kIsPacked = is_packed(kKind);
  static constexpr int kTokens = kGroupTokens;
  static constexpr int kConsumers = kFusedConsumers;
  static constexpr int kSlabs = 1;
  static constexpr int kDeepest = deepest_stage(kKind);
  /// A run may start in the middle of an FP8 block, whose scale would then change within a pair.
  static constexpr int kKBlocks = kKind == OperandKind::w8a16 ? 1 : kDeepest;
  static constexpr bool kDrainsStages = true;
  static constexpr int kSlabBytes = traits_of(kKind).slab_bytes;
  static constexpr int kBlocksPerSm = 2;
  static constexpr bool kHasFactors = has_row_factors(kKind);

  using AccumulatorBits = std::uint32_t[1][kTokens / 2];
  using Accumulators = float[1][kTokens / 2];
};

struct alignas(16) Group {
  int rows[kGroupTokens];  ///< Of partial sums. While the pairs are sorted, their indices.
  int tokens[kGroupTokens];
  float weights[kGroupTokens];
  int expert;
  int size;
};

struct StageBarriers {
  ptx::Mbarrier full;
  ptx::Mbarrier empty;
};

/// The start of a block's shared memory. `FusedMemory` has the rest.
struct alignas(1024) FusedStorage {
  /// For each token that this block owns, every block's and every consumer's sums of a slice.
  float2 sums[kGroupTokens + 2][kFusedConsumers][kSlabRows / 2];
  Group groups[kMostRuns];  ///< From the worker's first on.
  StageBarriers barriers[kFusedConsumers][kRingStages];
  ptx::Mbarrier x_arrived;
  ptx::Mbarrier sums_arrived;
  ptx::Mbarrier h_arrived;

  /// The k-blocks of x, and then the slices of h.
  __device__ std::byte* tile(int index) {
    return reinterpret_cast<std::byte*>(this + 1) + index * kGroupTileBytes;
  }
  __device__ std::byte* ring(const FusedMemory& memory, int consumer) {
    return reinterpret_cast<std::byte*>(this) + memory.ring(consumer);
  }
};

static_assert(sizeof(FusedStorage) == kFusedFixedBytes);

}  // namespace nybl::hopper

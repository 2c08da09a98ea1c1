// How the fused layer's kernel spends its threads and its shared memory.
#pragma once

#include "hopper/fused/schedule.h"
#include "hopper/plan/tiles.h"

namespace nybl::hopper {

/// Decoding is a long chain of dependent instructions, so it takes four warpgroups to fill an SM.
inline constexpr int kFusedConsumers = 4;
inline constexpr int kFusedThreads = (kFusedConsumers + 1) * kWarpgroupThreads;
inline constexpr int kMostRuns = 16;
inline constexpr int kFusedFixedBytes = 22 << 10;
/// A k-block of a group's activations, or a slice of its h.
inline constexpr int kGroupTileBytes = kGroupTokens * kKBlockBytes;

/// A stage holds x, then each consumer's weights, then each consumer's row factors.
struct FusedStage {
  int k_blocks;  ///< For each consumer.
  int slab_bytes;
  bool has_factors;

  constexpr explicit FusedStage(OperandKind kind)
      : k_blocks(is_packed(kind) ? 2 : 1),
        slab_bytes(traits_of(kind).slab_bytes),
        has_factors(has_row_factors(kind)) {}

  constexpr int weights(int consumer) const {
    return k_blocks * (2 * kGroupTileBytes + consumer * slab_bytes);
  }
  constexpr int factors(int consumer) const {
    return weights(kFusedConsumers) + (has_factors ? consumer * kSlabRows * int{sizeof(float)} : 0);
  }
  constexpr int bytes() const { return core::round_up(factors(kFusedConsumers), 1024); }
};

}  // namespace nybl::hopper

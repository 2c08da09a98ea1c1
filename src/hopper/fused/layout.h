// How the fused layer's kernel spends its threads and its shared memory.
#pragma once

#include "hopper/fused/schedule.h"
#include "hopper/plan/tiles.h"

namespace nybl::hopper {

/// Decoding is a long chain of dependent instructions, so it takes four warpgroups to fill an SM.
inline constexpr int kFusedConsumers = 4;
inline constexpr int kFusedThreads = (kFusedConsumers + 1) * kWarpgroupThreads;
inline constexpr int kMostRuns = 16;
inline constexpr int kFusedFixedBytes = 23 << 10;
/// A k-block of a group's activations, or a slice of its h.
inline constexpr int kGroupTileBytes = kGroupTokens * kKBlockBytes;

/// Of one slab, where its format has them. They end a product's first stage.
inline constexpr int kFactorBytes = kSlabRows * sizeof(float);

/// The most k-blocks that a stage may hold: about 8 KiB of weights.
constexpr int deepest_stage(OperandKind kind) {
  return !is_packed(kind) ? 1 : kind == OperandKind::w8a16 ? 2 : 4;
}

/// The most that a consumer may have in flight.
inline constexpr unsigned kRingStages = 16;

/// Where a block keeps what, after its fixed bytes: its part of a group's x, a run's h, and then a
/// ring of stages for each consumer.
struct FusedMemory {
  int x_k_blocks;
  int hidden_slices;  ///< The most that a run may have.
  int ring_bytes;

  constexpr int ring(int consumer) const {
    return kFusedFixedBytes + (x_k_blocks + hidden_slices) * kGroupTileBytes +
           consumer * ring_bytes;
  }
  constexpr int bytes() const { return ring(kFusedConsumers); }
};

}  // namespace nybl::hopper

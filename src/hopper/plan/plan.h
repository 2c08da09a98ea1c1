// Chooses a tile, a cluster and a split for a GEMM. This is plain host arithmetic.
#pragma once

#include <cstdint>

#include "hopper/plan/card.h"
#include "hopper/plan/tiles.h"
#include "hopper/scheduler/schedule.h"
#include "nybl/options.h"

namespace nybl::hopper {

/// What the host knows of a launch. Where `groups` is above 1 it does not know their sizes.
struct Workload {
  OperandKind kind = OperandKind::bf16;
  Family family = Family::linear;
  std::int64_t tokens = 0;
  std::int64_t features = 0;
  int k_blocks = 0;
  int groups = 1;
  bool batch_invariant = false;
  Config wanted{};
  int sm_count = 0;
  bool is_ragged = false;  ///< Whether the device decides the rows, as it does even for one group.
  bool is_gathered = false;  ///< Whether x is, which rules out clusters.
  bool has_transposed_operand = false;
  int previous_bytes = 0;     ///< Of an SM's shared memory, if this follows its layer's first GEMM.
  bool follows_pass = false;  ///< Whether a small kernel converts x first.
  bool may_claim = false;     ///< Whether it has a cleared counter, as an expert layer's GEMMs do.
  int memory_gbps = kH100MemoryGbps;
  bool allows_clusters = true;  ///< Some parts of a GPU have too few SMs in any one GPC.

  bool is_in_layer() const { return family == Family::gated || previous_bytes > 0; }

  bool operator==(const Workload&) const = default;
};

struct Plan {
  int tile_index = 0;
  TileLayout tile{};
  Cluster cluster{};
  SplitPolicy split{};
  int blocks_per_sm = 1;
  bool leaves_room = false;  ///< For a block of the kernel before or after, on the same SM.
  int stages = 0;
  int stage_tokens = 0;
  int staging_bytes = 0;  ///< For each consumer.
  int prefetch_k_blocks = 0;
  int shared_bytes = 0;
  bool streams_weights = false;
  int blocks = 0;
  double cycles = 0;  ///< Predicted.

  /// How many of one group's `tokens` each tile but the last gets.
  int share(std::int64_t tokens) const {
    const TileGrid grid(static_cast<std::uint32_t>(tokens), 1, tile.tokens, tile.features,
                        {cluster.m / 2, 0, 0});
    return static_cast<int>(grid.share(tile.width_step));
  }
};

/// The fastest plan by the cost model, among those that agree with `wanted`. There must be one.
Plan plan(const Workload& workload);

}  // namespace nybl::hopper

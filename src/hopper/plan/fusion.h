// Whether an expert layer runs in the kernel of fused/, and how.
#pragma once

#include <optional>

#include "hopper/fused/layout.h"

namespace nybl::hopper {

struct LayerSizes {
  OperandKind kind;
  int tokens;
  int top_k;
  int experts;
  int d;
  int h;

  int pairs() const { return tokens * top_k; }
  int group_tokens() const { return std::min(tokens, kGroupTokens); }
};

struct Fusion {
  int cluster;
  int workers;
  FusedMemory memory;
};

/// The workspace has rows of partial sums for this many.
inline constexpr int kMostFusedWorkers = 72;

/// From the sizes alone. More tokens would write more partial sums than the steps saved are worth.
bool may_fuse(const LayerSizes& layer);

/// None if separate GEMMs would be faster, or if some routing would not fit the shared memory.
std::optional<Fusion> plan_fusion(const LayerSizes& layer, int sm_count, int memory_gbps);

}  // namespace nybl::hopper

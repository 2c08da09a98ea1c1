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
  int hidden_slices;  ///< The most that a run may have.
  int stages;
  int shared_bytes;
};

/// The workspace has rows of partial sums for this many.
inline constexpr int kMostFusedWorkers = 144;

/// From the sizes alone. More tokens would write more partial sums than the steps saved are worth.
bool is_worth_fusing(const LayerSizes& layer);

/// None if some routing would not fit the shared memory of that many SMs.
std::optional<Fusion> plan_fusion(const LayerSizes& layer, int sm_count);

}  // namespace nybl::hopper

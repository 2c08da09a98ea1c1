// The groups of an expert layer in decoding, straight from its ids. That spares a launch and a trip
// to memory before the first weight moves.
//
// Each expert in use multiplies all tokens, where they lie: a tile is 16 tokens wide anyway. The
// group of the expert that pair p names first has the rows from p·tokens on, and those of tokens
// that did not choose it are never read.
#pragma once

#include "hopper/mainloop/params.h"
#include "hopper/ptx/element.cuh"
#include "hopper/ptx/sync.cuh"

namespace nybl::hopper {

/// As `Choices::expert_of`, but past L1: a layer's second GEMM asks before it has waited.
__device__ __forceinline__ int expert_in_l2(const core::Choices& choices, std::int64_t id) {
  if (id < 0 || id >= choices.id_count) return -1;
  const auto* map = static_cast<const std::int32_t*>(choices.expert_map.data);
  const int expert = map == nullptr ? id : __ldcg(map + id * choices.expert_map.col_stride);
  return expert >= 0 && expert < choices.experts ? expert : -1;
}

/// A whole warp calls this, a lane for each pair. It gives the expert of the lane's group, or −1.
__device__ __forceinline__ int group_of_pair(const GemmParams& params, int lane, bool writes) {
  const UnsortedPairs& pairs = params.unsorted;
  const auto& [ids, weights, expert_map, sorted_row] = params.pair_arrays;
  const core::Choices choices{ids, weights, pairs.top_k, params.groups, expert_map, pairs.id_count};
  const int token = static_cast<int>(__fdividef(lane + 0.5F, choices.top_k));  // Exact, and short.
  const int choice = lane - token * choices.top_k;
  const bool exists = token < pairs.tokens;
  writes = writes && exists && sorted_row != nullptr;
  const std::int64_t id = exists ? load_id(choices, token, choice) : -1;
  const float weight =
      writes ? load_float(choices.weights, choices.weights.offset(0, token, choice)) : 0;
  const int expert = expert_in_l2(choices, id);

  // A token that names an expert twice has two weights for it, and so two groups.
  const unsigned same_token = ~0U << (lane - choice);
  const unsigned same_expert = __match_any_sync(ptx::kAllLanes, expert);
  const bool repeats = (same_expert & same_token & ((1U << lane) - 1)) != 0;
  const int first = repeats ? lane : __ffs(same_expert) - 1;
  if (writes) {
    const int row = first * pairs.tokens + token;
    sorted_row[lane] = expert < 0 ? -1 : row;
    if (expert >= 0) pairs.sorted_weights[row] = weight;
  }
  __syncwarp();
  return first == lane ? expert : -1;
}

}  // namespace nybl::hopper

#include "hopper/plan/pipeline_size.h"

#include <algorithm>

namespace nybl::hopper {
namespace {

constexpr int kHalfSm = kSmBytes / 2 - kReservedPerBlock;

/// A block's share of its SM's shared memory. A layer's two kernels share each SM, and a dense
/// layer's first takes a little over half, so that its blocks cannot crowd two to an SM.
int room_for(const Workload& work, const Plan& plan) {
  constexpr int kLarger = kHalfSm + (8 << 10);
  const TileLayout& tile = plan.tile;
  const int even = plan.leaves_room ? kHalfSm : kSmBytes / plan.blocks_per_sm - kReservedPerBlock;
  if (plan.leaves_room && work.family == Family::gated)
    return work.groups == 1 ? kLarger : kHalfSm - 1;
  if (work.previous_bytes == 0) return even;
  const int rest =
      (kSmBytes - kReservedPerBlock - work.previous_bytes) / plan.blocks_per_sm - kReservedPerBlock;
  if (plan.leaves_room) return work.previous_bytes > kLarger ? kLarger : std::min(rest, kLarger);
  const bool could_share = plan.blocks_per_sm == tile.blocks_per_sm;
  return could_share && rest >= tile.fixed_bytes + 4 * tile.stage_bytes ? std::min(even, rest)
                                                                        : even;
}

/// About what DRAM delivers between two kernels. More, or the same weights asked for by several
/// blocks, would hold up the kernel before.
int prefetch_k_blocks(const Workload& work, const Plan& plan) {
  constexpr double kAllBytes = 4.5e6, kMostBytes = 72e3;
  const TileLayout& tile = plan.tile;
  const auto readers = static_cast<double>(core::ceil_div(work.tokens, tile.tokens));
  const double bytes =
      work.groups > 1 ? kMostBytes / plan.blocks_per_sm : kAllBytes / (plan.blocks * readers);
  const int stage_bytes = tile.k_blocks * tile.consumers * tile.slabs * tile.slab_bytes;
  return tile.k_blocks * std::max(static_cast<int>(std::min(bytes, kMostBytes)) / stage_bytes, 1);
}

}  // namespace

void size_pipeline(const Workload& work, Plan& plan) {
  const TileLayout& tile = plan.tile;
  const bool fits = tile.fits_stages && !work.is_ragged && !work.has_transposed_operand;
  plan.stage_tokens = fits ? core::round_up(plan.share(work.tokens), kTokenStep) : tile.tokens;
  const int stage_bytes = tile.stage_bytes_for(plan.stage_tokens);
  const int room = room_for(work, plan);
  const auto fixed_bytes = [&](int staging_bytes) {
    return tile.fixed_bytes + tile.consumers * (staging_bytes - tile.staging_bytes);
  };
  const auto stages = [&](int staging_bytes) {
    return std::min((room - fixed_bytes(staging_bytes)) / stage_bytes, kMaxStages);
  };

  // Staging more of a tile spares waits for TMA. That is worth a fourth stage only if K is short.
  plan.staging_bytes = tile.staging_bytes;
  const int output_bytes = tile.tokens * tile.features * 2 / tile.consumers;
  const int fewest_stages = tile.k_blocks == 2 && work.k_blocks <= 16 ? 3 : 4;
  while (tile.stores_by_tma && tile.blocks_per_sm == 1 && plan.staging_bytes < output_bytes &&
         stages(2 * plan.staging_bytes) >= fewest_stages) {
    plan.staging_bytes *= 2;
  }
  plan.stages = stages(plan.staging_bytes);
  plan.shared_bytes = fixed_bytes(plan.staging_bytes) + plan.stages * stage_bytes;
  if (room > kHalfSm) plan.shared_bytes = std::max(plan.shared_bytes, std::min(room, kSmBytes / 2));
}

void choose_caching(const Workload& work, Plan& plan) {
  plan.prefetch_k_blocks = prefetch_k_blocks(work, plan);
  // Weights that are read once should not push the activations and the code out of L2.
  const int few_rows = is_packed(work.kind) ? 32 : 8 * plan.tile.k_blocks;
  plan.streams_weights =
      work.family != Family::list && work.tokens <= std::max(256, few_rows * work.groups);
}

bool pipeline_holds_accumulators(const Plan& plan) {
  const TileLayout& tile = plan.tile;
  const int accumulator_bytes =
      tile.tokens * tile.consumers * tile.slabs * kSlabRows * int{sizeof(float)};
  const int stage_bytes = tile.stores_through_stage ? tile.k_blocks * tile.tokens * kKBlockBytes
                                                    : tile.stage_bytes_for(plan.stage_tokens);
  return accumulator_bytes <= plan.stages * stage_bytes;
}

}  // namespace nybl::hopper

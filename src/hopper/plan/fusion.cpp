#include "hopper/plan/fusion.h"
#include "hopper/knob.h"
#include "hopper/plan/estimate.h"

namespace nybl::hopper {

bool is_worth_fusing(const LayerSizes& layer) {
  return serves(layer.kind, kFused) && layer.tokens <= knob("FT", 32) && layer.pairs() <= 1280 &&
         layer.experts <= 1024;
}

std::optional<Fusion> plan_fusion(const LayerSizes& layer, int sm_count) {
  // The rest is for a block of add_partials.cu.
  constexpr int kRoom = kSmBytes - 2 * kReservedPerBlock - (5 << 10);
  Fusion fusion{};
  fusion.cluster = knob("FC", 2);
  fusion.workers = std::min(resident_clusters(sm_count, fusion.cluster), kMostFusedWorkers);
  if (fusion.workers == 0) return std::nullopt;
  const int in_use = std::min(layer.experts, layer.pairs());
  const int most_groups = in_use + (layer.pairs() - in_use) / layer.group_tokens();
  const int slices = core::ceil_div(layer.h, kSlabRows);
  const int span = SliceSchedule(most_groups, slices, fusion.workers).span();
  fusion.hidden_slices = std::min(span, slices);
  const int fixed_bytes = kFusedFixedBytes + fusion.hidden_slices * kGroupTileBytes;
  const int stage_bytes = FusedStage(layer.kind).bytes();
  fusion.stages = std::min((kRoom - fixed_bytes) / stage_bytes, knob("FS", kMaxStages));
  fusion.shared_bytes = fixed_bytes + fusion.stages * stage_bytes;
  if (fusion.stages < 4 || span / slices + 2 > kMostRuns) return std::nullopt;
  return fusion;
}

}  // namespace nybl::hopper

#include "hopper/plan/fusion.h"

#include <algorithm>
#include <cmath>

#include "hopper/moe/pair_sort_size.h"
#include "hopper/plan/estimate.h"

namespace nybl::hopper {
namespace {

// Cycles, measured on layers of 1 to 32 tokens.
constexpr double kEachSlice = 760;  ///< For the exchange of sums and the activation.
constexpr double kEachSlabOfDown = 200;
constexpr double kStepsSaved = 17'000;  ///< By not sorting, and not pausing between GEMMs.
constexpr double kEachTileOfGemm = 30;  ///< More if packed: its stages are shorter, and hold x.
constexpr double kShortLayer = 50'000;
/// Past this, GEMMs of 16-bit weights gain more by claiming their tiles than the steps cost.
constexpr double kLongLayer = 220'000;
constexpr double kDramLoss = 0.09;

/// For an SM to take in and multiply 64 × 64 weights, fused or not.
double tile_cycles(OperandKind kind) {
  if (!is_packed(kind)) return 130;
  return kind == OperandKind::mxfp4 ? 130 : kind == OperandKind::w8a16 ? 180 : 150;
}

/// None unless it has room for any routing.
std::optional<Fusion> lay_out(const LayerSizes& layer, int cluster, int sm_count, int stages) {
  // The rest is for a block of add_partials.cu.
  constexpr int kRoom = kSmBytes - 2 * kReservedPerBlock - (5 << 10);
  const int workers = std::min(resident_clusters(sm_count, cluster), kMostFusedWorkers);
  if (workers == 0) return std::nullopt;
  const int in_use = std::min(layer.experts, layer.pairs());
  const int most_groups = in_use + (layer.pairs() - in_use) / layer.group_tokens();
  const int slices = core::ceil_div(layer.h, kSlabRows);
  const int span = SliceSchedule(most_groups, slices, workers).span();
  const int x_k_blocks = core::ceil_div(core::ceil_div(layer.d, kSlabRows), cluster);
  FusedMemory memory{x_k_blocks, std::min(span, slices), 0};
  const int stage_bytes = deepest_stage(layer.kind) * traits_of(layer.kind).slab_bytes +
                          (has_row_factors(layer.kind) ? kFactorBytes : 0);
  const int sort_bytes = pair_sort_bytes(layer.experts, kFusedThreads / 32);
  const auto ring_for = [&](int count) {
    return core::round_up(
        std::max(count * stage_bytes, core::ceil_div(sort_bytes, kFusedConsumers)), 1024);
  };
  memory.ring_bytes =
      std::min(ring_for(stages), (kRoom - memory.bytes()) / kFusedConsumers / 1024 * 1024);
  if (memory.ring_bytes < ring_for(2) || span / slices + 2 > kMostRuns) return std::nullopt;
  return Fusion{cluster, workers, memory};
}

}  // namespace

bool may_fuse(const LayerSizes& layer) {
  constexpr int kMostTokens = 32, kMostExperts = 1024, kMostFeatures = 1 << 16;
  return serves(layer.kind, kFused) && layer.tokens <= kMostTokens &&
         layer.experts <= kMostExperts && std::max(layer.d, layer.h) <= kMostFeatures;
}

std::optional<Fusion> plan_fusion(const LayerSizes& layer, int sm_count, int memory_gbps) {
  const double groups = std::max<double>(experts_in_use(layer.pairs(), layer.experts),
                                         std::min(layer.top_k, layer.experts));
  const int slices = core::ceil_div(layer.h, kSlabRows);
  const int slabs = core::ceil_div(layer.d, kSlabRows);
  const double tiles = 3 * groups * slices * slabs;
  const double streaming =
      tiles * traits_of(layer.kind).slab_bytes / dram_rate_of(kH100, memory_gbps);
  if (!is_packed(layer.kind) && streaming > kLongLayer) return std::nullopt;

  // More in flight keeps DRAM busier but shares it unevenly, which a short layer cannot make up.
  const int stages = streaming < kShortLayer ? 2 : 3;

  std::optional<Fusion> best;
  const double gemm_tile = tile_cycles(layer.kind) + (is_packed(layer.kind) ? kEachTileOfGemm : 0);
  double least = overlap(streaming, tiles * gemm_tile / sm_count, kDramLoss) + kStepsSaved;
  for (const int cluster : {2, 3, 4}) {
    const std::optional<Fusion> fusion = lay_out(layer, cluster, sm_count, stages);
    if (!fusion) continue;
    // With several tokens the number of groups is a guess, and so is the rounding.
    const double share = groups * slices / fusion->workers;
    const double span = layer.tokens == 1 ? std::ceil(share) : std::max(share + 0.5, 1.0);
    const int own_slabs = core::ceil_div(slabs, cluster);
    const double busy = span * (3 * own_slabs * tile_cycles(layer.kind) + kEachSlice) +
                        (span / slices + 1) * own_slabs * kEachSlabOfDown;
    if (const double cycles = overlap(streaming, busy, kDramLoss); cycles < least) {
      least = cycles;
      best = fusion;
    }
  }
  return best;
}

}  // namespace nybl::hopper

// What the cost model says about the rows of a sweep, for fit.py.
#include <cstdint>

#include "hopper/plan/estimate.h"
#include "hopper/plan/pipeline_size.h"

namespace nybl::hopper {

/// The columns that sweep.cpp writes, up to `is_automatic`.
struct Row {
  std::int32_t shape, kind, family, tokens, features, k_blocks, groups, sm_count, is_ragged,
      previous_bytes, tile, cluster_m, cluster_n, blocks_per_sm, leaves_room, splits, step,
      in_cluster, stream_k_splits, stream_k_tiles, stream_k_cost;
};

struct Answer {
  double estimated_cycles;
  double corrected_cycles;
  Traits traits;
};

extern "C" [[gnu::visibility("default")]] void predict(const Row* rows, std::int64_t count,
                                                       Answer* answers) {
  for (std::int64_t index = 0; index < count; ++index) {
    const Row& row = rows[index];
    const Workload work{.kind = static_cast<OperandKind>(row.kind),
                        .family = static_cast<Family>(row.family),
                        .tokens = row.tokens,
                        .features = row.features,
                        .k_blocks = row.k_blocks,
                        .groups = row.groups,
                        .sm_count = row.sm_count,
                        .is_ragged = row.is_ragged != 0,
                        .previous_bytes = row.previous_bytes};
    Plan plan{.tile_index = row.tile,
              .tile = tile_layout(work.kind, work.family, row.tile),
              .cluster = {row.cluster_m, row.cluster_n},
              .blocks_per_sm = row.blocks_per_sm,
              .leaves_room = row.leaves_room != 0};
    size_pipeline(work, plan);
    const SplitPolicy split{row.splits,          static_cast<std::int8_t>(row.step),
                            row.in_cluster != 0, row.stream_k_splits,
                            row.stream_k_tiles,  row.stream_k_cost};
    const Estimate estimate(work, plan);
    const Traits traits = estimate.traits(split);
    answers[index] = {estimate.cycles(split), estimate.cycles(split) * correction(traits), traits};
  }
}

}  // namespace nybl::hopper

// What the cost model says about the rows of a sweep, for fit.py.
#include <cstdint>

#include "hopper/gemm/estimate.h"
#include "hopper/gemm/ring_size.h"

namespace nybl::hopper {

/// The columns that sweep.cpp writes, up to `is_automatic`.
struct Row {
  std::int32_t shape, format, family, tokens, features, chunks, groups, sm_count, is_ragged,
      gated_bytes, tile, cluster_m, cluster_n, blocks_per_sm, leaves_room, pieces, step, in_cluster,
      tail_pieces, tail_tiles, tail_cost;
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
    const Workload work{.format = static_cast<Format>(row.format),
                        .family = static_cast<Family>(row.family),
                        .tokens = row.tokens,
                        .features = row.features,
                        .chunks = row.chunks,
                        .groups = row.groups,
                        .sm_count = row.sm_count,
                        .is_ragged = row.is_ragged != 0,
                        .gated_bytes = row.gated_bytes};
    Plan plan{.tile_index = row.tile,
              .tile = tile_layout(work.format, work.family, row.tile),
              .cluster = {row.cluster_m, row.cluster_n},
              .blocks_per_sm = row.blocks_per_sm,
              .leaves_room = row.leaves_room != 0};
    size_ring(work, plan);
    const SplitPolicy split{row.pieces,          static_cast<std::int8_t>(row.step),
                            row.in_cluster != 0, row.tail_pieces,
                            row.tail_tiles,      row.tail_cost};
    const Estimate estimate(work, plan);
    const Traits traits = estimate.traits(split);
    answers[index] = {estimate.cycles(split), estimate.cycles(split) * correction(traits), traits};
  }
}

}  // namespace nybl::hopper

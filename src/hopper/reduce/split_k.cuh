// The reduction policies. Splits of K are added in the order of K, within the same launch.
#pragma once

#include <type_traits>

#include "hopper/reduce/cluster.cuh"
#include "hopper/reduce/flagged.cuh"
#include "hopper/reduce/tagged.cuh"

namespace nybl::hopper {

/// For split-K and stream-K: in a cluster's shared memory, or by a fix-up through the workspace.
template <class Tile>
struct SplitKReduction {
  static __device__ __forceinline__ bool reduce(const GemmParams& params, const Work& work,
                                                ThreadCoord coord, typename Tile::Accumulators& acc,
                                                std::byte* stages) {
    // One branch past all of this.
    if ((work.fixup == Fixup{}) & !splits_in_cluster<Tile>(params)) [[likely]]
      return true;
    const std::conditional_t<Tile::kLayout.tags_partials, TaggedPartials<Tile>,
                             FlaggedPartials<Tile>>
        partials(params, work, coord);
    if (work.fixup.partials() > 0) {
      partials.add_to(acc);
    } else if (splits_in_cluster<Tile>(params)) {
      ClusterPartials<Tile>(params, coord).reduce_scatter(acc, work, stages);
    }
    if (work.fixup.leaves_partial()) partials.leave(acc);
    return !work.fixup.leaves_partial();
  }

  static __device__ __forceinline__ TileBounds stored_part(const GemmParams& params,
                                                           const Work& work, ThreadCoord coord) {
    if (!splits_in_cluster<Tile>(params)) return work.bounds;
    return ClusterPartials<Tile>(params, coord).share_of(work.bounds);
  }
};

/// Where K is never cut.
template <class Tile>
struct NoReduction {
  static __device__ bool reduce(const GemmParams&, const Work&, ThreadCoord,
                                typename Tile::Accumulators&, std::byte*) {
    return true;
  }

  static __device__ TileBounds stored_part(const GemmParams&, const Work& work, ThreadCoord) {
    return work.bounds;
  }
};

}  // namespace nybl::hopper

// Split-K within a cluster. Each block leaves its partial sums in its pipeline's stages, which it
// no longer needs, then adds up and stores its own share of the tokens.
#pragma once

#include "hopper/mainloop/work.cuh"

namespace nybl::hopper {

template <class Tile>
class ClusterPartials {
 public:
  __device__ ClusterPartials(const GemmParams& params, ThreadCoord coord)
      : params_(params), coord_(coord) {}

  /// The tokens of `bounds` that this block stores. There may be none.
  __device__ TileBounds share_of(TileBounds bounds) const {
    bounds.token += first_token();
    bounds.tokens = min(bounds.tokens - first_token(), params_.finished_tokens);
    return bounds;
  }

  /// Afterwards `acc` starts with this block's share. The cluster must meet once more before any
  /// of its blocks ends.
  __device__ __forceinline__ void reduce_scatter(typename Tile::Accumulators& acc, const Work& work,
                                                 std::byte* stages) const {
    float4* own = reinterpret_cast<float4*>(stages) + coord_.consumer_thread();
    // The second consumer may have had nothing to do, and only a cluster's barrier allows for that.
    Tile::kConsumers == 1 ? ptx::bar_sync_warpgroup(0) : ptx::barrier_cluster();
    for_each_vector<Tile::kTokens>([&](int slab, int token, int index) {
      const float* four = &acc[slab][token / 2];
      own[index] = {four[0], four[1], four[2], four[3]};
    });
    ptx::barrier_cluster_release();

    const int tokens = share_of(work.bounds).tokens;
    const float4* share = own + first_token() / 8 * Tile::kSlabs * kThreads;
    float totals[Tile::kSlabs][kMostTokens / 2] = {};
    // The last block has the first split, and sums run in the order of K.
#pragma unroll 1
    for (int last = params_.split.splits - 1; last >= 0; last -= kSplitsAtOnce) {
#pragma unroll
      for (int j = 0; j < kSplitsAtOnce; ++j) {
        const auto* split =
            static_cast<const float4*>(__cluster_map_shared_rank(share, max(last - j, 0)));
        for_each_vector<kMostTokens>([&](int slab, int token, int index) {
          const float4 part = j <= last && token < tokens ? split[index] : float4{0, 0, 0, 0};
          float* four = &totals[slab][token / 2];
          four[0] += part.x, four[1] += part.y, four[2] += part.z, four[3] += part.w;
        });
      }
    }
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < Tile::kTokens / 2; ++i) {
        acc[slab][i] = i < kMostTokens / 2 ? totals[slab][i] : 0;
      }
    }
  }

 private:
  static constexpr int kThreads = Tile::kConsumerThreads;
  static constexpr int kMostTokens = Tile::kTokens / 2;
  static_assert(kMostTokens % 8 == 0);
  /// As many as about a third of the registers can wait for.
  static constexpr int kSplitsAtOnce =
      std::clamp(Tile::kLayout.consumer_registers * 3 / 8 / (Tile::kSlabs * kMostTokens / 2), 1, 4);

  __device__ int first_token() const {
    return static_cast<int>(__clusterRelativeBlockRank()) * params_.finished_tokens;
  }

  template <int kTokens, class Visit>
  static __device__ __forceinline__ void for_each_vector(Visit visit) {
#pragma unroll
    for (int token = 0; token < kTokens; token += 8) {
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        visit(slab, token, (token / 8 * Tile::kSlabs + slab) * kThreads);
      }
    }
  }

  const GemmParams& params_;
  ThreadCoord coord_;
};

}  // namespace nybl::hopper

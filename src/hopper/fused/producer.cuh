// A warp that fills one consumer's pipeline with weights. Down's depend on nothing, so the stream
// never pauses.
#pragma once

#include "hopper/fused/pipeline.cuh"
#include "hopper/operands/packed_loader.cuh"
#include "hopper/ptx/copy.cuh"

namespace nybl::hopper {

template <class Tile>
class FusedProducer {
 public:
  __device__ FusedProducer(const FusedParams& params, FusedStorage& shared, ThreadCoord coord)
      : params_(params),
        pipeline_(shared, params.memory, coord.warp),
        walk_(params, coord.warp),
        lane_(coord.lane) {}

  __device__ __forceinline__ void run(const Group& group, Run run, bool /*has_next*/) {
    const int expert = ptx::uniform(group.expert);
    walk_.for_each_product(run, [&](const SlabProduct& product) { load(product, expert); });
  }

 private:
  __device__ __forceinline__ void load(const SlabProduct& product, int expert) {
    const FusedMatrix& matrix = params_.matrices[product.matrix];
    const int tile_bytes = packed_tile_bytes<Tile>(matrix.int4);
    const std::byte* tiles = matrix.tiles + expert * matrix.expert_bytes;
    const std::byte* factors = tiles + matrix.factors + product.slab * kFactorBytes;
    tiles += product.slab * matrix.slab_bytes + product.begin * tile_bytes;
    pipeline_.for_each_stage(product, tile_bytes, [&](const WeightStage& stage) {
      ptx::Mbarrier& full = stage.barriers.full;
      pipeline_.wait_until_empty(stage, lane_);
      if (ptx::elect_sync()) {
        if (Tile::kIsPacked) {
          ptx::cp_async_bulk(stage.tiles, tiles, stage.bytes, full, ptx::kEvictFirst);
        } else {
          ptx::cp_async_bulk_tensor(stage.tiles, params_.maps + product.matrix,
                                    {stage.k_block * kSlabRows, product.slab * kSlabRows, expert},
                                    full, 0, ptx::kEvictFirst);
        }
        if (stage.has_factors) {
          ptx::cp_async_bulk(stage.tiles + stage.bytes, factors, kFactorBytes, full,
                             ptx::kEvictFirst);
        }
        full.arrive_expect_tx(stage.bytes + (stage.has_factors ? kFactorBytes : 0));
      }
      __syncwarp();
      tiles += stage.bytes;
    });
  }

  const FusedParams& params_;
  WeightPipeline<Tile> pipeline_;
  RunWalk<Tile> walk_;
  int lane_;
};

}  // namespace nybl::hopper

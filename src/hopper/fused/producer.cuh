// The warpgroup that fills a fused layer's pipeline. Each warp loads one consumer's weights, and
// every fourth token. Down's weights depend on nothing, so the stream never pauses.
#pragma once

#include "hopper/fused/block.cuh"
#include "hopper/ptx/copy.cuh"

namespace nybl::hopper {

template <class Tile>
class FusedProducer {
 public:
  __device__ FusedProducer(const FusedParams& params, FusedStorage& shared, ThreadCoord coord)
      : params_(params), coord_(coord), pipeline_(shared, params), walk_(params, coord.warp) {}

  __device__ __forceinline__ void run(const Group& group, Run run) {
    const int expert = ptx::uniform(group.expert);
    const int size = ptx::uniform(group.size);
    walk_.for_each_product(run, [&](const SlabProduct& product) {
#pragma unroll 1
      for (int k_block = product.begin; k_block < product.end; k_block += product.step) {
        pipeline_.wait_until_empty();
        int bytes = 0;
        if (coord_.lane == 0) bytes = load_weights(product, expert, k_block);
        __syncwarp();
        if (!product.is_down()) load_tokens(group, size, k_block, product.end);
        if (coord_.lane == 0) pipeline_.full().arrive_expect_tx(bytes);
        __syncwarp();
        pipeline_.advance();
      }
    });
  }

 private:
  __device__ __forceinline__ int load_weights(const SlabProduct& product, int expert,
                                              int k_block) const {
    const int first = k_block + product.offset;
    const int k_blocks = min(product.end - first, Tile::kDepth);
    if (k_blocks <= 0) return 0;
    std::byte* target = pipeline_.stage() + Tile::weights_of(coord_.warp);
    if constexpr (!Tile::kIsPacked) {
      ptx::cp_async_bulk_tensor(target, params_.maps + product.matrix,
                                {first * kSlabRows, product.slab * kSlabRows, expert},
                                pipeline_.full(), 0, ptx::kEvictFirst);
      return Tile::kSlabBytes;
    }
    const FusedMatrix& matrix = params_.matrices[product.matrix];
    const std::byte* tiles = matrix.tiles + expert * matrix.expert_bytes;
    const int bytes = k_blocks * Tile::tile_bytes(matrix);
    ptx::cp_async_bulk(target,
                       tiles + product.slab * matrix.slab_bytes + first * Tile::tile_bytes(matrix),
                       bytes, pipeline_.full(), ptx::kEvictFirst);
    if (!Tile::kHasFactors || k_block != product.begin) return bytes;
    constexpr int kFactorBytes = kSlabRows * sizeof(float);
    ptx::cp_async_bulk(pipeline_.stage() + Tile::factors_of(coord_.warp),
                       tiles + matrix.factors + product.slab * kFactorBytes, kFactorBytes,
                       pipeline_.full(), ptx::kEvictFirst);
    return bytes + kFactorBytes;
  }

  /// A lane takes 16 bytes. The stage's other rows keep what they had, and give sums never read.
  __device__ __forceinline__ void load_tokens(const Group& group, int size, int first_k_block,
                                              int end) const {
    const int own_k_block = coord_.lane / 8;
    const int unit = coord_.lane % 8;
    const int k = (first_k_block + own_k_block) * kSlabRows + 8 * unit;
    if (own_k_block < 2 * Tile::kDepth && first_k_block + own_k_block < end) {
#pragma unroll 1
      for (int row = coord_.warp; row < size; row += kFusedConsumers) {
        const auto* x = static_cast<const std::uint16_t*>(params_.x.data);
        ptx::cp_async_16(pipeline_.stage() + own_k_block * kGroupTileBytes + row * kKBlockBytes +
                             (unit ^ row % 8) * 16,
                         x + group.tokens[row] * params_.x.row_stride + k,
                         2 * min(max(params_.d - k, 0), 8));
      }
    }
    if (coord_.warp < size) ptx::cp_async_mbarrier_arrive(pipeline_.full());
    __syncwarp();
  }

  const FusedParams& params_;
  ThreadCoord coord_;
  FusedPipeline<Tile> pipeline_;
  RunWalk<Tile> walk_;
};

}  // namespace nybl::hopper

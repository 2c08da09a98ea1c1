// The warpgroup that fills a fused layer's pipeline. Each warp loads one consumer's weights, and
// every fourth token. Down's weights depend on nothing, so the stream never pauses.
#pragma once

#include "hopper/fused/block.cuh"
#include "hopper/ptx/copy.cuh"

namespace nybl::hopper {

/// The consumers leave it few issue slots, so all that can be is worked out once for a product.
template <class Tile>
class FusedProducer {
 public:
  __device__ FusedProducer(const FusedParams& params, FusedStorage& shared, ThreadCoord coord)
      : params_(params), coord_(coord), pipeline_(shared, params), walk_(params, coord.warp) {}

  __device__ __forceinline__ void run(const Group& group, Run run) {
    const int expert = ptx::uniform(group.expert);
    const int size = ptx::uniform(group.size);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      rows_[i] = group.tokens[coord_.warp + kFusedConsumers * i] * (params_.x.row_stride / 8);
    }
    walk_.for_each_product(run, [&](const SlabProduct& product) {
      load(product, expert, product.is_down() ? 0 : size - coord_.warp);
    });
  }

 private:
  static constexpr int kRows = kGroupTokens / kFusedConsumers;
  static constexpr int kFactorBytes = kSlabRows * sizeof(float);

  __device__ __forceinline__ void load(const SlabProduct& product, int expert, int rows_left) {
    const FusedMatrix& matrix = params_.matrices[product.matrix];
    const int tile_bytes = Tile::tile_bytes(matrix);
    const std::byte* tiles = matrix.tiles + expert * matrix.expert_bytes;
    const std::byte* factors = tiles + matrix.factors + product.slab * kFactorBytes;
    tiles += product.slab * matrix.slab_bytes + (product.begin + product.offset) * tile_bytes;
#pragma unroll 1
    for (int k_block = product.begin; k_block < product.end; k_block += product.step) {
      const int first = k_block + product.offset;
      int bytes = min(max(product.end - first, 0), Tile::kDepth) * tile_bytes;
      std::byte* target = pipeline_.stage() + Tile::weights_of(coord_.warp);
      ptx::Mbarrier& full = pipeline_.full();
      pipeline_.wait_until_empty();
      if (rows_left > 0) load_tokens(rows_left, k_block);
      ptx::cp_async_mbarrier_arrive(full);
      __syncwarp();
      if (ptx::elect_sync()) {
        if (bytes > 0 && Tile::kIsPacked) {
          ptx::cp_async_bulk(target, tiles, bytes, full, ptx::kEvictFirst);
        } else if (bytes > 0) {
          ptx::cp_async_bulk_tensor(target, params_.maps + product.matrix,
                                    {first * kSlabRows, product.slab * kSlabRows, expert}, full, 0,
                                    ptx::kEvictFirst);
        }
        if (Tile::kHasFactors && bytes > 0 && k_block == product.begin) {
          ptx::cp_async_bulk(pipeline_.stage() + Tile::factors_of(coord_.warp), factors,
                             kFactorBytes, full, ptx::kEvictFirst);
          bytes += kFactorBytes;
        }
        full.arrive_expect_tx(bytes);
      }
      __syncwarp();
      tiles += product.step * tile_bytes;
      pipeline_.advance();
    }
  }

  /// A lane takes 16 bytes. The stage's other rows keep what they had, and give sums never read.
  __device__ __forceinline__ void load_tokens(int rows_left, int first_k_block) const {
    const int k = first_k_block * kSlabRows + 8 * coord_.lane;
    const auto* x = static_cast<const uint4*>(params_.x.data) + first_k_block * 8 + coord_.lane;
    std::byte* tile = pipeline_.stage() + coord_.lane / 8 * kGroupTileBytes;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (kFusedConsumers * i >= rows_left || coord_.lane >= 16 * Tile::kDepth) break;
      const int row = coord_.warp + kFusedConsumers * i;
      ptx::cp_async_16(tile + row * kKBlockBytes + (coord_.lane ^ row) % 8 * 16, x + rows_[i],
                       k < params_.d);
    }
  }

  const FusedParams& params_;
  ThreadCoord coord_;
  FusedPipeline<Tile> pipeline_;
  RunWalk<Tile> walk_;
  std::uint32_t rows_[kRows];  ///< Where this warp's tokens start in x, in 16 bytes.
};

}  // namespace nybl::hopper

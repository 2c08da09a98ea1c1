// A warpgroup that multiplies a fused layer's stages: gate and up for each slice of a run, and then
// down over those slices, with h in shared memory.
#pragma once

#include "hopper/epilogue/activation.cuh"
#include "hopper/fused/block.cuh"
#include "hopper/mainloop/policies.cuh"
#include "hopper/ptx/element.cuh"

namespace nybl::hopper {

template <class Tile, class Operands>
class FusedConsumer {
 public:
  __device__ FusedConsumer(const FusedParams& params, FusedStorage& shared, ThreadCoord coord)
      : params_(params),
        shared_(shared),
        coord_(coord),
        pipeline_(shared, params),
        walk_(params, coord.warpgroup) {}

  __device__ __forceinline__ void run(const Group& group, Run run) {
    const int size = ptx::uniform(group.size);
    walk_.for_each_product(run, [&](const SlabProduct& product) {
      Biases biases{};
      if (params_.has_biases && !product.is_down()) biases = load_biases(group, product.slab);
      if (product.is_down()) wait_for_readers();
      typename Tile::Accumulators acc;
      multiply(acc, product);
      if (!product.is_down()) {
        share_sums(acc[0], size);
        if (own_token() < size) write_h(group, product.slab, run, biases);
        tell_cluster(shared_.sums_read);
        has_readers_ = true;
      } else if (product.offset == 0) {
        store(acc[0], group, size, run, product.slab);
      }
    });
    wait_for_readers();  // Also a block with no part of D must outlive them.
  }

 private:
  using Sums = float[kGroupTokens / 2];

  /// In the activation a warp has a token, and a lane two features of gate and of up.
  struct Biases {
    float of[2][2];
  };

  __device__ int own_token() const { return coord_.warpgroup * 4 + coord_.warp; }
  __device__ int token_of(int sum) const { return sum / 4 * 8 + coord_.lane % 4 * 2 + sum % 2; }
  __device__ int row_of(int sum) const { return coord_.row() + sum / 2 % 2 * 8; }

  __device__ __forceinline__ void multiply(typename Tile::Accumulators& acc,
                                           const SlabProduct& product) {
    const FusedMatrix& matrix = params_.matrices[product.matrix];
    Operands operands(matrix.int4, coord_);
    typename Tile::AccumulatorBits bits = {};
    for (std::uint32_t& sum : bits[0]) ptx::pin(sum);
    // For gate and up x is in the stage, and for down in h.
    std::uint32_t h = ptx::tile_start(shared_.hidden(0));
    const int x_offset = product.offset * kGroupTileBytes / 16;
    int k_blocks = product.end - product.begin - product.offset;
#pragma unroll 1
    for (int k_block = product.begin; k_block < product.end; k_block += product.step) {
      const std::byte* stage = pipeline_.stage();
      const std::uint32_t x = product.is_down() ? h : ptx::tile_start(stage) + x_offset;
      const std::byte* w = stage + Tile::weights_of(coord_.warpgroup);
      pipeline_.wait_until_full();
      if constexpr (Tile::kHasFactors) {
        if (k_block == product.begin && k_blocks > 0) {
          const auto* factors =
              reinterpret_cast<const float*>(stage + Tile::factors_of(coord_.warpgroup));
          operands.load_row_factors([&](int, int half) { return factors[row_of(2 * half)]; });
        }
      }
#pragma unroll
      for (int i = 0; i < Tile::kDepth; i += Tile::kKBlocks) {
        if (i >= k_blocks) break;
        const std::byte* tile = w + i * Tile::tile_bytes(matrix);
        const Stage<Tile> part{ptx::describe_tile(x + i * kGroupTileBytes / 16),
                               ptx::describe_tile(ptx::tile_start(tile)),
                               reinterpret_cast<decltype(Stage<Tile>::slabs)>(tile),
                               Tile::kKBlocks == 1 ? 1 : min(k_blocks, Tile::kKBlocks)};
        operands.template multiply<KLoop<kGroupTokens, false, false>>(
            bits, part, [] {}, [&] { return part; });
      }
      ptx::wgmma_wait_group<0>();
      pipeline_.empty().arrive();
      pipeline_.advance();
      k_blocks -= product.step;
      h += Tile::kDepth * kGroupTileBytes / 16;
    }
#pragma unroll
    for (int i = 0; i < kGroupTokens / 2; ++i) {
      ptx::pin(bits[0][i]);
      acc[0][i] = __uint_as_float(bits[0][i]);
    }
    operands.finish(acc, Work{{product.slab}});
  }

  __device__ __forceinline__ Biases load_biases(const Group& group, int slice) const {
    Biases biases{};
    if (own_token() >= group.size) return biases;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const core::Array& bias = params_.biases[i / 2];
      const int feature = min(slice * kSlabRows + 2 * coord_.lane + i % 2, params_.h - 1);
      if (bias.data == nullptr) continue;
      biases.of[i / 2][i % 2] = load_float(bias, bias.offset(group.expert, 0, feature));
    }
    return biases;
  }

  /// Every thread arrives here. The cluster's other blocks hear from one lane of each warp.
  __device__ __forceinline__ void tell_cluster(ptx::Mbarrier& barrier) const {
    ptx::fence_release_shared();
    barrier.arrive();
    __syncwarp();
    const bool tells = coord_.lane < params_.cluster && coord_.lane != __clusterRelativeBlockRank();
    ptx::Mbarrier::arrive_remote_if(barrier.mapa(tells ? coord_.lane : 0), tells);
  }

  __device__ __forceinline__ void wait_for_readers() {
    if (has_readers_) shared_.sums_read.wait(phase_ ^ 1);
    has_readers_ = false;
  }

  __device__ __forceinline__ void share_sums(const Sums& sums, int size) {
    wait_for_readers();
#pragma unroll
    for (int i = 0; i < kGroupTokens / 2; ++i) {
      if (token_of(i) < size) shared_.sums[coord_.warpgroup][token_of(i)][row_of(i)] = sums[i];
    }
    tell_cluster(shared_.sums_written);
    shared_.sums_written.wait(phase_);
    phase_ ^= 1;
  }

  /// Every block of the cluster adds the same sums in the same order, and so has the same h.
  __device__ __forceinline__ void write_h(const Group& group, int slice, Run run,
                                          const Biases& biases) const {
    const int token = own_token();
    float sums[2][2] = {};
#pragma unroll 2
    for (int rank = 0; rank < params_.cluster; ++rank) {
      const auto& theirs = *static_cast<FusedStorage*>(__cluster_map_shared_rank(&shared_, rank));
#pragma unroll
      for (int consumer = 0; consumer < kFusedConsumers; ++consumer) {
        const float2 part =
            reinterpret_cast<const float2*>(theirs.sums[consumer][token])[coord_.lane];
        sums[consumer % 2][0] += part.x;
        sums[consumer % 2][1] += part.y;
      }
    }
    const float weight = params_.weighs_input ? group.weights[token] : 1;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i / 2][i % 2] = fmaf(sums[i / 2][i % 2], weight, biases.of[i / 2][i % 2]);
    }
    float* h = sums[kGateMatrix];
    activate_gates<2>(params_.activation, h);
    multiply_by_up<2>(params_.activation, h, sums[kUpMatrix]);
    const int features = params_.h - slice * kSlabRows - 2 * coord_.lane;
    std::byte* row = shared_.hidden(slice - run.first_slice) + token * kKBlockBytes;
    *reinterpret_cast<std::uint32_t*>(row + (4 * coord_.lane ^ token % 8 * 16)) =
        narrow_pair(features > 0 ? h[0] : 0, features > 1 ? h[1] : 0, params_.x.dtype);
    ptx::fence_proxy_async();
  }

  /// Eight lanes write a whole sector, so the sums need no staging.
  __device__ __forceinline__ void store(const Sums& sums, const Group& group, int size, Run run,
                                        int slab) const {
    const PartialSums& partials = params_.partials;
    const int own_rows = partials.pairs + __clusterIdx().x * partials.group_tokens;
#pragma unroll
    for (const int i : {0, 1, 4, 5}) {
      const int token = token_of(i);
      if (token >= size) break;
      const int row = run.first_slice == 0 ? group.pairs[token] : own_rows + token;
      const float weight = params_.weighs_input ? 1 : group.weights[token];
      float* target =
          partials.rows + std::int64_t{row} * partials.row_floats + slab * kSlabRows + row_of(i);
      target[0] = sums[i] * weight;
      target[8] = sums[i + 2] * weight;
    }
    __syncwarp();
  }

  const FusedParams& params_;
  FusedStorage& shared_;
  ThreadCoord coord_;
  FusedPipeline<Tile> pipeline_;
  RunWalk<Tile> walk_;
  std::uint32_t phase_ = 0;   ///< Of the next slice's two barriers.
  bool has_readers_ = false;  ///< Whether the last slice's sums may still be in use.
};

}  // namespace nybl::hopper

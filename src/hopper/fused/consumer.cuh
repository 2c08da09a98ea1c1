// A warpgroup that multiplies a fused layer's stages: gate and up for each slice of a run, and then
// down over those slices, with h in shared memory.
#pragma once

#include "hopper/epilogue/activation.cuh"
#include "hopper/fused/exchange.cuh"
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
        walk_(params, coord.warpgroup),
        exchange_(shared, params.cluster, coord) {}

  __device__ __forceinline__ void run(const Group& group, Run run) {
    const int size = ptx::uniform(group.size);
    walk_.for_each_product(run, [&](const SlabProduct& product) {
      Biases biases{};
      if (params_.has_biases && !product.is_down()) biases = load_biases(group, product.slab);
      if (product.is_down()) exchange_.wait_for_h();
      typename Tile::Accumulators acc;
      multiply(acc, product);
      if (!product.is_down()) {
        exchange_.send_sums(acc[0], size);
        if (exchange_.owns_token(size)) make_h(group, product.slab, run, biases);
      } else if (product.offset == 0) {
        store(acc[0], group, size, run, product.slab);
      }
    });
    exchange_.wait_for_h();  // Also a block with no part of D must outlive the stores to it.
  }

 private:
  using Sums = float[kGroupTokens / 2];

  /// In the activation a warp has a token, and a lane two features of gate and of up.
  struct Biases {
    std::uint32_t bits[2][2];  ///< To widen them at once would be to wait for DRAM.
  };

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
        multiply_part(operands, bits, part);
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

  static __device__ __forceinline__ void multiply_part(Operands& operands,
                                                       typename Tile::AccumulatorBits& bits,
                                                       const Stage<Tile>& part) {
    using Loop = KLoop<kGroupTokens, false, false>;
    const auto same = [&] { return part; };
    operands.look_at(part);
    if constexpr (Operands::kHasRareStages) {
      if (operands.is_rare(part))
        return operands.template multiply_rare<Loop>(
            bits, part, [] {}, same);
    }
    operands.template multiply<Loop>(
        bits, part, [] {}, same);
  }

  __device__ __forceinline__ Biases load_biases(const Group& group, int slice) const {
    Biases biases{};
    if (!exchange_.owns_token(group.size)) return biases;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const core::Array& bias = params_.biases[i / 2];
      const int feature = min(slice * kSlabRows + 2 * coord_.lane + i % 2, params_.h - 1);
      if (bias.data == nullptr) continue;
      const std::int64_t offset = bias.offset(group.expert, 0, feature);
      biases.bits[i / 2][i % 2] = bias.dtype == DType::f32
                                      ? static_cast<const std::uint32_t*>(bias.data)[offset]
                                      : static_cast<const std::uint16_t*>(bias.data)[offset];
    }
    return biases;
  }

  __device__ __forceinline__ void make_h(const Group& group, int slice, Run run,
                                         const Biases& biases) const {
    const int token = exchange_.own_token();
    float sums[2][2] = {};
    exchange_.receive_sums(sums);
    const float weight = params_.weighs_input ? group.weights[token] : 1;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i / 2][i % 2] = fmaf(sums[i / 2][i % 2], weight,
                                widen_bits(biases.bits[i / 2][i % 2], params_.biases[i / 2].dtype));
    }
    float* h = sums[kGateMatrix];
    activate_gates<2>(params_.activation, h);
    multiply_by_up<2>(params_.activation, h, sums[kUpMatrix]);
    const int features = params_.h - slice * kSlabRows - 2 * coord_.lane;
    exchange_.send_h(narrow_pair(features > 0 ? h[0] : 0, features > 1 ? h[1] : 0, params_.x.dtype),
                     slice - run.first_slice);
  }

  /// Eight lanes write a whole sector, so the sums need no staging.
  __device__ __forceinline__ void store(const Sums& sums, const Group& group, int size, Run run,
                                        int slab) const {
    const PartialSums& partials = params_.partials;
    const int own_rows = partials.pairs + __clusterIdx().x * partials.group_tokens;
#pragma unroll
    for (const int i : {0, 1, 4, 5}) {
      const int token = token_of_sum(i, coord_.lane);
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
  SliceExchange exchange_;
};

}  // namespace nybl::hopper

// A warpgroup that multiplies a fused layer's stages: gate and up for each slice of a run, and then
// down over those slices. x and h stay in shared memory, so the stages hold only weights.
#pragma once

#include "hopper/epilogue/activation.cuh"
#include "hopper/fused/exchange.cuh"
#include "hopper/fused/pipeline.cuh"
#include "hopper/mainloop/policies.cuh"
#include "hopper/operands/packed_loader.cuh"
#include "hopper/ptx/element.cuh"

namespace nybl::hopper {

template <class Tile, class Operands>
class FusedConsumer {
 public:
  __device__ FusedConsumer(const FusedParams& params, FusedStorage& shared, ThreadCoord coord)
      : params_(params),
        shared_(shared),
        coord_(coord),
        pipeline_(shared, params.memory, coord.warpgroup),
        walk_(params, coord.warpgroup),
        exchange_(shared, params.cluster, coord) {}

  /// Each warp copies one token; with no `tokens`, the first. The other rows keep what they had,
  /// and give sums never read.
  __device__ __forceinline__ void load_x(const int* tokens, int size) const {
    const int row = exchange_.own_token();
    const int lane = coord_.afresh().lane;
    if (row < size) {
      const auto* x = static_cast<const std::uint16_t*>(params_.x.data) +
                      (tokens == nullptr ? 0 : tokens[row]) * params_.x.row_stride;
      std::byte* target = shared_.tile(lane / 8) + row * kKBlockBytes + (lane ^ row) % 8 * 16;
#pragma unroll 1
      for (int k = walk_.begin() * kSlabRows + 8 * lane; k < walk_.end() * kSlabRows;
           k += 8 * 32, target += 4 * kGroupTileBytes) {
        ptx::cp_async_16(target, x + k, k < params_.d);
      }
    }
    ptx::cp_async_mbarrier_arrive(shared_.x_arrived);
    __syncwarp();
  }

  /// The group's `load_x` has been called. The next group follows it in memory.
  __device__ __forceinline__ void run(const Group& group, Run run, bool has_next) {
    const int size = ptx::uniform(group.size);
    // Votes show the compiler that all lanes agree.
    const bool activates = __any_sync(ptx::kAllLanes, exchange_.owns_token(size));
    const bool is_narrow = __any_sync(ptx::kAllLanes, size <= kGroupTokens / 2);
    shared_.x_arrived.wait(x_phase_);
    x_phase_ ^= 1;
    walk_.for_each_product(run, [&](const SlabProduct& product) {
      Biases biases{};
      if (activates && params_.has_biases && !product.is_down()) {
        biases = load_biases(group, product.slab);
      }
      typename Tile::Accumulators acc;
      multiply(acc, product, is_narrow);
      if (product.is_down()) return store(acc[0], group, size, product.slab);
      exchange_.send_sums(acc[0], size);
      if (activates) make_h(group, product.slab, run, biases);
      if (product.slab + 1 < run.first_slice + run.slices) return;
      exchange_.wait_for_h();  // It needed every warp's sums, so all have done with x.
      ptx::fence_proxy_async();
      if (has_next) load_x((&group)[1].tokens, (&group)[1].size);
    });
  }

 private:
  using Sums = float[kGroupTokens / 2];

  /// In the activation a warp has a token, and a lane two features of gate and of up.
  struct Biases {
    std::uint32_t bits[2][2];  ///< To widen them at once would be to wait for DRAM.
  };

  __device__ __forceinline__ void multiply(typename Tile::Accumulators& acc,
                                           const SlabProduct& product, bool is_narrow) {
    Operands operands(params_.matrices[product.matrix].int4, coord_);
    typename Tile::AccumulatorBits bits = {};
    for (std::uint32_t& sum : bits[0]) ptx::pin(sum);
    // A wgmma holds up decoding for about two thirds of its length.
    if (Tile::kIsPacked && is_narrow) {
      multiply_stages<KLoop<kGroupTokens / 2, false, false>>(operands, bits, product);
    } else {
      multiply_stages<KLoop<kGroupTokens, false, false>>(operands, bits, product);
    }
#pragma unroll
    for (int i = 0; i < kGroupTokens / 2; ++i) {
      ptx::pin(bits[0][i]);
      acc[0][i] = __uint_as_float(bits[0][i]);
    }
    operands.finish(acc, Work{{product.slab}});
  }

  template <class Loop>
  __device__ __forceinline__ void multiply_stages(Operands& operands,
                                                  typename Tile::AccumulatorBits& bits,
                                                  const SlabProduct& product) {
    constexpr int kTileUnits = kGroupTileBytes / 16;
    const int tile_bytes = packed_tile_bytes<Tile>(params_.matrices[product.matrix].int4);
    const int first = product.is_down() ? params_.memory.x_k_blocks : product.begin - walk_.begin();
    std::uint32_t x = ptx::tile_start(shared_.tile(0)) + first * kTileUnits;
    pipeline_.for_each_stage(product, tile_bytes, [&](const WeightStage& stage) {
      pipeline_.wait_until_full(stage);
      if constexpr (Tile::kHasFactors) {
        if (stage.has_factors) {
          const auto* factors = reinterpret_cast<const float*>(stage.tiles + stage.bytes);
          operands.load_row_factors(
              [&](int, int half) { return factors[coord_.row() + 8 * half]; });
        }
      }
#pragma unroll
      for (int i = 0; i < Tile::kDeepest; i += Tile::kKBlocks) {
        if (i > 0 && i >= stage.k_blocks) break;
        const std::byte* tile = stage.tiles + i * tile_bytes;
        multiply_part<Loop>(
            operands, bits,
            {ptx::describe_tile(x + i * kTileUnits), ptx::describe_tile(ptx::tile_start(tile)),
             reinterpret_cast<decltype(Stage<Tile>::slabs)>(tile),
             Tile::kKBlocks == 1 ? 1 : stage.k_blocks});
      }
      ptx::wgmma_wait_group<0>();
      stage.barriers.empty.arrive();
      x += (Tile::kIsPacked ? Tile::kDeepest : product.step) * kTileUnits;
    });
  }

  template <class Loop>
  static __device__ __forceinline__ void multiply_part(Operands& operands,
                                                       typename Tile::AccumulatorBits& bits,
                                                       const Stage<Tile>& stage) {
    const auto nothing = [] {};
    const auto same = [&] { return stage; };
    operands.look_at(stage);
    if constexpr (Operands::kHasRareStages) {
      if (operands.is_rare(stage)) {
        return operands.template multiply_rare<Loop>(bits, stage, nothing, same);
      }
    }
    operands.template multiply<Loop>(bits, stage, nothing, same);
  }

  __device__ __forceinline__ Biases load_biases(const Group& group, int slice) const {
    Biases biases{};
    const int first = slice * kSlabRows + 2 * coord_.afresh().lane;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const core::Array& bias = params_.biases[i / 2];
      const int feature = min(first + i % 2, params_.h - 1);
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
    const int features = params_.h - slice * kSlabRows - 2 * coord_.afresh().lane;
    exchange_.send_h(narrow_pair(features > 0 ? h[0] : 0, features > 1 ? h[1] : 0, params_.x.dtype),
                     shared_.tile(params_.memory.x_k_blocks + slice - run.first_slice));
  }

  /// Eight lanes write a whole sector, so the sums need no staging.
  __device__ __forceinline__ void store(const Sums& sums, const Group& group, int size,
                                        int slab) const {
    float* column = params_.partials.rows + (slab * kSlabRows + coord_.row());
#pragma unroll
    for (const int first : {0, 4}) {
      if (first > 0 && size <= kGroupTokens / 2) break;
      const int token = token_of_sum(first, coord_.lane);
      const int2 rows = *reinterpret_cast<const int2*>(group.rows + token);
      float2 weights{1, 1};
      if (!params_.weighs_input) weights = *reinterpret_cast<const float2*>(group.weights + token);
      const auto put = [&](int i, int row, float weight) {
        float* target = column + std::int64_t{row} * params_.partials.row_floats;
        ptx::st_global_if(target, sums[first + i] * weight, token + i < size);
        ptx::st_global_if(target + 8, sums[first + i + 2] * weight, token + i < size);
      };
      put(0, rows.x, weights.x);
      put(1, rows.y, weights.y);
    }
  }

  const FusedParams& params_;
  FusedStorage& shared_;
  ThreadCoord coord_;
  WeightPipeline<Tile> pipeline_;
  RunWalk<Tile> walk_;
  SliceExchange exchange_;
  std::uint32_t x_phase_ = 0;
};

}  // namespace nybl::hopper

// What an epilogue reads besides the accumulators.
#pragma once

#include "hopper/mainloop/work.cuh"
#include "hopper/ptx/element.cuh"

namespace nybl::hopper {

/// The biases of a thread's two rows in each of its slabs.
template <class Tile>
class Biases {
 public:
  /// Only starts the loads: to convert here would be to wait for DRAM before the K loop.
  __device__ __forceinline__ Biases(const GemmParams& params, const Work& work, ThreadCoord coord) {
    constexpr std::uint32_t kNanInEveryType = 0x7FFF7FFF;
    for (auto& two : bits_)
      two[0] = two[1] = Tile::kMatrices == 1 && work.group == kFaultyGroups ? kNanInEveryType : 0;
    if (!params.has_biases) return;
    if (!params.weights_are_settled) ptx::griddepcontrol_wait();
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const core::Array& bias = params.biases[Tile::matrix(slab)];
      if (bias.data == nullptr || work.group < 0 || work.fixup.leaves_partial()) continue;
      const int row =
          Tile::first_feature(Tile::slab_of(coord.warpgroup, slab)) + Tile::feature_of(coord.row());
      const auto load = [&]<class Stored>(Stored, auto to_bits) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int feature = work.bounds.feature + min(row + 8 * half, work.bounds.features - 1);
          bits_[slab][half] = to_bits(
              __ldcg(static_cast<const Stored*>(bias.data) + bias.offset(work.group, 0, feature)));
        }
      };
      if (bias.dtype == DType::f32) {
        load(float{}, [](float value) { return __float_as_uint(value); });
      } else {
        load(std::uint16_t{}, [](std::uint16_t value) { return value; });
      }
    }
  }

  __device__ __forceinline__ void widen(const GemmParams& params) {
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const DType dtype = params.biases[Tile::matrix(slab)].dtype;
      for (std::uint32_t& bits : bits_[slab]) bits = __float_as_uint(widen_bits(bits, dtype));
    }
  }

  __device__ float of(int slab, int half) const { return __uint_as_float(bits_[slab][half]); }

 private:
  std::uint32_t bits_[Tile::kSlabs][2];
};

/// The routing weights of a tile's tokens. Each lane holds one for each step, and lends it out.
template <class Tile>
class RowWeights {
 public:
  __device__ __forceinline__ void load(const GemmParams& params, const Work& work, int first_token,
                                       ThreadCoord coord) {
    if (params.row_weights == nullptr) {
      for (float& weight : of_lane_) weight = 1;
      return;
    }
    ptx::griddepcontrol_wait();  // They may then come from L1: a short K would not hide L2.
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int token = first_token + step * Tile::kTokenStep + lent_token(coord.lane);
      of_lane_[step] = params.row_weights[work.bounds.token + min(token, work.bounds.tokens - 1)];
    }
  }

  __device__ float of_lane(int step) const { return of_lane_[step]; }

 private:
  static constexpr int kSteps = Tile::kTokens / Tile::kTokenStep;
  float of_lane_[kSteps] = {};
};

/// A thread's sums for one slab and one step of tokens.
template <class Tile>
struct StepSums {
  static constexpr int kCount = Tile::kTokenStep / 2;
  float sums[kCount];
  float biases[2];

  static __device__ __forceinline__ StepSums of(const typename Tile::Accumulators& acc,
                                                const Biases<Tile>& biases, int slab, int step) {
    StepSums result{{}, {biases.of(slab, 0), biases.of(slab, 1)}};
#pragma unroll
    for (int i = 0; i < kCount; ++i) result.sums[i] = acc[slab][step * kCount + i];
    return result;
  }

  __device__ float biased(int i, float factor = 1) const {
    return fmaf(sums[i], factor, biases[i / 2 % 2]);
  }
};

/// Calls `visit(i, weight)` for each of a step's sums, given `RowWeights::of_lane`.
template <int kCount, class Visit>
__device__ __forceinline__ void for_each_weight(float of_lane, Visit visit) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i / 2 % 2 == 1) continue;
    const float weight = lent_value(of_lane, i);
    visit(i, weight);
    visit(i + 2, weight);
  }
}

}  // namespace nybl::hopper

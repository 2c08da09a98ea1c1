// What an output is, given its sums. An epilogue is made before the K loop, which hides its loads.
#pragma once

#include "hopper/element.cuh"
#include "hopper/gemm/work.cuh"

namespace nybl::hopper {

/// The biases of a thread's two rows in each of its slabs.
template <class Tile>
class Biases {
 public:
  __device__ __forceinline__ Biases(const GemmParams& params, const Work& work, Seat seat) {
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const core::Array& bias = params.biases[Tile::matrix(slab)];
      if (bias.data == nullptr || work.group < 0) continue;
      const int row = Tile::first_feature(seat.warpgroup * Tile::kSlabs + slab) + seat.row();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int feature = work.region.feature + min(row + 8 * half, work.region.features - 1);
        values_[slab][half] = load_float(bias, bias.offset(work.group, 0, feature));
      }
    }
  }

  __device__ float add(const typename Tile::Sums& sums, int slab, int i, float alpha = 1) const {
    return fmaf(sums[slab][i], alpha, values_[slab][i / 2 % 2]);
  }

 private:
  float values_[Tile::kSlabs][2] = {};
};

template <class Tile>
class LinearEpilogue {
 public:
  static constexpr int kOutputSlabs = Tile::kSlabs;

  __device__ LinearEpilogue(const GemmParams& params, const Work& work, Seat seat)
      : biases_(params, work, seat) {}

  __device__ float value(const typename Tile::Sums& sums, int slab, int i, float alpha) const {
    return biases_.add(sums, slab, i, alpha);
  }

 private:
  Biases<Tile> biases_;
};

template <class Tile>
class SwigluEpilogue {
 public:
  static constexpr int kOutputSlabs = 1;

  __device__ SwigluEpilogue(const GemmParams& params, const Work& work, Seat seat)
      : activation_(params.activation), biases_(params, work, seat) {}

  __device__ float value(const typename Tile::Sums& sums, int, int i, float) const {
    const float limit = activation_.limit;
    const float gate = at_most(biases_.add(sums, 0, i), limit);
    const float up = -at_most(-at_most(biases_.add(sums, 1, i), limit), limit);
    return __fdividef(gate, 1 + __expf(-activation_.alpha * gate)) * (up + activation_.up_offset);
  }

 private:
  /// Unlike fminf, it keeps a NaN.
  static __device__ float at_most(float value, float limit) {
    float result;
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(value), "f"(limit));
    return result;
  }

  const Activation& activation_;
  Biases<Tile> biases_;
};

}  // namespace nybl::hopper

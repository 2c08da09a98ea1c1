// The epilogue of one matrix: a bias, and in a layer a routing weight or an activation with no
// gate.
#pragma once

#include "hopper/epilogue/activation.cuh"
#include "hopper/epilogue/inputs.cuh"

namespace nybl::hopper {

template <class Tile>
class LinearEpilogue {
 public:
  static constexpr int kOutputSlabs = Tile::kSlabs;
  static constexpr int kCount = StepSums<Tile>::kCount;

  struct Inputs {
    StepSums<Tile> step;
    float lane_weight;
  };

  __device__ LinearEpilogue(const GemmParams& params, const Work& work, ThreadCoord coord)
      : params_(params), biases_(params, work, coord) {
    if (Tile::kServesLayers) weights_.load(params, work, 0, coord);
  }

  __device__ __forceinline__ void prepare(typename Tile::Accumulators& acc, const Work&,
                                          ThreadCoord) {
    biases_.widen(params_);
    if (!is_weighted() || !params_.has_biases) return;
#pragma unroll
    for (int i = 0; i < Tile::kSlabs * Tile::kTokens / 2; ++i) {
      acc[i % Tile::kSlabs][i / Tile::kSlabs] +=
          biases_.of(i % Tile::kSlabs, i / Tile::kSlabs / 2 % 2);
    }
  }

  __device__ __forceinline__ Inputs inputs(const typename Tile::Accumulators& acc, int slab,
                                           int step) const {
    return {StepSums<Tile>::of(acc, biases_, slab, step), weights_.of_lane(step)};
  }

  __device__ __forceinline__ void values(const Inputs& in, float alpha,
                                         float (&out)[kCount]) const {
    if (has_quick_form()) return with_quick_form([&](auto form) { form.values(in, alpha, out); });
    for_each_weight<kCount>(params_.row_weights != nullptr ? in.lane_weight : 1,
                            [&](int i, float weight) { out[i] = in.step.biased(i, weight); });
    activate<false>(params_.activation, out, out);
  }

  __device__ bool has_quick_form() const {
    return !Tile::kServesLayers || params_.form != EpilogueForm::general;
  }

  template <class Use>
  __device__ __forceinline__ void with_quick_form(Use use) const {
    is_weighted() ? use(Weighted{}) : use(Biased{});
  }

 private:
  __device__ bool is_weighted() const {
    return Tile::kServesLayers && params_.form == EpilogueForm::full;
  }

  struct Biased {
    __device__ __forceinline__ void values(const Inputs& in, float alpha,
                                           float (&out)[kCount]) const {
#pragma unroll
      for (int i = 0; i < kCount; ++i) out[i] = in.step.biased(i, alpha);
    }
  };

  /// Its biases are in the sums already. Before the rounding, so that FP16 overflows only where the
  /// weighted value does.
  struct Weighted {
    __device__ __forceinline__ void values(const Inputs& in, float, float (&out)[kCount]) const {
      for_each_weight<kCount>(in.lane_weight,
                              [&](int i, float weight) { out[i] = in.step.sums[i] * weight; });
    }
  };

  const GemmParams& params_;
  Biases<Tile> biases_;
  RowWeights<Tile> weights_;
};

}  // namespace nybl::hopper

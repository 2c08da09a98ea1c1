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
    if (kWeighsQuickly) weights_.load(params, work, 0, coord);
  }

  __device__ void prepare() { biases_.widen(params_); }

  __device__ void prepare_any_form(const Work& work, ThreadCoord coord) {
    if (Tile::kServesLayers && !kWeighsQuickly) weights_.load(params_, work, 0, coord);
  }

  __device__ __forceinline__ Inputs inputs(const typename Tile::Accumulators& acc, int slab,
                                           int step) const {
    return {StepSums<Tile>::of(acc, biases_, slab, step), weights_.of_lane(step)};
  }

  __device__ __forceinline__ void values(const Inputs& in, float alpha,
                                         float (&out)[kCount]) const {
    if (!Tile::kServesLayers) return Biased{}.values(in, alpha, out);
    if (params_.form != EpilogueForm::general) return Weighted{}.values(in, alpha, out);
    for_each_weight<kCount>(in.lane_weight,
                            [&](int i, float weight) { out[i] = in.step.biased(i, weight); });
    activate<false>(params_.activation, out, out);
  }

  template <class Use>
  __device__ __forceinline__ void with_quick_form(Use use) const {
    if constexpr (kWeighsQuickly) {
      if (params_.form == EpilogueForm::full) return use(Weighted{});
    }
    use(Biased{});
  }

 private:
  static constexpr bool kWeighsQuickly = Tile::kServesLayers && Tile::kUsualOut == DType::f16;

  struct Biased {
    __device__ __forceinline__ void values(const Inputs& in, float alpha,
                                           float (&out)[kCount]) const {
#pragma unroll
      for (int i = 0; i < kCount; ++i) out[i] = in.step.biased(i, alpha);
    }
  };

  /// Before the rounding, so that FP16 overflows only where the weighted value does.
  struct Weighted {
    __device__ __forceinline__ void values(const Inputs& in, float, float (&out)[kCount]) const {
      for_each_weight<kCount>(in.lane_weight,
                              [&](int i, float weight) { out[i] = in.step.biased(i) * weight; });
    }
  };

  const GemmParams& params_;
  Biases<Tile> biases_;
  RowWeights<Tile> weights_;
};

}  // namespace nybl::hopper

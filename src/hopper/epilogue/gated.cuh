// The epilogue of gate and up together. SwiGLU has quick forms, and every form gives the same bits.
#pragma once

#include "hopper/epilogue/activation.cuh"
#include "hopper/epilogue/inputs.cuh"

namespace nybl::hopper {

template <class Tile>
class GatedEpilogue {
 public:
  static constexpr int kOutputSlabs = 1;
  static constexpr int kCount = StepSums<Tile>::kCount;

  struct Inputs {
    StepSums<Tile> gate;
    StepSums<Tile> up;
    float lane_weight;
  };

  __device__ GatedEpilogue(const GemmParams& params, const Work& work, ThreadCoord coord)
      : params_(params), biases_(params, work, coord) {}

  __device__ void prepare() { biases_.widen(params_); }

  /// Few models weigh their input, so those weights get no registers during the K loop.
  __device__ void prepare_any_form(const Work& work, ThreadCoord coord) {
    weights_.load(params_, work, Tile::first_token_of(coord.warpgroup, coord.row()), coord);
  }

  __device__ __forceinline__ Inputs inputs(const typename Tile::Accumulators& acc, int,
                                           int step) const {
    return {StepSums<Tile>::of(acc, biases_, 0, step), StepSums<Tile>::of(acc, biases_, 1, step),
            weights_.of_lane(step)};
  }

  __device__ __forceinline__ void values(const Inputs& in, float, float (&out)[kCount]) const {
    float up[kCount];
    for_each_weight<kCount>(in.lane_weight, [&](int i, float weight) {
      out[i] = in.gate.biased(i, weight);
      up[i] = in.up.biased(i, weight);
    });
    activate<true>(params_.activation, out, up);
  }

  template <class Use>
  __device__ __forceinline__ void with_quick_form(Use use) const {
    const Activation& a = params_.activation;
    params_.form == EpilogueForm::plain ? use(Swiglu<true>{a}) : use(Swiglu<false>{a});
  }

 private:
  /// Biases, the limit and the offset are half of the instructions, and `kPlain` has none.
  template <bool kPlain>
  struct Swiglu {
    const Activation& a;

    __device__ __forceinline__ void values(const Inputs& in, float, float (&out)[kCount]) const {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float g = kPlain ? in.gate.sums[i] : ptx::min_nan(in.gate.biased(i), a.limit);
        const float u = kPlain ? in.up.sums[i] : clamp(in.up.biased(i), a.limit) + a.up_offset;
        out[i] = g * sigmoid(g, a.alpha) * u;
      }
    }
  };

  const GemmParams& params_;
  Biases<Tile> biases_;
  RowWeights<Tile> weights_;
};

}  // namespace nybl::hopper

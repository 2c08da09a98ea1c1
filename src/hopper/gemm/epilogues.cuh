// What an output is, given its sums. An epilogue is made before the K loop, which hides its loads.
#pragma once

#include <numbers>

#include "hopper/element.cuh"
#include "hopper/gemm/work.cuh"

namespace nybl::hopper {

/// The biases of a thread's two rows in each of its slabs.
template <class Tile>
class Biases {
 public:
  /// Only starts the loads: to convert here would be to wait for DRAM before the K loop.
  __device__ __forceinline__ Biases(const GemmParams& params, const Work& work, Seat seat) {
    if (!params.has_biases) return;
    ptx::wait_for_previous_kernel();
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const core::Array& bias = params.biases[Tile::matrix(slab)];
      if (bias.data == nullptr || work.group < 0 || work.helpers == kHelper) continue;
      const int row =
          Tile::first_feature(Tile::slab_of(seat.warpgroup, slab)) + Tile::feature_of(seat.row());
      const auto load = [&]<class Stored>(Stored, auto to_bits) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int feature = work.region.feature + min(row + 8 * half, work.region.features - 1);
          bits_[slab][half] =
              to_bits(static_cast<const Stored*>(bias.data)[bias.offset(work.group, 0, feature)]);
        }
      };
      if (bias.dtype == DType::f64) {
        load(double{}, [](double value) { return __float_as_uint(static_cast<float>(value)); });
      } else if (bias.dtype == DType::f32) {
        load(float{}, [](float value) { return __float_as_uint(value); });
      } else {
        load(std::uint16_t{}, [](std::uint16_t value) { return value; });
      }
    }
  }

  __device__ __forceinline__ void widen_biases(const GemmParams& params) {
    if (!params.has_biases) return;
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const DType dtype = params.biases[Tile::matrix(slab)].dtype;
      if (dtype != DType::bf16 && dtype != DType::f16) continue;
      for (std::uint32_t& bits : bits_[slab]) bits = __float_as_uint(widen_pair(bits, dtype).x);
    }
  }

 protected:
  __device__ float biased(const typename Tile::Sums& sums, int slab, int i, float alpha = 1) const {
    return fmaf(sums[slab][i], alpha, __uint_as_float(bits_[slab][i / 2 % 2]));
  }

 private:
  std::uint32_t bits_[Tile::kSlabs][2] = {};
};

template <class Tile>
class LinearEpilogue : public Biases<Tile> {
 public:
  static constexpr int kOutputSlabs = Tile::kSlabs;

  using Biases<Tile>::Biases;

  __device__ float value(const typename Tile::Sums& sums, int slab, int i, float alpha) const {
    return this->biased(sums, slab, i, alpha);
  }

  template <class Use>
  __device__ __forceinline__ void at_its_cheapest(Use use) const {
    use(*this);
  }
};

/// SwiGLU without biases, limit or offset, which are half of the full form's instructions.
template <class Tile>
struct PlainSwiglu {
  float exponent_per_gate;

  __device__ float value(const typename Tile::Sums& sums, int, int i, float) const {
    return swish(sums[0][i]) * sums[1][i];
  }

  /// Subnormals are flushed, which halves the instructions. Beside 1 they are lost anyway.
  __device__ float swish(float gate) const {
    float value = gate * exponent_per_gate;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    value += 1;
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return gate * value;
  }
};

template <class Tile>
class SwigluEpilogue : public Biases<Tile> {
 public:
  static constexpr int kOutputSlabs = 1;

  __device__ SwigluEpilogue(const GemmParams& params, const Work& work, Seat seat)
      : Biases<Tile>(params, work, seat), params_(params) {}

  __device__ float value(const typename Tile::Sums& sums, int, int i, float) const {
    const float limit = params_.activation.limit;
    const float gate = at_most(this->biased(sums, 0, i), limit);
    const float up = -at_most(-at_most(this->biased(sums, 1, i), limit), limit);
    return plain().swish(gate) * (up + params_.activation.up_offset);
  }

  /// Calls `use` with an epilogue that gives the same values.
  template <class Use>
  __device__ __forceinline__ void at_its_cheapest(Use use) const {
    const bool is_plain = !params_.has_biases && params_.activation.limit == INFINITY &&
                          params_.activation.up_offset == 0;
    is_plain ? use(plain()) : use(*this);
  }

 private:
  __device__ PlainSwiglu<Tile> plain() const {
    return {params_.activation.alpha * -std::numbers::log2e_v<float>};
  }

  /// Unlike fminf, it keeps a NaN.
  static __device__ float at_most(float value, float limit) {
    float result;
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(value), "f"(limit));
    return result;
  }

  const GemmParams& params_;
};

}  // namespace nybl::hopper

// The activations of nybl/feed_forward.h. Their kind is a run-time value, and so adds no kernels.
#pragma once

#include <cmath>
#include <numbers>

#include "hopper/ptx/math.cuh"
#include "nybl/feed_forward.h"

namespace nybl::hopper {

/// sigmoid(slope·x). Subnormals are flushed, which halves the instructions: beside 1 they are lost.
__device__ __forceinline__ float sigmoid(float x, float slope) {
  return ptx::rcp_approx(1 + ptx::ex2_approx(x * (slope * -std::numbers::log2e_v<float>)));
}

__device__ __forceinline__ float clamp(float x, float limit) {
  return -ptx::min_nan(-ptx::min_nan(x, limit), limit);
}

__device__ __forceinline__ float soft_cap(float x, float cap) {
  return cap * tanhf(__fdividef(x, cap));
}

/// Replaces each gate by f(g).
template <int kCount>
__device__ __forceinline__ void activate_gates(const Activation& a, float* gates) {
  const bool clamps_last = a.kind == ActivationKind::swiglustep;
  const auto each = [&](auto f) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      gates[i] = f(ptx::min_nan(gates[i], clamps_last ? INFINITY : a.limit));
    }
  };
  switch (a.kind) {
    case ActivationKind::silu:
    case ActivationKind::swiglustep:
      return each([&](float g) {
        return ptx::min_nan(g * sigmoid(g, a.alpha), clamps_last ? a.limit : INFINITY);
      });
    case ActivationKind::gelu:
      return each(
          [](float g) { return g / 2 * (1 + erff(g * (std::numbers::sqrt2_v<float> / 2))); });
    case ActivationKind::gelu_tanh:
      return each([](float g) {
        constexpr float kSlope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
        return g * sigmoid(g * (1 + 0.044715F * g * g), kSlope);
      });
    case ActivationKind::relu2:
      return each([](float g) { return g < 0 ? 0 : g * g; });
    case ActivationKind::situ:
      return each([&](float g) { return soft_cap(g, a.gate_cap) * sigmoid(g, 1); });
  }
}

/// Multiplies each f(g) by what `up` gives.
template <int kCount>
__device__ __forceinline__ void multiply_by_up(const Activation& a, float* gates, const float* up) {
  const auto each = [&](auto f) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) gates[i] *= f(clamp(up[i], a.limit)) + a.up_offset;
  };
  if (a.kind == ActivationKind::situ) return each([&](float u) { return soft_cap(u, a.up_cap); });
  each([](float u) { return u; });
}

struct Eight {
  float values[8];
};

/// A function of its own, past the end of the kernel's code. Inlined, and never run, it cost a
/// small layer up to 0.9 µs in instruction fetches.
template <bool kGated>
__device__ __noinline__ Eight activate_eight(Activation a, Eight gates, Eight up) {
  activate_gates<8>(a, gates.values);
  if (kGated) multiply_by_up<8>(a, gates.values, up.values);
  return gates;
}

/// Replaces each gate by h. `up` is not used without `kGated`.
template <bool kGated, int kCount>
__device__ __forceinline__ void activate(const Activation& a, float (&gates)[kCount],
                                         const float (&up)[kCount]) {
#pragma unroll
  for (int first = 0; first < kCount; first += 8) {
    Eight g, u;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      g.values[i] = gates[first + i], u.values[i] = kGated ? up[first + i] : 0;
    g = activate_eight<kGated>(a, g, u);
#pragma unroll
    for (int i = 0; i < 8; ++i) gates[first + i] = g.values[i];
  }
}

}  // namespace nybl::hopper

// The activations of nybl/feed_forward.h, each accurate relative to its value.
#pragma once

#include <cstddef>

#include "cpu/micro/formats.h"

namespace nybl::cpu::micro {

template <class Isa>
struct Activations {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr auto kInfinity = __builtin_bit_cast(float, kInfinityBits);

  /// Unlike min and max instructions, this keeps a NaN.
  static Floats clamp(Floats value, float low, float high) {
    const Floats raised = value < low ? splat<Floats>(low) : value;
    return raised > high ? splat<Floats>(high) : raised;
  }

  static Floats magnitude(Floats x) { return as<Floats>(as<Words>(x) & ~kSignBit); }

  /// The highest power comes first.
  template <std::size_t kCount>
  static Floats polynomial(Floats x, const float (&coefficients)[kCount]) {
    auto sum = splat<Floats>(coefficients[0]);
    for (std::size_t i = 1; i < kCount; ++i) sum = Isa::fma(sum, x, splat<Floats>(coefficients[i]));
    return sum;
  }

  /// e^x = 2^n·e^r with |r| ≤ ln(2)/2, to a few units in the last place. It is Inf from 88.4 on,
  /// and never less than e^-87, which is as good as 0 next to the 1 in a sigmoid.
  static Floats exponential(Floats x) {
    constexpr float kLog2E = 0x1.715476p0F;
    constexpr float kLn2High = 0x1.62E4p-1F;  // Short enough for its product with n to be exact.
    constexpr float kLn2Low = 0x1.7F7D1Cp-20F;
    constexpr float kRounder = 0x1.8p23F + 127;  // Leaves n's biased exponent in the low bits.
    x = clamp(x, -87, 89);
    const Floats rounded = x * kLog2E + kRounder;
    const Floats n = rounded - kRounder;
    const Floats r = x - n * kLn2High - n * kLn2Low;
    return polynomial(r, {1.F / 5040, 1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1, 1}) *
           as<Floats>(as<Words>(rounded) << kMantissaBits);
  }

  static Floats times_sigmoid(Floats value, Floats x) { return value / (1.F + exponential(-x)); }

  /// cap·tanh(x/cap). Near 0 the formula with e^2x would cancel, so Taylor's series takes over.
  static Floats soft_cap(Floats x, float cap) {
    const Floats a = magnitude(x) / cap;
    const Floats near =
        x * polynomial(a * a, {-1382.F / 155925, 62.F / 2835, -17.F / 315, 2.F / 15, -1.F / 3, 1});
    const Floats far = cap * (1.F - 2.F / (exponential(a + a) + 1.F));
    return a < 0.4F ? near : x < 0 ? -far : far;
  }

  /// Φ(−a) = t·P(t)·e^(−a²/2) with t = 1/(1 + a/4). P is a minimax fit up to a = 13.5, to 6e-8.
  static Floats normal_distribution(Floats x) {
    const Floats t = 1.F / (1.F + magnitude(x) / 4);
    const Floats fit =
        polynomial(t, {0.0262918156F, -0.155622616F, 0.302056432F, -0.212736636F, 0.206697121F,
                       0.0307549052F, 0.104323931F, 0.0984323323F, 0.0998026952F});
    const Floats tail = t * fit / exponential(x * x / 2);
    return x < 0 ? tail : 1.F - tail;
  }

  static Floats f(const Activation& activation, Floats gate) {
    constexpr float kTwiceRoot2OverPi = 1.5957691216F;  // 1 + tanh(z) = 2·sigmoid(2z)
    const Floats g = clamp(gate, -kInfinity, activation.limit);
    switch (activation.kind) {
      case ActivationKind::silu:
        return times_sigmoid(g, activation.alpha * g);
      case ActivationKind::gelu:
        return g * normal_distribution(g);
      case ActivationKind::gelu_tanh:
        return times_sigmoid(g, kTwiceRoot2OverPi * g * (1.F + 0.044715F * g * g));
      case ActivationKind::relu2:
        return g < 0 ? Floats{} : g * g;
      case ActivationKind::situ:
        return times_sigmoid(soft_cap(g, activation.gate_cap), g);
      case ActivationKind::swiglustep:
        return clamp(times_sigmoid(gate, activation.alpha * gate), -kInfinity, activation.limit);
    }
    __builtin_trap();
  }

  static void run(const Activation& activation, const float* up, int rows, float* __restrict gate) {
    for (int i = 0; i < rows * kSlabFeatures; i += kLanes<Isa>) {
      Floats h = f(activation, load<Floats>(gate + i));
      if (up != nullptr) {
        Floats u = clamp(load<Floats>(up + i), -activation.limit, activation.limit);
        if (activation.kind == ActivationKind::situ) u = soft_cap(u, activation.up_cap);
        h *= u + activation.up_offset;
      }
      store(gate + i, h);
    }
  }
};

}  // namespace nybl::cpu::micro

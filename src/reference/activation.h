// The two factors of a block's hidden value, straight from their formulas.
#pragma once

#include <cmath>
#include <numbers>

#include "formats/table.h"
#include "nybl/feed_forward.h"

namespace nybl::reference {

/// Unlike `std::fmin`, it lets a NaN through.
inline double at_most(double value, double limit) { return value > limit ? limit : value; }

inline double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

inline double activate(double gate, const Activation& activation) {
  using std::numbers::pi;
  const double g = at_most(gate, activation.limit);
  switch (activation.kind) {
    case ActivationKind::silu:
      return g * sigmoid(activation.alpha * g);
    case ActivationKind::gelu:
      return g / 2 * std::erfc(-g / std::numbers::sqrt2);
    case ActivationKind::gelu_tanh:
      return g / 2 * (1 + std::tanh(std::sqrt(2 / pi) * (g + 0.044715 * g * g * g)));
    case ActivationKind::relu2:
      return g < 0 ? 0 : g * g;
    case ActivationKind::situ:
      return activation.gate_cap * std::tanh(g / activation.gate_cap) * sigmoid(g);
    case ActivationKind::swiglustep:
      return at_most(gate * sigmoid(activation.alpha * gate), activation.limit);
  }
  core::unknown_case();
}

inline double up_factor(double up, const Activation& activation) {
  const double u = std::copysign(at_most(std::abs(up), activation.limit), up);
  const double cap = activation.up_cap;
  return (activation.kind == ActivationKind::situ ? cap * std::tanh(u / cap) : u) +
         activation.up_offset;
}

}  // namespace nybl::reference

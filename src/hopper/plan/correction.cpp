#include "hopper/plan/correction.h"

#include <algorithm>
#include <cmath>
#include <cstddef>

namespace nybl::hopper {
namespace {

using Units = std::array<float, 64>;

struct Input {
  float lowest;  ///< Of the plans that were timed.
  float highest;
  Units weights;
};

struct Network {
  std::array<Input, std::tuple_size_v<Traits>> inputs;
  Units biases;
  Units outputs;
  float output_bias;
};

constexpr Network kNetwork =
#include "hopper/plan/correction.inc"
    ;

}  // namespace

double correction(const Traits& traits) {
  Units units = kNetwork.biases;
  for (std::size_t i = 0; i < traits.size(); ++i) {
    const Input& input = kNetwork.inputs[i];
    const float above =
        std::clamp(static_cast<float>(traits[i]), input.lowest, input.highest) - input.lowest;
    for (std::size_t unit = 0; unit < units.size(); ++unit)
      units[unit] += above * input.weights[unit];
  }
  float sum = kNetwork.output_bias;
  for (std::size_t unit = 0; unit < units.size(); ++unit) {
    sum += std::max(units[unit], 0.0F) * kNetwork.outputs[unit];
  }
  return std::exp(std::tanh(sum) / 2);
}

}  // namespace nybl::hopper

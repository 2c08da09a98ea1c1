#include "support/random.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <vector>

#include "core/arithmetic.h"
#include "support/floats.h"
#include "support/tensors.h"

namespace nybl::support {
namespace {

using Draw = std::function<double()>;

/// Later elements are picked from the first `kPoolSize`, which costs far less than drawing them.
template <class Element>
void fill_as(Random& random, const MutableTensor& tensor, const Draw& draw) {
  constexpr std::uint64_t kPoolSize = 1 << 16;
  std::vector<Element> pool(std::min<std::uint64_t>(element_count(tensor), kPoolSize));
  if (pool.empty()) return;
  for (Element& element : pool) store(&element, tensor.dtype, draw());

  Dims shape{1, 1, 1};
  Dims strides{};
  std::copy_n(tensor.shape.begin(), tensor.rank, shape.end() - tensor.rank);
  std::copy_n(tensor.strides.begin(), tensor.rank, strides.end() - tensor.rank);
  const int inner = strides[1] == 1 ? 1 : 2;
  const int outer = 3 - inner;
  std::uint64_t done = 0;
  std::uint64_t picks = 0;
  for (std::int64_t line = 0; line < shape[0] * shape[outer]; ++line) {
    Element* const first = static_cast<Element*>(tensor.data) + line / shape[outer] * strides[0] +
                           line % shape[outer] * strides[outer];
    for (std::int64_t i = 0; i < shape[inner]; ++i, ++done, picks /= kPoolSize) {
      if (done % 4 == 0) picks = random.bits();
      first[i * strides[inner]] = pool[done < kPoolSize ? done : picks % kPoolSize];
    }
  }
}

void fill(Random& random, const MutableTensor& tensor, const Draw& draw) {
  const int size = core::byte_size(tensor.dtype);
  if (size == 1) fill_as<std::uint8_t>(random, tensor, draw);
  if (size == 2) fill_as<std::uint16_t>(random, tensor, draw);
  if (size == 4) fill_as<std::uint32_t>(random, tensor, draw);
  if (size == 8) fill_as<std::uint64_t>(random, tensor, draw);
}

}  // namespace

std::uint64_t Random::bits() {  // SplitMix64
  state_ += 0x9E3779B97F4A7C15U;
  std::uint64_t mixed = (state_ ^ (state_ >> 30)) * 0xBF58476D1CE4E5B9U;
  mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EBU;
  return mixed ^ (mixed >> 31);
}

std::int64_t Random::integer(std::int64_t low, std::int64_t high) {
  return low + static_cast<std::int64_t>(bits() % static_cast<std::uint64_t>(high - low + 1));
}

double Random::uniform() { return static_cast<double>((bits() >> 11) + 1) * 0x1p-53; }

double Random::normal() {
  const double radius = std::sqrt(-2 * std::log(uniform()));
  return radius * std::cos(2 * std::numbers::pi * uniform());
}

void Random::fill_normal(const MutableTensor& tensor, double deviation) {
  fill(*this, tensor, [&] { return deviation * normal(); });
}

void Random::fill_integers(const MutableTensor& tensor, std::int64_t low, std::int64_t high) {
  fill(*this, tensor, [&] { return static_cast<double>(integer(low, high)); });
}

void Random::fill_mxfp4(const MutableMXFP4& q, ScaleRange scales) {
  fill_integers(q.codes, 0, 255);
  fill_integers(q.scales, scales[0], scales[1]);
}

Distribution Distribution::of_weights(std::int64_t k) {
  const double deviation = 1 / std::sqrt(std::max<std::int64_t>(k, 1));
  const Distribution usual;
  const auto shift =
      static_cast<int>(std::lround(std::log2(deviation / usual.root_mean_square(DType::mxfp4))));
  return {deviation, {usual.scales[0] + shift, usual.scales[1] + shift}};
}

double Distribution::root_mean_square(DType format) const {
  if (format != DType::mxfp4) return deviation;
  constexpr double kMeanSquareOfCodes = (0.25 + 1 + 2.25 + 4 + 9 + 16 + 36) / 8;
  double sum = 0;
  for (int scale = scales[0]; scale <= scales[1]; ++scale) {
    sum += std::ldexp(kMeanSquareOfCodes, 2 * (scale - 127));
  }
  return std::sqrt(sum / (scales[1] - scales[0] + 1));
}

}  // namespace nybl::support

#include "support/random.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <vector>

#include "core/arithmetic.h"
#include "formats/small_floats.h"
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

constexpr double kMeanSquareOfE2M1 = (0.25 + 1 + 2.25 + 4 + 9 + 16 + 36) / 8;

/// Between 1/2 and 2 times a constant, with a mean square of 1.
double spread(Random& random) { return std::exp2(2 * random.uniform() - 1) / 1.163; }

double e4m3_byte(double value) { return core::E4M3::narrow(static_cast<float>(value)); }

void fill_fp8(Random& random, const Parts& q, double deviation) {
  constexpr double kValues = 110;  // As when a block's largest is 448.
  fill(random, q.values, [&] { return e4m3_byte(kValues * random.normal()); });
  if (q.scales.dtype == DType::f32) {
    return fill(random, q.scales, [&] { return deviation / kValues * spread(random); });
  }
  const std::int64_t byte = 127 + std::lround(std::log2(deviation / kValues));
  random.fill_integers(q.scales, byte - 2, byte);
}

void fill_nvfp4(Random& random, const Parts& q, double deviation) {
  constexpr double kScales = 200;
  const double global_scale = deviation / kScales / std::sqrt(kMeanSquareOfE2M1);
  random.fill_integers(q.values, 0, 255);
  fill(random, q.scales, [&] { return e4m3_byte(kScales * spread(random)); });
  fill(random, q.extra, [&] { return global_scale * spread(random); });
}

void fill_int4(Random& random, const Parts& q, const Distribution& distribution) {
  const auto [low, high] = q.format.scaling.has_zeros ? distribution.zeros : std::array{8, 8};
  const auto variance = [](int count) { return (count * count - 1) / 12.0; };
  const double steps = std::sqrt(variance(16) + variance(high - low + 1));
  random.fill_integers(q.values, 0, 255);
  fill(random, q.scales, [&] { return distribution.deviation / steps * spread(random); });
  if (q.format.scaling.has_zeros) random.fill_integers(q.extra, low, high);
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

void Random::fill_operand(const Parts& parts, const Distribution& distribution) {
  const DType dtype = parts.format.dtype;
  if (dtype == DType::mxfp4) return fill_mxfp4({parts.values, parts.scales}, distribution.scales);
  if (dtype == DType::fp8) return fill_fp8(*this, parts, distribution.deviation);
  if (dtype == DType::nvfp4) return fill_nvfp4(*this, parts, distribution.deviation);
  if (dtype == DType::int4) return fill_int4(*this, parts, distribution);
  fill_normal(parts.values, distribution.deviation);
}

Distribution Distribution::of_weights(std::int64_t k) {
  const double deviation = 1 / std::sqrt(std::max<std::int64_t>(k, 1));
  const Distribution usual;
  const auto shift =
      static_cast<int>(std::lround(std::log2(deviation / usual.root_mean_square(DType::mxfp4))));
  return {deviation, {usual.scales[0] + shift, usual.scales[1] + shift}, {6, 9}};
}

double Distribution::root_mean_square(DType format) const {
  if (format != DType::mxfp4) return deviation;
  double sum = 0;
  for (int scale = scales[0]; scale <= scales[1]; ++scale) {
    sum += std::ldexp(kMeanSquareOfE2M1, 2 * (scale - 127));
  }
  return std::sqrt(sum / (scales[1] - scales[0] + 1));
}

}  // namespace nybl::support

#include "support/random.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>

#include "core/arithmetic.h"
#include "support/floats.h"

namespace nybl::support {
namespace {

constexpr std::int64_t kPoolSize = 1 << 16;

/// Draws elements from the first `kPoolSize`, which costs far less than making each anew.
template <class Element>
void fill_from_pool(Random& random, std::byte* data, std::int64_t count) {
  auto* elements = reinterpret_cast<Element*>(data);
  std::uint64_t picks = 0;
  for (std::int64_t i = kPoolSize; i < count; ++i, picks /= kPoolSize) {
    if (i % 4 == 0) picks = random.bits();
    elements[i] = elements[picks % kPoolSize];
  }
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

template <class Draw>
void Random::fill(const OwnedTensor& tensor, Draw draw) {
  const DType dtype = tensor.view().dtype;
  const int size = core::byte_size(dtype);
  const std::int64_t count = element_count(tensor.view());
  std::byte* data = tensor.memory().data();
  for (std::int64_t i = 0; i < std::min(count, kPoolSize); ++i) {
    store(data + i * size, dtype, draw());
  }
  if (size == 1) fill_from_pool<std::uint8_t>(*this, data, count);
  if (size == 2) fill_from_pool<std::uint16_t>(*this, data, count);
  if (size == 4) fill_from_pool<std::uint32_t>(*this, data, count);
  if (size == 8) fill_from_pool<std::uint64_t>(*this, data, count);
}

void Random::fill_normal(const OwnedTensor& tensor, double deviation) {
  fill(tensor, [&] { return deviation * normal(); });
}

void Random::fill_integers(const OwnedTensor& tensor, std::int64_t low, std::int64_t high) {
  fill(tensor, [&] { return static_cast<double>(integer(low, high)); });
}

void Random::fill_bytes(const OwnedTensor& tensor) {
  const DeviceMemory& memory = tensor.memory();
  for (std::size_t done = 0; done < memory.size(); done += sizeof(std::uint64_t)) {
    const std::uint64_t word = bits();
    std::memcpy(memory.data() + done, &word, std::min(sizeof word, memory.size() - done));
  }
}

}  // namespace nybl::support

#include "tests/support/test_tensor.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "support/floats.h"

namespace nybl::test {
namespace {

/// One run of the last dimension.
struct Row {
  std::int64_t number;
  Dims index;
  std::uint8_t* first;
  std::int64_t step;  ///< In bytes.
  std::int64_t length;
};

}  // namespace

const char* name(DType dtype) {
  constexpr std::array kNames{"bf16", "f16",   "f32", "f64",   "u8",  "i32",
                              "i64",  "mxfp4", "fp8", "nvfp4", "int4"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

std::ostream& operator<<(std::ostream& out, const Layout& layout) {
  if (layout.transposed) out << " transposed";
  if (layout.padding != 0) out << " padding=" << layout.padding;
  if (layout.offset != 0) out << " offset=" << layout.offset;
  if (layout.step != 1) out << " step=" << layout.step;
  if (layout.rows_reversed) out << " rows_reversed";
  if (layout.cols_reversed) out << " cols_reversed";
  return out << (layout.broadcast ? " broadcast" : "");
}

Layout random_layout(Random& random, bool may_broadcast) {
  const auto one_in = [&](int count) { return random.integer(1, count) == 1; };
  if (one_in(2)) return {};
  return {.transposed = one_in(3),
          .padding = pick<int>(random, {0, 1, 3, 16, 64}),
          .offset = pick<int>(random, {0, 0, 1, 3, 16}),
          .step = one_in(6) ? 2 : 1,
          .rows_reversed = one_in(6),
          .cols_reversed = one_in(8),
          .broadcast = one_in(8) && may_broadcast};
}

TestTensor::TestTensor(Device device, DType dtype, const Shape& shape, const Layout& layout) {
  const int rank = static_cast<int>(shape.size());
  std::vector<int> innermost_first;
  for (int dim = rank - 1; dim >= 0; --dim) innermost_first.push_back(dim);
  if (layout.transposed && rank > 1) std::swap(innermost_first[0], innermost_first[1]);

  host_.dtype = dtype;
  host_.rank = rank;
  std::int64_t stride = layout.step;
  std::int64_t span = 1;
  std::int64_t origin = 0;
  for (const int dim : innermost_first) {
    const std::int64_t step = layout.broadcast && dim == 0 ? 0 : stride;
    const bool reversed =
        dim == rank - 1 ? layout.cols_reversed : dim == rank - 2 && layout.rows_reversed;
    host_.shape[dim] = shape[dim];
    host_.strides[dim] = reversed ? -step : step;
    span += step * (shape[dim] - 1);
    origin += reversed ? step * (shape[dim] - 1) : 0;
    stride = stride * shape[dim] + layout.padding;
  }
  if (support::element_count(host_) == 0) span = origin = 0;

  const std::int64_t element = core::byte_size(dtype);
  image_ = std::make_shared<Bytes>(span * element, kPoison);
  memory_ = GuardedMemory(device, image_->size(), layout.offset * element);
  host_.data = image_->data() + origin * element;
  view_ = host_;
  view_.device = device;
  view_.data = span == 0 ? nullptr : memory_.data() + origin * element;
}

void TestTensor::upload() const {
  if (image_) memory_.write(image_->data());
}

void TestTensor::download() const { memory_.read(image_->data()); }

template <class Visit>
void TestTensor::for_each_row(Visit visit) const {
  const std::int64_t count = image_ ? support::element_count(host_) : 0;
  if (count == 0) return;
  const int last = host_.rank - 1;
  const int element = core::byte_size(host_.dtype);
  // Rows that are broadcast share their memory.
#pragma omp parallel for if (count > 1 << 15 && host_.strides[0] != 0)
  for (std::int64_t number = 0; number < count / host_.shape[last]; ++number) {
    Row row{number,
            {},
            static_cast<std::uint8_t*>(host_.data),
            host_.strides[last] * element,
            host_.shape[last]};
    std::int64_t rest = number;
    for (int dim = last - 1; dim >= 0; --dim) {
      row.index[dim] = rest % host_.shape[dim];
      rest /= host_.shape[dim];
      row.first += row.index[dim] * host_.strides[dim] * element;
    }
    visit(row);
  }
}

void TestTensor::fill(double value) const {
  std::array<std::uint8_t, sizeof(double)> pattern{};
  support::store(pattern.data(), host_.dtype, value);
  const int element = core::byte_size(host_.dtype);
  for_each_row([&](const Row& row) {
    for (int byte = 0; byte < element; ++byte) {
      for (std::int64_t k = 0; k < row.length; ++k) row.first[k * row.step + byte] = pattern[byte];
    }
  });
}

void TestTensor::fill(const std::function<double(const Dims&)>& value) const {
  for_each_row([&](Row row) {
    for (std::int64_t& k = row.index[host_.rank - 1]; k < row.length; ++k) {
      support::store(row.first + k * row.step, host_.dtype, value(row.index));
    }
  });
}

void TestTensor::fill(Data data, Random& random, double deviation) const {
  if (data == Data::ones) return fill(1.0);
  if (data == Data::integers) return random.fill_integers(host_, -2, 1);
  random.fill_normal(host_, deviation);
}

Bytes TestTensor::bytes() const {
  const int element = core::byte_size(host_.dtype);
  Bytes result(support::element_count(host_) * element);
  for_each_row([&](const Row& row) {
    for (std::int64_t k = 0; k < row.length; ++k) {
      std::memcpy(&result[(row.number * row.length + k) * element], row.first + k * row.step,
                  element);
    }
  });
  return result;
}

bool TestTensor::surroundings_intact() const {
  if (!memory_.bands_intact()) return false;
  const int element = core::byte_size(host_.dtype);
  if (std::ssize(*image_) == support::element_count(host_) * element) return true;
  Bytes gaps = *image_;
  for_each_row([&](const Row& row) {
    std::uint8_t* const first = gaps.data() + (row.first - image_->data());
    for (std::int64_t k = 0; k < row.length; ++k)
      std::memset(first + k * row.step, kPoison, element);
  });
  return gaps == Bytes(gaps.size(), kPoison);
}

bool TestTensor::unchanged() const {
  if (!image_) return true;
  Bytes now(image_->size());
  memory_.read(now.data());
  return now == *image_ && memory_.bands_intact();
}

}  // namespace nybl::test

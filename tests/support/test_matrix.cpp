#include "tests/support/test_matrix.h"

#include <cmath>
#include <span>

#include "formats/mxfp4.h"
#include "nybl/pack.h"
#include "nybl/reference.h"
#include "support/floats.h"

namespace nybl::test {
namespace {

bool is_shuffled(Storage storage) { return storage >= Storage::preshuffled; }

bool is_packed(Storage storage) {
  return storage == Storage::packed || storage == Storage::preshuffled_then_packed;
}

template <class Offset>
void scatter(const TestTensor& plain, const TestTensor& shuffled, Offset offset) {
  const MutableTensor& from = plain.host();
  const MutableTensor& to = shuffled.host();
  const int row = from.rank - 2;
  const Bytes bytes = plain.bytes();
  for (std::int64_t index = 0; index < std::ssize(bytes); ++index) {
    const std::int64_t line = index / from.shape[row + 1];
    const std::int64_t place =
        offset(line % from.shape[row], index % from.shape[row + 1], to.shape[row + 1]);
    static_cast<std::uint8_t*>(to.data)[line / from.shape[row] * to.strides[0] + place] =
        bytes[index];
  }
  shuffled.upload();
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const MatrixSpec& spec) {
  out << '(' << name(spec.dtype) << (is_shuffled(spec.storage) ? " preshuffled" : "")
      << (is_packed(spec.storage) ? " packed" : "") << spec.layout;
  if (spec.dtype == DType::mxfp4) {
    out << "; scales " << spec.low_scale << ".." << spec.high_scale << spec.scale_layout;
  }
  return out << ')';
}

MatrixSpec random_matrix(Random& random, DType dtype, bool may_pack) {
  return {.dtype = dtype,
          .storage = may_pack && random.integer(0, 1) == 1 ? Storage::packed : Storage::plain,
          .layout = random_layout(random),
          .scale_layout = random_layout(random)};
}

TestMatrix::TestMatrix(Device device, const MatrixSpec& spec, const Shape& shape)
    : spec_(spec), shape_(shape) {
  Shape stored = shape;
  if (is_mxfp4()) stored.back() /= 2;
  values_ = TestTensor(device, is_mxfp4() ? DType::u8 : spec.dtype, stored, spec.layout);
  if (is_mxfp4()) {
    Shape blocks = shape;
    blocks.back() = core::ceil_div(shape.back(), 32);
    scales_ = TestTensor(device, DType::u8, blocks, spec.scale_layout);
    if (is_shuffled(spec.storage)) {
      // As aiter pads them; the padding stays poison.
      blocks.end()[-2] =
          core::round_up(blocks.end()[-2], spec.scale_layout.padding != 0 ? 256 : 32);
      blocks.back() = core::round_up(blocks.back(), 8);
      shuffled_codes_ = TestTensor(device, DType::u8, stored);
      shuffled_scales_ = TestTensor(device, DType::u8, blocks);
    }
  }
  if (is_packed(spec.storage)) {
    storage_ = GuardedMemory(device, packed_size(unpacked()), 0, kBufferAlignment);
  }
}

void TestMatrix::fill(Data data, Random& random, double deviation) const {
  if (!is_mxfp4()) return values_.fill(data, random, deviation);
  if (data == Data::ones) {
    values_.fill(0x22);
    scales_.fill(127);
  } else {
    random.fill_mxfp4({values_.host(), scales_.host()}, {spec_.low_scale, spec_.high_scale});
  }
}

void TestMatrix::zero_columns(std::int64_t first, std::int64_t last) const {
  const std::int64_t per_value = is_mxfp4() ? 2 : 1;
  values_.fill([&](const Dims& index) {
    const std::int64_t col = index[shape_.size() - 1] * per_value;
    return col >= first && col < last ? 0 : values_.get(index);
  });
}

void TestMatrix::shuffle() const {
  scatter(values_, shuffled_codes_, core::shuffled_code_offset);
  scatter(scales_, shuffled_scales_, core::shuffled_scale_offset);
}

void TestMatrix::upload() {
  values_.upload();
  scales_.upload();
  if (is_shuffled(spec_.storage)) shuffle();
  if (is_packed(spec_.storage)) {
    const support::DeviceStream stream(values_.view().device);
    packed_ = pack(unpacked(), storage_.buffer(), stream.get());
    stream.synchronize();
    if (!storage_.bands_intact()) throw Error("pack wrote outside its storage");
  }
}

Operand TestMatrix::host() const {
  if (is_mxfp4()) return MXFP4{values_.host(), scales_.host()};
  return Tensor(values_.host());
}

Operand TestMatrix::unpacked() const {
  if (!is_mxfp4()) return Tensor(values_.view());
  if (!is_shuffled(spec_.storage)) return MXFP4{values_.view(), scales_.view()};
  return MXFP4{shuffled_codes_.view(), shuffled_scales_.view(), true};
}

Operand TestMatrix::view() const {
  return is_packed(spec_.storage) ? Operand(packed_.value()) : unpacked();
}

support::OwnedTensor TestMatrix::magnitudes() const {
  support::OwnedTensor result(DType::f32, shape_);
  const std::span all(static_cast<float*>(result.view().data),
                      support::element_count(result.view()));
  if (is_mxfp4()) {
    reference::dequantize(std::get<MXFP4>(host()), result.view());
  } else {
    const Bytes bytes = values_.bytes();
    const int element = core::byte_size(spec_.dtype);
#pragma omp parallel for if (all.size() > 1 << 15)
    for (std::size_t index = 0; index < all.size(); ++index) {
      all[index] = static_cast<float>(support::load(&bytes[index * element], spec_.dtype));
    }
  }
  for (float& value : all) value = std::abs(value);
  return result;
}

Operand slice_rows(const Operand& operand, std::int64_t first, std::int64_t count,
                   std::int64_t step) {
  const auto rows = [&](const Tensor& t) { return slice(t, t.rank - 2, first, count, step); };
  if (const auto* q = std::get_if<MXFP4>(&operand)) return MXFP4{rows(q->codes), rows(q->scales)};
  return rows(std::get<Tensor>(operand));
}

std::optional<Tensor> if_present(const MutableTensor& tensor) {
  return tensor.rank == 0 ? std::nullopt : std::optional<Tensor>(tensor);
}

}  // namespace nybl::test

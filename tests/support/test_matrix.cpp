#include "tests/support/test_matrix.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "formats/mxfp4.h"
#include "formats/small_floats.h"
#include "nybl/pack.h"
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
  if (spec.format().is_scaled()) {
    const auto [block, dtype, has_zeros] = spec.format().scaling;
    const auto side = [](int size) { return size == kWhole ? "all" : std::to_string(size); };
    out << "; " << name(dtype) << " scales for " << side(block.rows) << 'x' << side(block.cols)
        << (has_zeros ? " with zeros" : "") << spec.scale_layout;
  }
  return out << ')';
}

MatrixSpec random_matrix(Random& random, const Format& format, bool may_pack) {
  return {.dtype = format.dtype,
          .storage = may_pack && random.integer(0, 1) == 1 ? Storage::packed : Storage::plain,
          .layout = random_layout(random),
          .scale_layout = random_layout(random),
          .scaling = format.scaling};
}

TestMatrix::TestMatrix(Device device, const MatrixSpec& spec, const Shape& shape)
    : spec_(spec), format_(spec.format().for_shape(shape)), shape_(shape) {
  const std::vector<support::PartShape> parts = part_shapes(spec.format(), shape);
  values_ = TestTensor(device, parts[0].dtype, parts[0].shape, spec.layout);
  if (parts.size() > 1)
    scales_ = TestTensor(device, parts[1].dtype, parts[1].shape, spec.scale_layout);
  // Zeros need not lie as the scales do.
  if (parts.size() > 2) extra_ = TestTensor(device, parts[2].dtype, parts[2].shape, spec.layout);
  if (is_shuffled(spec.storage)) {
    // As aiter pads them; the padding stays poison.
    Shape blocks = parts[1].shape;
    blocks.end()[-2] = core::round_up(blocks.end()[-2], spec.scale_layout.padding != 0 ? 256 : 32);
    blocks.back() = core::round_up(blocks.back(), 8);
    shuffled_codes_ = TestTensor(device, DType::u8, parts[0].shape);
    shuffled_scales_ = TestTensor(device, DType::u8, blocks);
  }
  if (is_packed(spec.storage)) {
    storage_ = GuardedMemory(device, packed_size(unpacked()), 0, kBufferAlignment);
  }
}

void TestMatrix::fill(Data data, Random& random, double deviation) const {
  if (!format_.is_quantized()) return values_.fill(data, random, deviation);
  if (data != Data::ones) return fill(random, {deviation, {spec_.low_scale, spec_.high_scale}});
  constexpr int kE4m3One = 0x38;
  const DType dtype = format_.dtype;
  values_.fill(dtype == DType::fp8 ? kE4m3One : dtype == DType::int4 ? 0x99 : 0x22);
  scales_.fill(dtype == DType::nvfp4 ? kE4m3One : format_.scaling.dtype == DType::u8 ? 127 : 1);
  extra_.fill(dtype == DType::nvfp4 ? 1 : 8);
}

void TestMatrix::fill(Random& random, const support::Distribution& distribution) const {
  random.fill_operand(host_parts(), distribution);
}

void TestMatrix::multiply_scales(const std::function<double(const Dims&)>& factor) const {
  scales_.fill([&](const Dims& block) -> double {
    const double stored = scales_.get(block);
    const double by = factor(block);
    if (format_.scaling.dtype != DType::u8) return stored * by;
    if (format_.dtype == DType::nvfp4) {
      const float scale = core::E4M3::widen(static_cast<std::uint32_t>(stored));
      return core::E4M3::narrow(scale * static_cast<float>(by));
    }
    return std::isnan(by) ? 255 : by == 0 ? stored : stored + std::ilogb(by);
  });
}

void TestMatrix::shift(int power) const {
  if (format_.is_quantized() && format_.dtype != DType::nvfp4) {
    return multiply_scales([&](const Dims&) { return std::exp2(power); });
  }
  const TestTensor& floats = format_.is_quantized() ? extra_ : values_;
  floats.fill([&](const Dims& at) { return std::ldexp(floats.get(at), power); });
}

void TestMatrix::zero_columns(std::int64_t first, std::int64_t last) const {
  const std::int64_t per_value = format_.is_quantized() && format_.dtype != DType::fp8 ? 2 : 1;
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
  for (const TestTensor& tensor : tensors()) tensor.upload();
  if (is_shuffled(spec_.storage)) shuffle();
  if (is_packed(spec_.storage)) {
    const support::DeviceStream stream(values_.view().device);
    packed_ = pack(unpacked(), storage_.buffer(), stream.get());
    stream.synchronize();
    if (!storage_.bands_intact()) throw Error("pack wrote outside its storage");
  }
}

bool TestMatrix::unchanged() const {
  return std::ranges::all_of(tensors(), &TestTensor::unchanged);
}

Operand TestMatrix::unpacked() const {
  if (!is_shuffled(spec_.storage)) return plain_parts().operand();
  return MXFP4{shuffled_codes_.view(), shuffled_scales_.view(), true};
}

Operand TestMatrix::view() const {
  return is_packed(spec_.storage) ? Operand(packed_.value()) : unpacked();
}

support::OwnedTensor TestMatrix::magnitudes() const {
  support::OwnedTensor result = format_.is_quantized() ? support::widen(host(), shape_)
                                                       : support::OwnedTensor(DType::f32, shape_);
  const std::span all(static_cast<float*>(result.view().data),
                      support::element_count(result.view()));
  if (!format_.is_quantized()) {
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
  if (const auto* q = std::get_if<NVFP4>(&operand))
    return NVFP4{rows(q->codes), rows(q->scales), q->global_scale};
  if (const auto* q = std::get_if<INT4>(&operand)) {
    return INT4{rows(q->codes), rows(q->scales),
                q->zeros ? std::optional(rows(*q->zeros)) : std::nullopt};
  }
  if (const auto* q = std::get_if<FP8>(&operand)) {
    if (q->block.rows == 1) return FP8{rows(q->values), rows(q->scales), q->block};
    const int height = q->block.rows / static_cast<int>(step);
    return FP8{
        rows(q->values),
        slice(q->scales, q->scales.rank - 2, first / q->block.rows, core::ceil_div(count, height)),
        {height, q->block.cols}};
  }
  return rows(std::get<Tensor>(operand));
}

std::optional<Tensor> if_present(const MutableTensor& tensor) {
  return tensor.rank == 0 ? std::nullopt : std::optional<Tensor>(tensor);
}

}  // namespace nybl::test

#include "support/format.h"

#include <algorithm>
#include <string>
#include <variant>

#include "core/arithmetic.h"
#include "nybl/reference.h"

namespace nybl::support {

Format::Format(DType type) : dtype(type) {
  if (type == DType::fp8) scaling = {{128, 128}, DType::f32};
  if (type == DType::nvfp4) scaling = {{1, 16}, DType::u8};
  if (type == DType::int4) scaling = {{1, 32}, DType::bf16};
}

std::int64_t Format::fit(std::int64_t k) const {
  if (!is_quantized() || dtype == DType::fp8) return k;
  const bool has_groups = dtype == DType::int4 && scaling.block.cols != kWhole;
  return core::round_up(k, has_groups ? scaling.block.cols : 2);
}

Format Format::for_shape(const Shape& shape) const {
  if (!is_scaled()) return *this;
  Format result = *this;
  auto& [rows, cols] = result.scaling.block;
  if (rows == kWhole) rows = std::max(static_cast<int>(shape.end()[-2]), 1);
  if (cols == kWhole) cols = std::max(static_cast<int>(shape.back()), 1);
  return result;
}

std::vector<PartShape> part_shapes(const Format& format, const Shape& shape) {
  if (!format.is_quantized()) return {{format.dtype, shape}};
  const std::int64_t k = shape.back();
  if (format.fit(k) != k) {
    const std::int64_t step = format.fit(1);
    throw Error((step == 2 ? "four-bit formats need an even K"
                           : "groups of " + std::to_string(step) + " must divide K") +
                ", got " + std::to_string(k));
  }
  const auto count = [&](Block block) {
    Shape blocks = shape;
    blocks.end()[-2] = core::ceil_div(shape.end()[-2], block.rows);
    blocks.back() = core::ceil_div(k, block.cols);
    return blocks;
  };
  const Scaling scaling = format.is_scaled() ? format.for_shape(shape).scaling : Scaling{{1, 32}};
  std::vector<PartShape> parts{{DType::u8, format.dtype == DType::fp8 ? shape : count({1, 2})},
                               {scaling.dtype, count(scaling.block)}};
  if (scaling.has_zeros) parts.push_back({DType::u8, count(scaling.block)});
  if (format.dtype == DType::nvfp4) {
    parts.push_back({DType::f32, {shape.size() == 3 ? shape[0] : 1}});
  }
  return parts;
}

Operand Parts::operand() const {
  if (!format.is_quantized()) return Tensor(values);
  if (format.dtype == DType::mxfp4) return MXFP4{values, scales};
  const MutableScaled q = scaled();
  if (const auto* fp8 = std::get_if<MutableFP8>(&q)) return FP8(*fp8);
  if (const auto* nvfp4 = std::get_if<MutableNVFP4>(&q)) return NVFP4(*nvfp4);
  return INT4(std::get<MutableINT4>(q));
}

MutableScaled Parts::scaled() const {
  if (format.dtype == DType::fp8) return MutableFP8{values, scales, format.scaling.block};
  if (format.dtype == DType::int4) {
    return MutableINT4{values, scales,
                       format.scaling.has_zeros ? std::optional(extra) : std::nullopt};
  }
  if (format.dtype != DType::nvfp4) throw Error("expected FP8, NVFP4 or INT4");
  MutableTensor global_scale = extra;
  global_scale.rank = values.rank - 2;
  return MutableNVFP4{values, scales, global_scale};
}

Scaled as_scaled(const Operand& operand) {
  if (const auto* fp8 = std::get_if<FP8>(&operand)) return *fp8;
  if (const auto* nvfp4 = std::get_if<NVFP4>(&operand)) return *nvfp4;
  return std::get<INT4>(operand);
}

OwnedTensor widen(const Operand& operand, const Shape& shape) {
  OwnedTensor result(DType::f32, shape);
  if (const auto* floats = std::get_if<Tensor>(&operand)) {
    std::ranges::copy(values(*floats), static_cast<float*>(result.view().data));
  } else if (const auto* mxfp4 = std::get_if<MXFP4>(&operand)) {
    reference::dequantize(*mxfp4, result.view());
  } else {
    reference::dequantize(as_scaled(operand), result.view());
  }
  return result;
}

}  // namespace nybl::support

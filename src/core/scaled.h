// Reads and writes strided FP8, NVFP4 and INT4 an element at a time, on the host or on a GPU. A
// back end that loops over these has `quantize` and `dequantize` for all three.
#pragma once

#include "core/problem.h"
#include "formats/fp8.h"
#include "formats/int4.h"
#include "formats/nvfp4.h"

namespace nybl::core {

/// A run of this many elements that starts at a multiple of it lies in one block, in any format.
inline constexpr int kScaledRun = nvfp4::kBlockElements;

struct Index {
  std::int64_t group;
  std::int64_t row;
  std::int64_t col;
};

template <class T>
NYBL_HOST_DEVICE const T& element(const Array& array, Index at) {
  return static_cast<const T*>(array.data)[array.offset(at.group, at.row, at.col)];
}

template <class T>
NYBL_HOST_DEVICE T& element(const MutableArray& array, Index at) {
  return static_cast<T*>(array.data)[array.offset(at.group, at.row, at.col)];
}

/// The index, among the scales, of an element's block.
NYBL_HOST_DEVICE Index block_of(const Scaling& scaling, Index at) {
  return {at.group, static_cast<std::uint32_t>(at.row) / std::uint32_t(scaling.block.rows),
          static_cast<std::uint32_t>(at.col) / std::uint32_t(scaling.block.cols)};
}

/// What turns one block's codes into values, and back.
class BlockCodec {
 public:
  /// `q` is a `Matrix`, or a `Destination` whose scales have been written.
  template <class Quantized>
  NYBL_HOST_DEVICE BlockCodec(const Quantized& q, Index block)
      : format_(q.format), scale_type_(q.scaling.dtype), scale_(load_scale(q.scales, block)) {
    if (q.zeros.data != nullptr) zero_ = element<std::uint8_t>(q.zeros, block) & int4::kZeroMask;
    if (q.global_scales.data != nullptr) {
      global_scale_ = element<float>(q.global_scales, {0, 0, block.group});
    }
  }

  NYBL_HOST_DEVICE float scale() const { return scale_; }

  NYBL_HOST_DEVICE std::uint32_t encode(float value) const {
    switch (format_) {
      case Format::fp8:
        return fp8::encode(value, scale_);
      case Format::nvfp4:
        return nvfp4::encode(value, scale_, global_scale_);
      case Format::int4:
        return int4::encode(value, scale_, zero_);
      case Format::bf16:
      case Format::f16:
      case Format::f32:
      case Format::mxfp4:
        break;
    }
    return 0;
  }

  NYBL_HOST_DEVICE float decode(std::uint32_t code) const {
    switch (format_) {
      case Format::fp8:
        return fp8::decode(code, scale_);
      case Format::nvfp4:
        return nvfp4::decode(code, scale_, global_scale_);
      case Format::int4:
        return int4::decode(code, scale_, zero_, scale_type_);
      case Format::bf16:
      case Format::f16:
      case Format::f32:
      case Format::mxfp4:
        break;
    }
    return float_of(kNanBits);
  }

 private:
  template <class Scales>
  NYBL_HOST_DEVICE float load_scale(const Scales& scales, Index block) const {
    if (scale_type_ == DType::f32) return element<float>(scales, block);
    if (scale_type_ == DType::bf16) return Bf16::widen(element<std::uint16_t>(scales, block));
    if (scale_type_ == DType::f16) return F16::widen(element<std::uint16_t>(scales, block));
    const std::uint32_t byte = element<std::uint8_t>(scales, block);
    return format_ == Format::nvfp4 ? E4M3::widen(byte) : widen_e8m0(byte);
  }

  Format format_;
  DType scale_type_;
  float scale_;
  float global_scale_ = 1;
  int zero_ = int4::kSymmetricZero;
};

/// `values` of `bits` bits each, the low nibble first.
NYBL_HOST_DEVICE std::uint32_t load_code(const Array& values, int bits, Index at) {
  if (bits == 8) return element<std::uint8_t>(values, at);
  return element<std::uint8_t>(values, {at.group, at.row, at.col >> 1}) >> (at.col & 1) * 4 & 15;
}

/// Quantising starts with this, where `out` has global scales,
NYBL_HOST_DEVICE void store_global_scale(const Destination& out, std::int64_t group,
                                         const Range& matrix) {
  element<float>(out.global_scales, {0, 0, group}) = nvfp4::global_scale_for(matrix);
}

/// goes on with each block's scale and zero, and ends with `BlockCodec::encode`.
NYBL_HOST_DEVICE void store_scale(const Destination& out, Index block, const Range& range) {
  switch (out.format) {
    case Format::fp8:
      if (out.scaling.dtype == DType::f32) {
        element<float>(out.scales, block) = fp8::scale_for(range);
      } else {
        element<std::uint8_t>(out.scales, block) = fp8::power_for(fp8::scale_for(range));
      }
      return;
    case Format::nvfp4:
      element<std::uint8_t>(out.scales, block) =
          nvfp4::scale_for(range, element<float>(out.global_scales, {0, 0, block.group}));
      return;
    case Format::int4:
      element<std::uint16_t>(out.scales, block) = int4::scale_for(range, out.scaling);
      if (out.scaling.has_zeros) {
        Destination without_zeros = out;
        without_zeros.zeros = {};
        element<std::uint8_t>(out.zeros, block) =
            int4::zero_for(range, BlockCodec(without_zeros, block).scale());
      }
      return;
    case Format::bf16:
    case Format::f16:
    case Format::f32:
    case Format::mxfp4:
      return;
  }
}

}  // namespace nybl::core

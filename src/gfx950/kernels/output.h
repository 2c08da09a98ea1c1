// From FP32 sums to the caller's output: bias, rounding, strides and edges.
#pragma once

#include "gfx950/kernels/device.h"

namespace nybl::gfx950 {

/// Writes columns `col` to `col + 3`, as far as they exist, of any row.
class QuadWriter {
 public:
  NYBL_DEVICE QuadWriter(const OutputArguments& out, unsigned col)
      : out_(out), col_(col), count_(out.cols - static_cast<int>(col)) {
    if (out.bias == 0) return;
    for (int i = 0; i < kQuad; ++i) {
      if (i < count_) bias_[i] = load_bias((col + i) * out.bias_stride);
    }
  }

  NYBL_DEVICE void write(unsigned row, Quad sums) const {
    const int64_t index = row * out_.row_stride + col_ * out_.col_stride;
    switch (out_.type) {
      case FloatType::bf16:
        return store<__bf16>(index, sums + bias_);
      case FloatType::f16:
        return store<_Float16>(index, sums + bias_);
      default:
        return store<float>(index, sums + bias_);
    }
  }

 private:
  NYBL_DEVICE float load_bias(int64_t index) const {
    switch (out_.bias_type) {
      case FloatType::bf16:
        return global<__bf16>(out_.bias + 2 * index);
      case FloatType::f16:
        return global<_Float16>(out_.bias + 2 * index);
      default:
        return global<float>(out_.bias + 4 * index);
    }
  }

  template <class T>
  NYBL_DEVICE void store(int64_t index, Quad values) const {
    using Rounded = Vector<T, kQuad>;
    const Rounded rounded = __builtin_convertvector(values, Rounded);
    const uint64_t address = out_.address + sizeof(T) * index;
    if (count_ >= kQuad && out_.col_stride == 1 && address % sizeof(Rounded) == 0) {
      global<Rounded>(address) = rounded;
      return;
    }
    for (int i = 0; i < kQuad; ++i) {
      if (i < count_) global<T>(address + sizeof(T) * i * out_.col_stride) = rounded[i];
    }
  }

  OutputArguments out_;
  unsigned col_;
  int count_;
  Quad bias_ = 0;
};

}  // namespace nybl::gfx950

#pragma once

#include <cstdint>

#include "nybl/export.h"
#include "nybl/tensor.h"

namespace nybl {

/// With a block's largest magnitude written m·2^p, 1 ≤ m < 2, its scale is 2^(p−2), doubled when:
enum class Rounding : std::uint8_t {
  even,   ///< m ≥ 1.75
  floor,  ///< never
  rceil,  ///< m > 1.5
  ceil,   ///< m > 1
};

/// `x` is BF16, FP16 or FP32, [R, K] or [E, R, K], with K even.
NYBL_API void quantize(const Tensor& x, const MutableMXFP4& out, Rounding rounding = Rounding::even,
                       Stream stream = nullptr);

/// The block, the group, the type of the scales and whether there are zeros are those of `out`.
NYBL_API void quantize(const Tensor& x, const MutableScaled& out, Stream stream = nullptr);

/// `out` is BF16, FP16 or FP32. Values are worked out in FP32, and then rounded to it.
NYBL_API void dequantize(const MXFP4& q, const MutableTensor& out, Stream stream = nullptr);
NYBL_API void dequantize(const Scaled& q, const MutableTensor& out, Stream stream = nullptr);

}  // namespace nybl

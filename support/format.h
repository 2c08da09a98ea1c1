// The tensors that an operand of each format is made of.
#pragma once

#include <cstdint>
#include <vector>

#include "nybl/tensor.h"
#include "support/tensors.h"

namespace nybl::support {

/// The side of a block that is as long as the matrix, whatever its shape.
inline constexpr int kWhole = 0;

/// An operand's type and how it is scaled.
struct Format {
  Format() = default;
  /// FP8 gets FP32 scales for 128 x 128, and INT4 BF16 scales for groups of 32.
  Format(DType type);
  Format(DType type, const Scaling& how) : dtype(type), scaling(how) {}

  bool is_quantized() const { return dtype >= DType::mxfp4; }
  bool is_scaled() const { return dtype > DType::mxfp4; }
  /// The least K from `k` up that this format allows.
  std::int64_t fit(std::int64_t k) const;
  /// With no side left as `kWhole`.
  Format for_shape(const Shape& shape) const;

  DType dtype = DType::bf16;
  Scaling scaling{};
};

/// As engines quantise activations.
inline const Format kFp8Activations{DType::fp8, {{1, 128}, DType::f32}};

struct PartShape {
  DType dtype;
  Shape shape;
};

/// In the order of `Parts`, and only those that the format has. `shape` counts elements.
std::vector<PartShape> part_shapes(const Format& format, const Shape& shape);

/// Views of a plain operand.
struct Parts {
  Format format;         ///< For its shape.
  MutableTensor values;  ///< Or codes.
  MutableTensor scales;
  /// INT4's zeros, or NVFP4's global scales, of which a lone matrix has [1].
  MutableTensor extra;

  Operand operand() const;
  MutableScaled scaled() const;
};

/// What `dequantize` takes, of an operand that is FP8, NVFP4 or INT4.
Scaled as_scaled(const Operand& operand);

/// The values of a plain operand on the host, as FP32.
OwnedTensor widen(const Operand& operand, const Shape& shape);

}  // namespace nybl::support

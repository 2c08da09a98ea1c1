// Non-owning views of the memory that operations read and write.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <type_traits>
#include <variant>

#include "nybl/error.h"

namespace nybl {

/// Those from `mxfp4` on describe a quantised operand as a whole, and are never a tensor's own
/// type.
enum class DType : std::uint8_t { bf16, f16, f32, f64, u8, i32, i64, mxfp4, fp8, nvfp4, int4 };

enum class DeviceType : std::uint8_t { cpu, cuda, rocm };

struct Device {
  DeviceType type = DeviceType::cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

inline constexpr int kMaxRank = 3;

/// One value per dimension, outermost first. Entries past the rank are ignored.
using Dims = std::array<std::int64_t, kMaxRank>;

/// A strided view. Strides count elements, and may be zero or negative.
template <class Void>
struct BasicTensor {
  Void* data = nullptr;
  DType dtype = DType::f32;
  Device device;
  int rank = 0;
  Dims shape{};
  Dims strides{};

  BasicTensor() = default;

  /// Row-major and dense unless `steps` gives the strides.
  BasicTensor(Void* address, DType type, Device where, std::initializer_list<std::int64_t> sizes,
              std::initializer_list<std::int64_t> steps = {})
      : data(address), dtype(type), device(where), rank(static_cast<int>(sizes.size())) {
    if (rank > kMaxRank || (steps.size() != 0 && steps.size() != sizes.size())) {
      throw Error("Tensor: expected at most 3 sizes, and no strides or one for each size");
    }
    std::uint64_t dense = 1;  // Unsigned: an operation reports absurd sizes, so they must not trap.
    for (int dim = rank - 1; dim >= 0; --dim) {
      shape[dim] = sizes.begin()[dim];
      strides[dim] = steps.size() != 0 ? steps.begin()[dim] : static_cast<std::int64_t>(dense);
      dense *= static_cast<std::uint64_t>(shape[dim]);
    }
  }

  template <class Other>
  requires(std::is_const_v<Void> && !std::is_const_v<Other>)
      BasicTensor(const BasicTensor<Other>& other)
      : data(other.data),
        dtype(other.dtype),
        device(other.device),
        rank(other.rank),
        shape(other.shape),
        strides(other.strides) {}
};

using Tensor = BasicTensor<const void>;
using MutableTensor = BasicTensor<void>;

/// `codes` is u8 [..., R, K/2], low nibble first; `scales` is u8 [..., R, ceil(K/32)].
struct MXFP4 {
  Tensor codes;
  Tensor scales;
  /// Both are dense and in aiter's shuffled order; `scales` may keep the shuffle's padding.
  bool preshuffled = false;
};

struct MutableMXFP4 {
  MutableTensor codes;
  MutableTensor scales;

  operator MXFP4() const { return {codes, scales}; }
};

/// The elements that share a scale. Blocks at the edge of a matrix may be short.
struct Block {
  int rows = 128;
  int cols = 128;  ///< A multiple of 32, or at least K.

  bool operator==(const Block&) const = default;
};

/// value · scale. `values` is u8 [..., R, K], of E4M3 bits. `scales` has one element for each
/// block, f32 or u8 (E8M0). Weights have blocks of one whole row, or of all rows or a multiple
/// of 32.
struct FP8 {
  Tensor values;
  Tensor scales;
  Block block{};
};

struct MutableFP8 {
  MutableTensor values;
  MutableTensor scales;
  Block block{};

  operator FP8() const { return {values, scales, block}; }
};

/// code · scale · global_scale. `codes` is as in `MXFP4`; `scales` is u8 [..., R, ceil(K/16)], of
/// E4M3 bits; `global_scale` is f32 [...].
struct NVFP4 {
  Tensor codes;
  Tensor scales;
  Tensor global_scale;
};

struct MutableNVFP4 {
  MutableTensor codes;
  MutableTensor scales;
  MutableTensor global_scale;

  operator NVFP4() const { return {codes, scales, global_scale}; }
};

/// (code − zero) · scale, rounded to the type of `scales`. `codes` is u8 [..., R, K/2], low nibble
/// first; `scales` is bf16 or f16 [..., R, K/group], where a group is a multiple of 32 or a row.
struct INT4 {
  Tensor codes;
  Tensor scales;
  std::optional<Tensor> zeros{};  ///< u8, shaped as `scales`; seven bits count. Without it, 8.
};

struct MutableINT4 {
  MutableTensor codes;
  MutableTensor scales;
  std::optional<MutableTensor> zeros{};

  operator INT4() const { return {codes, scales, zeros}; }
};

/// The formats whose scales may be any number, and not only powers of two.
using Scaled = std::variant<FP8, NVFP4, INT4>;
using MutableScaled = std::variant<MutableFP8, MutableNVFP4, MutableINT4>;

/// What the tensors of a `Scaled` operand say beyond its format and its shape.
struct Scaling {
  Block block{0, 0};
  DType dtype = DType::u8;  ///< Of the scales.
  bool has_zeros = false;

  bool operator==(const Scaling&) const = default;
};

/// Weights as `pack` left them in the caller's buffer. The bytes may move to another buffer on a
/// device of the same type, but their layout is private and changes between releases.
struct Packed {
  const void* data = nullptr;
  DType dtype = DType::mxfp4;
  Device device;
  int rank = 0;
  Dims shape{};  ///< Counts elements.
  Scaling scaling{};
};

using Operand = std::variant<Tensor, MXFP4, Packed, FP8, NVFP4, INT4>;

/// Every `Buffer` starts at a multiple of this many bytes.
inline constexpr std::size_t kBufferAlignment = 16;

/// Untyped memory on the operands' device. Its contents on entry do not matter.
struct Buffer {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// A `cudaStream_t` or `hipStream_t`. The CPU ignores it.
using Stream = void*;

}  // namespace nybl

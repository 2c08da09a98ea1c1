// Non-owning views of the memory that operations read and write.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <type_traits>
#include <variant>

#include "nybl/error.h"

namespace nybl {

/// `mxfp4` describes an `MXFP4` or `Packed` operand as a whole, and is never a tensor's own type.
enum class DType : std::uint8_t { bf16, f16, f32, f64, u8, i32, i64, mxfp4 };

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

/// Weights as `pack` left them in the caller's buffer. The bytes may move to another buffer on a
/// device of the same type, but their layout is private and changes between releases.
struct Packed {
  const void* data = nullptr;
  DType dtype = DType::mxfp4;
  Device device;
  int rank = 0;
  Dims shape{};  ///< Counts elements.
};

using Operand = std::variant<Tensor, MXFP4, Packed>;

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

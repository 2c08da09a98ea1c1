// What a kernel's stages may hold, and what each kind takes of an SM. The planner reads this; the
// policies that load and multiply each kind are beside it.
#pragma once

#include <array>
#include <cstdint>

#include "hopper/operands/packed_layout.h"

namespace nybl::hopper {

/// K advances in k-blocks: 128 bytes of a row of activations, which is one swizzle span.
inline constexpr int kKBlockBytes = 128;
/// Weights are wgmma's A operand, which comes in slabs of 64 rows.
inline constexpr int kSlabRows = 64;
inline constexpr int kDirectSlabBytes = kSlabRows * kKBlockBytes;

/// `mxfp4` is packed weights against BF16 activations, and `w4a8` the same against FP8.
enum class OperandKind : std::uint8_t { bf16, f16, mxfp4, int8, fp8, w4a8 };

/// Sets of rows in the table of tiles.
inline constexpr unsigned kFor16Bit = 1, kForDecoded = 2, kFor8Bit = 4;

struct OperandTraits {
  const char* tier;  ///< The type that the tensor cores multiply.
  int k_block_elements;
  int slab_bytes;          ///< Of one slab's one k-block.
  bool is_packed;          ///< Whether weights pass through registers, to be decoded.
  int consumer_registers;  ///< Where two consumers have an SM to themselves.
  unsigned tiles;
  bool serves_layers;  ///< Whether it has activations, gates and routing weights.
  bool serves_lists;
};

/// In the order of `OperandKind`.
inline constexpr std::array kOperandTraits{
    OperandTraits{"bf16", 64, kDirectSlabBytes, false, 224, kFor16Bit, true, true},
    OperandTraits{"f16", 64, kDirectSlabBytes, false, 224, kFor16Bit, true, true},
    OperandTraits{"bf16", 64, kPackedTileBytes, true, 224, kForDecoded, true, false},
    OperandTraits{"int8", 128, kDirectSlabBytes, false, 224, kFor8Bit, false, false},
    OperandTraits{"fp8", 128, kDirectSlabBytes, false, 232, kFor8Bit, false, false},
    OperandTraits{"fp8", 128, 2 * kPackedTileBytes, true, 224, kFor8Bit, true, false},
};
inline constexpr int kOperandKindCount = kOperandTraits.size();

constexpr const OperandTraits& traits_of(OperandKind kind) {
  return kOperandTraits.at(static_cast<int>(kind));
}
constexpr bool is_packed(OperandKind kind) { return traits_of(kind).is_packed; }
constexpr int k_block_elements(OperandKind kind) { return traits_of(kind).k_block_elements; }
constexpr bool is_8_bit(OperandKind kind) { return k_block_elements(kind) == kKBlockBytes; }

}  // namespace nybl::hopper

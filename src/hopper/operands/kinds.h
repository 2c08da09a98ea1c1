// What a kernel's stages may hold, and what each kind takes of an SM. The planner reads this; the
// policies that load and multiply each kind are beside it.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "hopper/operands/scaled_layout.h"

namespace nybl::hopper {

/// K advances in k-blocks: 128 bytes of a row of activations, which is one swizzle span.
inline constexpr int kKBlockBytes = 128;
/// Weights are wgmma's A operand, which comes in slabs of 64 rows.
inline constexpr int kSlabRows = 64;
inline constexpr int kDirectSlabBytes = kSlabRows * kKBlockBytes;
/// What a stage has of each row of unpacked MXFP4 codes.
inline constexpr int kPlainRowBytes = 64;

/// `mxfp4` is packed weights against BF16 activations, and `w4a8` the same against FP8. Those after
/// it are packed too: `w8a16` and `w8a8` are FP8 weights, and those that end in f16 have FP16 x.
enum class OperandKind : std::uint8_t {
  bf16,
  f16,
  mxfp4,
  int8,
  fp8,
  w4a8,
  nvfp4,
  int4,
  int4_f16,
  w8a16,
  w8a8,
  mxfp4_f16,
  mxfp4_plain  ///< Weights that are not packed, though they are decoded in registers.
};

/// Sets of rows in the table of tiles. FP16 gets fewer than BF16, and other packed weights fewer
/// than MXFP4, to keep the build short. Those of a byte each have no registers for wide stages of
/// two k-blocks.
inline constexpr unsigned kFor16Bit = 1, kFor8Bit = 2, kForMxfp4 = 4;
inline constexpr unsigned kForNibbles = 8, kForF16Nibbles = 16, kForBytes = 32;
inline constexpr unsigned kForBlockScaled = 64, kForLargeGemms = 128, kForPlain = 256,
                          kForBf16 = 512, kForFolded = 1024;
inline constexpr unsigned kForScaled = kForNibbles | kForF16Nibbles | kForBytes;
inline constexpr unsigned kForDecoded = kForMxfp4 | kForScaled;

struct OperandTraits {
  const char* tier;  ///< The type that the tensor cores multiply.
  int k_block_elements;
  int slab_bytes;          ///< Of one slab's one k-block, at most.
  bool is_packed;          ///< Whether weights pass through registers, to be decoded.
  int consumer_registers;  ///< Where two consumers have an SM to themselves.
  unsigned tiles;
  unsigned serves;
};

/// Activations, gates and routing weights; the kernel of fused/; and `gemm_list`.
inline constexpr unsigned kLayers = 1, kFused = 2 | kLayers, kLists = 4;

/// In the order of `OperandKind`.
inline constexpr std::array kOperandTraits{
    OperandTraits{"bf16", 64, kDirectSlabBytes, false, 224, kFor16Bit | kForBf16, kFused | kLists},
    OperandTraits{"f16", 64, kDirectSlabBytes, false, 224, kFor16Bit, kFused | kLists},
    OperandTraits{"bf16", 64, kPackedTileBytes, true, 224, kForMxfp4, kFused},
    OperandTraits{"int8", 128, kDirectSlabBytes, false, 224, kFor8Bit, 0},
    OperandTraits{"fp8", 128, kDirectSlabBytes, false, 232, kFor8Bit, 0},
    OperandTraits{"fp8", 128, 2 * kPackedTileBytes, true, 224, kFor8Bit | kForFolded, kLayers},
    OperandTraits{"bf16", 64, kNvfp4TileBytes, true, 224, kForNibbles, kFused},
    OperandTraits{"bf16", 64, Int4Layout::kMostBytes, true, 224, kForNibbles, kFused},
    OperandTraits{"f16", 64, Int4Layout::kMostBytes, true, 224, kForF16Nibbles, kFused},
    OperandTraits{"bf16", 64, kFp8TileBytes, true, 224, kForBytes, kFused},
    OperandTraits{"fp8", 128, 2 * kFp8TileBytes, true, 224, kForBlockScaled, kLayers},
    OperandTraits{"f16", 64, kPackedTileBytes, true, 224, kForLargeGemms, kLayers},
    OperandTraits{"bf16", 64, kPackedTileBytes, true, 224, kForPlain, 0},
};
inline constexpr int kOperandKindCount = kOperandTraits.size();

constexpr const OperandTraits& traits_of(OperandKind kind) {
  return kOperandTraits.at(static_cast<int>(kind));
}
constexpr bool serves(OperandKind kind, unsigned use) {
  return (traits_of(kind).serves & use) == use;
}
constexpr bool is_packed(OperandKind kind) { return traits_of(kind).is_packed; }
constexpr bool is_int4(OperandKind kind) {
  return kind == OperandKind::int4 || kind == OperandKind::int4_f16;
}
constexpr int k_block_elements(OperandKind kind) { return traits_of(kind).k_block_elements; }
constexpr bool is_8_bit(OperandKind kind) { return k_block_elements(kind) == kKBlockBytes; }
constexpr bool multiplies_f16(OperandKind kind) {
  return traits_of(kind).tier == std::string_view("f16");
}
constexpr DType usual_out(OperandKind kind) {
  return multiplies_f16(kind) ? DType::f16 : DType::bf16;
}
/// Whether its kernels read the factors that follow packed tiles.
constexpr bool has_row_factors(OperandKind kind) {
  return is_packed(kind) && !is_int4(kind) && kind != OperandKind::mxfp4 &&
         kind != OperandKind::mxfp4_plain;
}
/// Where weights are decoded to BF16, other activations may come as a sum of two BF16 terms.
constexpr bool takes_x_terms(OperandKind kind) {
  return is_packed(kind) && !is_8_bit(kind) && !multiplies_f16(kind);
}
/// Four-bit weights are so few bytes that a cluster gains nothing by sharing them.
constexpr bool multicasts_weights(OperandKind kind) {
  return !is_packed(kind) || kind == OperandKind::w8a8;
}

}  // namespace nybl::hopper

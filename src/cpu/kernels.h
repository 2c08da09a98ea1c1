// What an instruction set provides. No kernel allocates, starts threads or knows about strides.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/small_floats.h"
#include "formats/table.h"
#include "nybl/feed_forward.h"
#include "nybl/quantize.h"

namespace nybl::cpu {

using core::Format;
using core::kBlockBytes;
using core::kBlockElements;

// Kernels read weights as panels. Each row is cut into 32-bit words, and a line holds the same word
// of 16 rows, so a vector lane is an output feature and no sum ever crosses lanes.
inline constexpr int kWordBytes = 4;
inline constexpr int kPanelRows = 16;
inline constexpr int kLineBytes = kPanelRows * kWordBytes;

/// The output features of one kernel call.
inline constexpr int kSlabFeatures = 64;
inline constexpr int kSlabPanels = kSlabFeatures / kPanelRows;

/// Up to this many rows, decoding weights in registers beats widening them in memory first.
inline constexpr int kStreamRows = 12;

struct Panels {
  const std::byte* data = nullptr;
  std::int64_t stride = 0;  ///< Bytes from one panel to the next.
};

/// `blocks` blocks of 32 weights, for each of `kSlabFeatures` features.
struct Slab {
  Format format = Format::f32;
  int blocks = 0;
  Panels values{};
  Panels scales{};  ///< As they are stored, but FP8's always as FP32.
  Panels zeros{};
  DType scale_type = DType::u8;
  int scale_lines = 0;  ///< In each panel, for prefetching.
  int first_scale = 0;  ///< The index, in its row, of the first block's scale and zero.

  // In FP8 and INT4, so many blocks share a scale, and the slab starts so many blocks into one.
  int scale_blocks = 1;
  int blocks_passed = 0;
};

/// The BF16 product sums at most so many blocks of FP8 before it scales them. Slabs are cut at
/// multiples of it.
inline constexpr int kFp8SumBlocks = 8;

/// In FP8, NVFP4 and INT4, each half of a block has one scale.
inline constexpr int kHalfElements = kBlockElements / 2;

/// What the codes of a run of a row mean in those formats.
struct HalfScales {
  Format format = Format::fp8;
  DType dtype = DType::u8;  ///< Of the stored scales.
  float global_scale = 1;
  const float* scales = nullptr;  ///< One for each half block, like `zeros`.
  const int* zeros = nullptr;
};

/// 32 activations as 8-bit integers.
struct IntegerBlock {
  /// Even elements, then odd ones: the order in which nibbles come out of code bytes.
  std::int8_t values[kBlockElements];
  /// An eighth of the step between integers, since weights are doubled and their scales quadrupled.
  float scale;
  /// Where a block's sum starts, to cancel any offset that makes the weights unsigned.
  std::int32_t start;
};

/// One BF16 term of 32 activations, paired as the weights are, and with a gain.
struct Bf16Block {
  std::uint32_t pairs[kBlockElements / 2];
};

template <class Element>
struct Rows {
  const Element* data = nullptr;
  std::int64_t stride = 0;
  int count = 0;

  // BF16 blocks lie as [block][term][row], so that 16 rows are one run of memory.
  int terms = 1;
  std::int64_t term_stride = 0;
};

/// AMX takes up to two tiles of rows at a time.
inline constexpr int kAmxRows = 16;
inline constexpr int kAmxBandRows = 2 * kAmxRows;

inline constexpr int kTallestTile = 256;

/// AMX-INT8 folds the scales of so many blocks of MXFP4 into their values. Slabs are cut at
/// multiples of it.
inline constexpr int kFoldBlocks = 16;

/// Two blocks of such values.
struct FoldedLine {
  std::int8_t values[2 * kBlockElements];
};

/// MXFP4 activations in both of AMX's types, all with the stride of `terms`.
struct FoldedRows {
  Rows<Bf16Block> terms;
  const FoldedLine* lines = nullptr;  ///< [pair of blocks][row], or null to use only `terms`.
  const float* units = nullptr;       ///< [run][row]: what 1 stands for, or 0 if it is too wide.
};

/// That product's scratch holds a strip of weights, and then the terms of a tile's few wide rows.
inline constexpr int kRowsPerWideRow = 4;
inline constexpr int kFoldedStripBytes = 2 * kFoldBlocks * kAmxRows * kLineBytes;
inline constexpr int kFoldedScratchBytes =
    kFoldedStripBytes +
    (kFoldBlocks * (kTallestTile / kRowsPerWideRow + 1) + kAmxRows) * kLineBytes;

/// Adds x·wᵀ to `sums`, [x.count, kSlabFeatures]. Each sum grows in the order of k and in the same
/// steps whatever the number of rows, which makes results independent of tiles and threads.
/// Above `kStreamRows` rows, `scratch` must hold the slab as FP32, and a scale for each half block.
///
/// A global scale is left to the caller. FP8, NVFP4 and INT4 may leave sums that are not finite
/// where the result is, which the product of the dequantised weights must replace.
template <class X>
using MultiplyBy = void(const X& x, const Slab& w, std::byte* scratch, float* sums);
template <class Element>
using Multiply = MultiplyBy<Rows<Element>>;

struct Kernels {
  Multiply<float>* multiply_floats;
  /// For MXFP4 weights. Scales too extreme for it leave a sum that is not finite.
  Multiply<IntegerBlock>* multiply_integers;

  void (*to_floats)(DType dtype, const std::byte* source, int count, float* out);
  void (*from_floats)(const float* values, int count, DType dtype, std::byte* out);

  /// Takes whole half blocks.
  core::Range (*range_of)(const float* values, int count);

  // These take whole blocks.
  void (*quantize)(const float* values, int blocks, Rounding rounding, std::uint8_t* codes,
                   std::uint8_t* scales);
  void (*dequantize)(const std::uint8_t* codes, const std::uint8_t* scales, int blocks, float* out);
  void (*encode)(const float* values, int blocks, const HalfScales& scales, std::uint8_t* codes);
  void (*decode)(const std::uint8_t* codes, int blocks, const HalfScales& scales, float* out);
  void (*round_to_integers)(const float* values, int blocks, IntegerBlock* out);
  void (*decode_to_integers)(const std::uint8_t* codes, const std::uint8_t* scales, int blocks,
                             IntegerBlock* out);

  // These take `rows` rows of `kSlabFeatures` values.
  bool (*all_finite)(const float* sums, int rows);
  void (*add_bias)(const float* bias, int rows, float* sums);
  void (*scale_rows)(const float* factors, int rows, float* sums);
  /// `up` is null where the block has no gate.
  void (*activate)(const Activation& activation, const float* up, int rows, float* gate);
};

/// The product of a set that multiplies BF16 pairs.
struct Bf16Kernels {
  /// AMX, which is fast enough for operands of several terms. Above `kAmxRows` rows it reads x and
  /// changes `sums` up to a multiple of that, and at any height it needs `scratch`.
  bool tiles;
  /// Its sums carry the gain. Where they are not finite, the FP32 product must replace them.
  Multiply<Bf16Block>* multiply;
  void (*split)(const float* values, int blocks, Format weights, int terms, Bf16Block* out,
                std::int64_t term_stride);
  void (*remove_gain)(float* sums, int rows);

  // With `tiles` only.
  /// Writes one run in both types, and returns its unit. Codes are zero up to an even number of
  /// blocks.
  float (*fold)(const std::uint8_t* codes, const std::uint8_t* scales, int blocks, Bf16Block* terms,
                FoldedLine* out, std::int64_t stride) = nullptr;
  /// For MXFP4 weights. Its sums are like those of `multiply`.
  MultiplyBy<FoldedRows>* multiply_folded = nullptr;
};

// Each is defined by its file in isa/, where the build has it.
extern const Kernels portable_kernels;
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;
extern const Kernels neon_kernels;
extern const Bf16Kernels avx512_bf16_kernels;
extern const Bf16Kernels amx_kernels;

}  // namespace nybl::cpu

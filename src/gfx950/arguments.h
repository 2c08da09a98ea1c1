// What the host and the kernels agree on. Both compile it, and the kernels have no C++ library.
#pragma once

#include <stdint.h>

namespace nybl::gfx950 {

inline constexpr int kLanes = 64;
inline constexpr int kWaves = 8;
inline constexpr int kThreads = kWaves * kLanes;

// MXFP4 goes in steps of 8 blocks of 32 elements.
inline constexpr int kBlockElements = 32;
inline constexpr int kBlockBytes = 16;
inline constexpr int kHalfBlocks = 4;
inline constexpr int kStepBlocks = 2 * kHalfBlocks;
inline constexpr int kStepBytes = kStepBlocks * kBlockBytes;
inline constexpr int kStepElements = kStepBlocks * kBlockElements;
/// The codes in 32 bits, and also the 16-bit floats in as many bytes as a block of codes has.
inline constexpr int kWordElements = 8;

/// One MFMA multiplies two fragments of this many rows.
inline constexpr int kFragmentRows = 16;
/// aiter's shuffle keeps the scales of a pair of fragments and of one step together.
inline constexpr int kPairRows = 2 * kFragmentRows;

/// Neighbouring output features that an MFMA gives one lane.
inline constexpr int kQuad = 4;

/// Where a matrix's blocks lie, whether it is strided, preshuffled or packed. A block is 16 bytes
/// of codes or of floats, or one scale. Strides count bytes. Addresses are integers because a
/// pointer inside a kernel's argument would be taken for one that may also point into LDS.
struct Layout {
  uint64_t address;
  int64_t pair_stride;
  int64_t fragment_stride;  ///< Within a pair.
  int64_t row_stride;       ///< Within a fragment.
  int64_t step_stride;
  int64_t half_stride;   ///< Within a step.
  int64_t block_stride;  ///< Within half a step.
  int64_t item_stride;   ///< Between the bytes or floats of a block.

  template <class Int = int64_t>
  constexpr Int offset(unsigned row, unsigned block) const {
    return row / kPairRows * Int(pair_stride) + row / kFragmentRows % 2 * Int(fragment_stride) +
           row % kFragmentRows * Int(row_stride) + block / kStepBlocks * Int(step_stride) +
           block / kHalfBlocks % 2 * Int(half_stride) + block % kHalfBlocks * Int(block_stride);
  }
};

/// Blocks are contiguous and aligned, and those of a tile's step lie within 2 GiB of its first.
struct OperandArguments {
  Layout values;
  Layout scales;  ///< Of MXFP4.
  int32_t rows;
};

enum class FloatType : int32_t { bf16, f16, f32 };

struct OutputArguments {
  uint64_t address;
  int64_t row_stride;  ///< Strides count bytes.
  int64_t col_stride;
  uint64_t bias;  ///< 0 for none.
  int64_t bias_stride;
  FloatType type;
  FloatType bias_type;
  int32_t rows;
  int32_t cols;
};

/// The grid is (tiles, slices of K, 1), or (tiles, 1, 1) if the tile's waves take a slice each.
struct GemmArguments {
  OperandArguments x;
  OperandArguments w;
  OutputArguments out;
  int64_t slice_stride;  ///< Bytes between the outputs of two slices.
  int32_t k;
  int32_t slice_k;  ///< Whole steps, or all of K.
};

/// The grid is (rows, runs of kThreads quads in a row, 1).
struct ReduceArguments {
  OutputArguments out;
  uint64_t partials;  ///< FP32, in rows padded to whole quads.
  int64_t row_stride;
  int64_t slice_stride;  ///< Both in bytes.
  int32_t slices;
};

// The kernels below give each thread a cell, and each workgroup patches of cells. The grid's first
// dimension is `workgroups`, which may be any number: they loop.
inline constexpr int kPatchRows = 32;
inline constexpr int kPatchCols = kThreads / kPatchRows;

/// Copies `rows` × `cols` items, and pads each row with zeros up to `padded_cols`.
struct Relayout {
  Layout from;
  Layout to;
  int32_t item_bytes;   ///< 1 or 2.
  int32_t block_shift;  ///< A block has 2^block_shift items.
  int32_t rows;
  uint32_t cols;
  uint32_t padded_cols;
};

/// Values and scales of both operands.
inline constexpr int kMaxRelayouts = 4;

/// The grid is (workgroups, jobs, 1).
struct RelayoutArguments {
  Relayout jobs[kMaxRelayouts];
  int32_t workgroups;
};

/// For `quantize` and `dequantize`. The grid is (workgroups, `groups_at_once`, 1).
struct ConvertArguments {
  Layout floats;  ///< With 8 to a block, also if they are FP32.
  Layout codes;
  Layout scales;
  int64_t float_group_stride;
  int64_t code_group_stride;
  int64_t scale_group_stride;
  FloatType type;
  uint32_t carry;  ///< What the rounding rule adds to the bits of a block's largest magnitude.
  int32_t groups;
  int32_t rows;
  int32_t k;
  int32_t workgroups;
  int32_t groups_at_once;
};

}  // namespace nybl::gfx950

// Reading MXFP4 blocks out of any storage, and walking a matrix block by block.
#pragma once

#include "formats/mxfp4.h"
#include "hopper/operands/mxfp4_pairs.cuh"
#include "hopper/ptx/element.cuh"
#include "hopper/ptx/sync.cuh"

namespace nybl::hopper {

/// Sixteen code bytes in plain order. Those past the end of the row are 0.
struct Codes {
  std::uint32_t words[4] = {};

  __device__ std::uint32_t byte(int i) const { return words[i / 4] >> i % 4 * 8 & 0xFF; }
  /// For an index that is not a constant.
  __device__ std::uint32_t word(unsigned i) const {
    return i < 2 ? (i == 0 ? words[0] : words[1]) : (i == 2 ? words[2] : words[3]);
  }
  __device__ bool is_zero() const {
    return ((words[0] | words[1] | words[2] | words[3]) & 0x77777777U) == 0;
  }
};

struct BlockIndex {
  std::int64_t group;
  std::int64_t row;
  std::int64_t block;
};

__device__ __forceinline__ std::int64_t blocks_in_row(const core::Matrix& matrix) {
  return (matrix.cols + core::kBlockElements - 1) >> 5;
}

/// Where a block lies in a packed matrix: its packed tile, the quad of threads that own its row,
/// and which of their four words it is.
struct PackedPlace {
  std::int64_t packed_tile;
  int quad;
  int word;

  __device__ PackedPlace(const core::Matrix& matrix, BlockIndex at)
      : packed_tile(
            PackedGrid(matrix.rows, matrix.cols).offset(at.group, at.row >> 6, at.block >> 1)),
        quad((at.row >> 4 & 3) * 8 + (at.row & 7)),
        word((at.block & 1) * 2 + (at.row >> 3 & 1)) {}

  __device__ std::int64_t codes() const { return packed_tile + quad * 64 + word * 4; }
  __device__ std::int64_t scale() const { return packed_tile + kPackedCodeBytes + quad * 4 + word; }
};

__device__ __forceinline__ int load_scale(const core::Matrix& matrix, BlockIndex at) {
  if (matrix.storage == core::Storage::packed) {
    return static_cast<const std::uint8_t*>(matrix.values.data)[PackedPlace(matrix, at).scale()];
  }
  const core::Array& scales = matrix.scales;
  return static_cast<const std::uint8_t*>(
      scales.data)[matrix.storage == core::Storage::strided
                       ? scales.offset(at.group, at.row, at.block)
                       : at.group * scales.group_stride +
                             core::shuffled_scale_offset(at.row, at.block, scales.row_stride)];
}

__device__ __forceinline__ Codes load_codes(const core::Matrix& matrix, BlockIndex at) {
  const core::Array& values = matrix.values;
  const auto* bytes = static_cast<const std::uint8_t*>(values.data);
  Codes codes;
  if (matrix.storage == core::Storage::packed) {
    bytes += PackedPlace(matrix, at).codes();
#pragma unroll
    for (int thread = 0; thread < 4; ++thread) {
      const std::uint32_t word = *reinterpret_cast<const std::uint32_t*>(bytes + 16 * thread);
#pragma unroll
      for (int p = 0; p < 4; ++p)
        codes.words[p] |= byte_of_pair(extract_pair(word, p)) << 8 * thread;
    }
    return codes;
  }
  const std::int64_t first = at.block * core::kBlockBytes;
  const bool strided = matrix.storage == core::Storage::strided;
  const std::int64_t step = strided ? values.col_stride : 1;
  bytes += strided ? values.offset(at.group, at.row, first)
                   : at.group * values.group_stride +
                         core::shuffled_code_offset(at.row, first, values.row_stride);
  const std::int64_t count = (matrix.cols >> 1) - first;
  if (count >= core::kBlockBytes && step == 1 &&
      reinterpret_cast<std::uintptr_t>(bytes) % 16 == 0) {
    const uint4 vector = *reinterpret_cast<const uint4*>(bytes);
    return {{vector.x, vector.y, vector.z, vector.w}};
  }
#pragma unroll
  for (int i = 0; i < core::kBlockBytes; ++i) {
    if (i < count) codes.words[i / 4] |= std::uint32_t{bytes[i * step]} << i % 4 * 8;
  }
  return codes;
}

__device__ __forceinline__ void store_block(const core::Destination& out, std::int64_t cols,
                                            BlockIndex at, const Codes& codes, int scale) {
  static_cast<std::uint8_t*>(out.scales.data)[out.scales.offset(at.group, at.row, at.block)] =
      scale;
  const std::int64_t first = at.block * core::kBlockBytes;
  const std::int64_t count = (cols >> 1) - first;
  auto* bytes =
      static_cast<std::uint8_t*>(out.values.data) + out.values.offset(at.group, at.row, first);
  if (count >= core::kBlockBytes && has_vector_rows(out.values, 1)) {
    *reinterpret_cast<uint4*>(bytes) = {codes.words[0], codes.words[1], codes.words[2],
                                        codes.words[3]};
    return;
  }
#pragma unroll
  for (int i = 0; i < core::kBlockBytes; ++i) {
    if (i < count) bytes[i * out.values.col_stride] = codes.byte(i);
  }
}

/// Eight values as sums of two BF16, in groups 0 and 1 of `terms`. That is exact up to 16 bits.
__device__ __forceinline__ void store_bf16_terms(const core::MutableArray& terms, std::int64_t row,
                                                 std::int64_t col, std::int64_t count,
                                                 const float (&values)[8]) {
  float high[8];
  float low[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    high[i] = __uint_as_float(__float_as_uint(values[i]) & 0xFFFF0000U);
    low[i] = isinf(values[i]) ? 0 : values[i] - high[i];
  }
  store_eight(terms, terms.offset(0, row, col), count, high);
  store_eight(terms, terms.offset(1, row, col), count, low);
}

/// The thread blocks of the conversions cover 16 rows × 16 columns of cells at a time, a warp 8
/// × 4. That keeps whole sectors together in row-major, column-major and packed storage alike.
inline constexpr int kSweepSide = 16;
inline constexpr int kSweepThreads = kSweepSide * kSweepSide;

__device__ __forceinline__ int sweep_row() { return threadIdx.x / 4 % kSweepSide; }
__device__ __forceinline__ int sweep_column() { return threadIdx.x / 64 * 4 + threadIdx.x % 4; }

struct Sweep {
  std::int64_t rows;
  std::int64_t columns;
  std::uint32_t down;
  std::uint32_t across;
  std::uint32_t tasks;

  Sweep(std::int64_t groups, std::int64_t row_count, std::int64_t column_count)
      : rows(row_count),
        columns(column_count),
        down(core::ceil_div(rows, kSweepSide)),
        across(core::ceil_div(columns, kSweepSide)),
        tasks(groups * down * across) {}

  /// Calls `visit` with each of this thread's cells.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    for (std::uint32_t task = blockIdx.x; task < tasks; task += gridDim.x) {
      const std::uint32_t band = task / across;
      const std::uint32_t group = band / down;
      const BlockIndex at{group, std::int64_t{band - group * down} * kSweepSide + sweep_row(),
                          std::int64_t{task - band * across} * kSweepSide + sweep_column()};
      if (at.row < rows && at.block < columns) visit(at);
    }
  }
};

/// A cell for each block.
inline Sweep sweep_blocks(const core::Matrix& matrix) {
  return {matrix.groups, matrix.rows, core::ceil_div(matrix.cols, core::kBlockElements)};
}

}  // namespace nybl::hopper

// 16-bit outputs in shared memory. A token's 64 features are one swizzled line, as TMA wants it.
#pragma once

#include "hopper/mainloop/work.cuh"
#include "hopper/ptx/copy.cuh"
#include "hopper/ptx/element.cuh"

namespace nybl::hopper {

inline constexpr int kStagedRowBytes = 2 * kSlabRows;
static_assert(kStagedRowBytes == kKBlockBytes);

template <int kPairs>
__device__ __forceinline__ void narrow(const float (&values)[2 * kPairs], DType dtype,
                                       std::uint32_t (&pairs)[kPairs]) {
#pragma unroll
  for (int i = 0; i < kPairs; ++i) pairs[i] = narrow_pair(values[2 * i], values[2 * i + 1], dtype);
}

/// Transposes a thread's pairs of sums into rows.
class StagedRowWriter {
 public:
  StagedRowWriter() = default;

  __device__ explicit StagedRowWriter(ThreadCoord coord) {
    const unsigned lane = coord.lane;
    offset_ = swizzled_offset(lane / 16 * 8 + lane % 8, coord.warp * 2 + lane / 8 % 2);
  }

  template <int kPairs>
  __device__ __forceinline__ void write(const std::uint32_t (&pairs)[kPairs],
                                        std::byte* buffer) const {
#pragma unroll
    for (int i = 0; i < kPairs; i += 4) {
      ptx::stmatrix_trans(buffer + offset_ + 4 * i * kStagedRowBytes,
                          {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]});
    }
  }

 private:
  unsigned offset_;
};

/// Takes rows to the output without TMA. A thread has 16 bytes of every sixteenth.
template <class Tile>
class StagedRowReader {
 public:
  StagedRowReader() = default;

  __device__ __forceinline__ StagedRowReader(const core::MutableArray& out,
                                             const TileBounds& bounds, ThreadCoord coord)
      : row_stride_(out.row_stride) {
    const unsigned row = static_cast<unsigned>(coord.thread()) / 8;
    const unsigned unit = static_cast<unsigned>(coord.lane) % 8;
    const int feature =
        Tile::first_feature(Tile::slab_of(coord.warpgroup, 0)) + Tile::feature_of(unit * 8);
    const int token = row + Tile::first_token_of(0, unit * 8);
    offset_ = swizzled_offset(row, unit);
    tokens_left_ = bounds.tokens - token;
    features_left_ = bounds.features - feature;
    target_ = static_cast<std::uint16_t*>(out.data) +
              (std::int64_t{bounds.token} + token) * row_stride_ + bounds.feature + feature;
  }

  /// Each of the thread's rows goes `row_shifts` further than its own place.
  __device__ __forceinline__ void store(const std::byte* buffer, int step, int slab,
                                        const std::int64_t (&row_shifts)[2]) const {
#pragma unroll
    for (int i = 0; i < Tile::kTokenStep / 16; ++i) {
      const int token = step * Tile::kTokenStep + 16 * i;
      ptx::st_global_v4_if(target_ + (token + row_shifts[i]) * row_stride_ + slab * kSlabRows,
                           ptx::ld_shared_v4(buffer + offset_ + 16 * i * kStagedRowBytes),
                           (token < tokens_left_) & (slab * kSlabRows < features_left_));
    }
  }

 private:
  std::int64_t row_stride_;
  unsigned offset_;
  int tokens_left_;  ///< From this thread's first.
  int features_left_;
  std::uint16_t* target_;
};

}  // namespace nybl::hopper

// Fills one stage with rows of activations from anywhere. Hopper's TMA cannot, so lanes copy 16
// bytes each into the layout that it would give.
#pragma once

#include "hopper/operands/load_job.cuh"

namespace nybl::hopper {

/// Of every eight rows each warp takes four, so a lane's place in the swizzle is always the same.
template <class Tile>
class GatheredActivations {
 public:
  __device__ __forceinline__ explicit GatheredActivations(const LoadJob& job)
      : lane_(job.lane), tokens_(job.work.bounds.tokens) {
    constexpr int kElementBytes = kKBlockBytes / k_block_elements(Tile::kKind);
    const int unit = job.lane % 8;
    const int row = 4 * job.half + job.lane / 8;
    source_ = static_cast<const std::byte*>(job.x.array.data) + 16 * unit;
    row_stride_ = static_cast<std::uint32_t>(job.x.array.row_stride) * kElementBytes;
    row_bytes_ = job.x.k * kElementBytes - 16 * unit;
    target_ = row * kKBlockBytes + (unit ^ row) * 16;
#pragma unroll
    for (int i = 0; i < kRowsHeld; ++i) {
      const int token = 64 * i + job.lane / 4 * 8 + 4 * job.half + job.lane % 4;
      rows_[i] = token < tokens_ ? __ldcg(job.params.x_rows + job.work.bounds.token + token) : -1;
    }
  }

  /// The whole warp calls this. `full` then waits for its copies too.
  __device__ __forceinline__ void load(typename Tile::StageX& stage, int first_k_block,
                                       ptx::Mbarrier& full) const {
    const std::byte* source = source_ + first_k_block * kKBlockBytes;
    int bytes[Tile::kKBlocks];
#pragma unroll
    for (int c = 0; c < Tile::kKBlocks; ++c) {
      bytes[c] = min(max(row_bytes_ - (first_k_block + c) * kKBlockBytes, 0), 16);
    }
#pragma unroll
    for (int i = 0; i < Tile::kTokens / 8; ++i) {
      if (i % 4 == 0 && 8 * i >= tokens_) break;
      const int row = __shfl_sync(ptx::kAllLanes, rows_[i / 8], i % 8 * 4 + lane_ / 8);
#pragma unroll
      for (int c = 0; c < Tile::kKBlocks; ++c) {
        ptx::cp_async_16(stage[c] + target_ + 8 * i * kKBlockBytes,
                         source + std::uint64_t{row_stride_} * static_cast<std::uint32_t>(row) +
                             c * kKBlockBytes,
                         bytes[c], row >= 0);
      }
    }
    ptx::cp_async_mbarrier_arrive(full);
  }

 private:
  static constexpr int kRowsHeld = core::ceil_div(Tile::kTokens, 64);

  int lane_;
  int tokens_;
  const std::byte* source_;
  std::uint32_t row_stride_;
  int row_bytes_;  ///< From this lane's first.
  int target_;
  int rows_[kRowsHeld];  ///< Each lane holds those of a few tokens, and lends them out.
};

}  // namespace nybl::hopper

// Fills one stage with rows of activations from anywhere. Hopper's TMA cannot, so all threads of
// the producer copy 16 bytes each into the layout that it would give.
#pragma once

#include "hopper/operands/load_job.cuh"

namespace nybl::hopper {

/// A thread has every sixteenth row, so its place in the swizzle is always the same. The consumers
/// leave these warps few issue slots, so all addresses are worked out once for a work.
template <class Tile>
class GatheredActivations {
 public:
  __device__ __forceinline__ GatheredActivations(const LoadJob& job, int thread)
      : tokens_(job.work.bounds.tokens) {
    constexpr int kElementBytes = kKBlockBytes / k_block_elements(Tile::kKind);
    const int unit = thread % 8;
    const int row = thread / 8;
    const int done = job.work.first_k_block * kKBlockBytes + 16 * unit;
    source_ = static_cast<const uint4*>(job.x.array.data) + done / 16;
    const auto row_units = static_cast<std::uint32_t>(job.x.array.row_stride * kElementBytes / 16);
    bytes_left_ = job.x.k * kElementBytes - done;
    target_ = row * kKBlockBytes + (unit ^ row % 8) * 16;
    const std::int32_t* rows = job.params.x_rows + job.work.bounds.token;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      rows_[i] = __ldcg(rows + max(min(row + 16 * i, tokens_ - 1), 0)) * row_units;
    }
  }

  /// For each stage in turn. `full` then waits for these copies too.
  __device__ __forceinline__ void load(typename Tile::StageX& stage, ptx::Mbarrier& full) {
#pragma unroll
    for (int c = 0; c < Tile::kKBlocks; ++c) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        if (i > 0 && (i == 1 || i == 2 || i % 4 == 0) && 16 * i >= tokens_) break;
        ptx::cp_async_16(stage[c] + target_ + 16 * i * kKBlockBytes, source_ + rows_[i],
                         bytes_left_ > 0);
      }
      source_ += kKBlockBytes / 16;
      bytes_left_ -= kKBlockBytes;
    }
    ptx::cp_async_mbarrier_arrive(full);
  }

 private:
  static constexpr int kCopies = Tile::kTokens / 16;

  int tokens_;
  const uint4* source_;  ///< In row 0.
  int bytes_left_;
  int target_;
  std::uint32_t rows_[kCopies];  ///< From `source_`. Past the last token they repeat it.
};

}  // namespace nybl::hopper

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
    source_ = static_cast<const std::byte*>(job.x.array.data) + done;
    row_bytes_ = static_cast<std::uint32_t>(job.x.array.row_stride * kElementBytes);
    bytes_left_ = job.x.k * kElementBytes - done;
    target_ = swizzled_offset(row, unit);
    const std::int32_t* rows = job.params.x_rows + job.work.bounds.token;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      rows_[i] = __ldcg(rows + max(min(row + 16 * i, tokens_ - 1), 0));
    }
  }

  /// For each stage in turn. `full` then waits for these copies too.
  __device__ __forceinline__ void load(typename Tile::StageX& stage, ptx::Mbarrier& full) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i > 0 && i % kAtOnce == 0 && 16 * i >= tokens_) break;
      const std::byte* row = ptx::mad_wide(rows_[i], row_bytes_, source_);
#pragma unroll
      for (int c = 0; c < Tile::kKBlocks; ++c) {
        ptx::cp_async_16(stage[c] + target_ + 16 * i * kKBlockBytes, row + c * kKBlockBytes,
                         bytes_left_ > c * kKBlockBytes);
      }
    }
    source_ += Tile::kKBlocks * kKBlockBytes;
    bytes_left_ -= Tile::kKBlocks * kKBlockBytes;
    ptx::cp_async_mbarrier_arrive(full);
  }

 private:
  static constexpr int kCopies = Tile::kTokens / 16;
  static constexpr int kAtOnce = kCopies > 4 ? 4 : 2;  ///< A branch costs as much as three copies.

  int tokens_;
  const std::byte* source_;  ///< In row 0.
  std::uint32_t row_bytes_;
  int bytes_left_;
  int target_;
  std::uint32_t rows_[kCopies];  ///< Past the last token they repeat it.
};

}  // namespace nybl::hopper

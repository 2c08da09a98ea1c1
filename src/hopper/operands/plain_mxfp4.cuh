// MXFP4 weights as users store them, against few tokens: packing them would take longer than the
// product. A stage has 128 k of each row, and each thread of a quad decodes one block of them.
// That is not wgmma's order of k, so the activations are interleaved to match.
#pragma once

#include "hopper/operands/decoder.cuh"
#include "hopper/operands/mxfp4_pairs.cuh"
#include "hopper/operands/swizzled_loader.cuh"

namespace nybl::hopper {

inline constexpr int kPlainCodeBytes = kSlabRows * kPlainRowBytes;

/// Each warp loads a slab: its codes by TMA, and then a word of scales for each row.
template <class Tile>
class PlainWeights {
 public:
  __device__ __forceinline__ explicit PlainWeights(const LoadJob& job)
      : map_(job.w.map),
        policy_(job.weight_policy()),
        slab_(job.half),
        exists_(job.own_slabs<Tile>() > 0),
        feature_(job.work.bounds.feature + Tile::first_feature(job.half)),
        group_(job.weight_group),
        lane_(job.lane) {
    const core::Array& scales = job.params.inputs[kPlainScales];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      scales_[i] = static_cast<const std::byte*>(scales.data) +
                   scales.offset(group_, min(feature_ + 32 * i + lane_, job.params.n - 1), 0);
    }
  }

  /// Rows of scales are too short for TMA.
  __device__ __forceinline__ void load_with_warp(typename Tile::StageW& stage, int first_k_block,
                                                 ptx::Mbarrier& full) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!exists_) break;
      ptx::cp_async_4(
          reinterpret_cast<std::byte*>(stage[slab_]) + kPlainCodeBytes + 4 * (32 * i + lane_),
          scales_[i] + 2 * first_k_block);
    }
    ptx::cp_async_mbarrier_arrive(full);
    __syncwarp();
  }

  __device__ __forceinline__ int load(typename Tile::StageW& stage, int first_k_block,
                                      ptx::Mbarrier& full) const {
    if (!exists_) return 0;
    ptx::cp_async_bulk_tensor(stage[slab_], map_, {32 * first_k_block, feature_, group_}, full, 0,
                              policy_);
    return kPlainCodeBytes;
  }

  __device__ __forceinline__ void prefetch(int first_k_block) const {
    if (exists_) ptx::cp_async_bulk_prefetch_tensor(map_, {32 * first_k_block, feature_, group_});
  }

 private:
  static_assert(Tile::kAllSlabs == 2 && Tile::kKBlocks == 2 && !Tile::kHasClusters);

  const void* map_;
  std::uint64_t policy_;
  int slab_;
  bool exists_;
  int feature_;
  int group_;
  int lane_;
  const std::byte* scales_[2];
};

template <class Tile>
class PlainMxfp4Operands : public OperandDefaults {
 public:
  using Activations = SwizzledActivations<Tile, 64>;
  using Weights = PlainWeights<Tile>;
  static constexpr bool kMapsWeights = true;

  __device__ PlainMxfp4Operands(const GemmParams&, const Work&, ThreadCoord coord)
      : row_(coord.row()), block_(coord.lane % 4) {}

  template <class Loop, class Release, class Next>
  __device__ __forceinline__ void multiply(typename Tile::AccumulatorBits& acc,
                                           const Stage<Tile>& stage, Release release_previous,
                                           Next) {
    release_previous();
    const std::byte* slab = stage.slabs[0][0];
    uint4 codes[2];
    std::uint32_t scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_ + 8 * half;
      codes[half] = ptx::ld_shared_v4(slab + row * kPlainRowBytes + 16 * block_);
      scales[half] = ptx::ld_shared_u8(slab + kPlainCodeBytes + 4 * row + block_);
    }
    const bool has_large_scale = __any_sync(ptx::kAllLanes, max(scales[0], scales[1]) > kTopScale);
#pragma unroll
    for (int k_block = 0; k_block < 2; ++k_block) {
      Fragment fragments[4];
      const auto each = [&](auto value) {
#pragma unroll
        for (int i = 0; i < 16; ++i) fragments[i / 4][i % 4] = value(i);
      };
      each([&](int i) {
        return ptx::mul_bf16x2(plain_pair(word_of(codes[i % 2], 2 * k_block + i / 8), i / 2 % 4),
                               min(scales[i % 2], kTopScale) * 0x00800080U + 0x3F003F00U);
      });
      if (has_large_scale) [[unlikely]] {
        each([&](int i) { return ptx::mul_bf16x2(fragments[i / 4][i % 4], rest(scales[i % 2])); });
      }
      for (std::uint32_t& pair : reinterpret_cast<std::uint32_t(&)[16]>(fragments)) ptx::pin(pair);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        ptx::Wgmma<Loop::kWidth>::template from_registers<ptx::MmaType::bf16, false>(
            acc[0], fragments[step], ptx::advance_k<false>(stage.x_tile(k_block), step));
      }
      ptx::wgmma_commit_group();
    }
    ptx::wgmma_wait_group<0>();
  }

  __device__ void finish(typename Tile::Accumulators&, const Work&) {}

 private:
  /// Up to this byte a scale has room to make up for pairs that are 2^126 too small.
  static constexpr std::uint32_t kTopScale = 128;

  static __device__ std::uint32_t rest(std::uint32_t scale) {
    return scale_pair(scale == core::kNanScale ? scale : max(scale, kTopScale) - 1);
  }

  int row_;
  int block_;
};

}  // namespace nybl::hopper

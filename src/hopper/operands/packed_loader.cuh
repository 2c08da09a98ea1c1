// Fills one stage with packed weights.
#pragma once

#include "hopper/operands/swizzled_loader.cuh"

namespace nybl::hopper {

template <class Tile>
__device__ __forceinline__ int packed_tile_bytes(const Int4Layout& int4) {
  constexpr bool kVaries = is_int4(Tile::kKind);
  constexpr int kTilesPerKBlock = k_block_elements(Tile::kKind) / kPackedSide;
  return kVaries ? int4.tile_bytes : Tile::kSlabBytes / kTilesPerKBlock;
}

/// A slab's k-blocks are neighbouring packed tiles, so they are one copy and need no tensor map.
template <class Tile>
class PackedWeights {
 public:
  __device__ __forceinline__ explicit PackedWeights(const LoadJob& job)
      : policy_(job.weight_policy()),
        multicast_(Multicast::of_weights(job.options.place, job.half)),
        tile_bytes_(packed_tile_bytes<Tile>(job.params.int4)),
        half_(job.half),
        slabs_(job.own_slabs<Tile>()),
        log_terms_(job.options.log_x_terms),
        row_tiles_(core::ceil_div(job.x.k, kPackedSide)) {
    // The array's rows are rows of packed tiles, and its strides count bytes.
    const core::Array& w = job.w.array;
    const unsigned feature = job.work.bounds.feature + Tile::first_feature(job.half);
    row_ = static_cast<const std::byte*>(w.data) +
           w.offset(job.weight_group, feature / kPackedSide, 0);
    slab_pair_bytes_ = w.row_stride * (2 / Tile::kMatrices);
    // The FP16 tier is for large GEMMs only, and its producer has no registers to spare.
    if constexpr (has_row_factors(Tile::kKind) && Tile::kKind != OperandKind::mxfp4_f16) {
      prefetch_factors(job);
    }
  }

  __device__ __forceinline__ int load(typename Tile::StageW& stage, int first_k_block,
                                      ptx::Mbarrier& full) const {
    const int copies = Tile::kKBlocks > 1 ? log_terms_ + 1 : 1;
    for_each_slab(first_k_block, [&](int slab, const std::byte* source) {
      if (kMulticasts && multicast_.receivers != 0) {
        if (!multicast_.is_mine) return;
        return ptx::cp_async_bulk_multicast(stage[slab], source, bytes(first_k_block), full,
                                            multicast_.receivers);
      }
      if (copies == 1) {
        ptx::cp_async_bulk(stage[slab], source, bytes(first_k_block), full, policy_);
      } else {
#pragma unroll
        for (int i = 0; i < Tile::kKBlocks; ++i) {  // Both terms of x meet the same packed tile.
          if (i >= 2 && i / 2 >= tiles(first_k_block)) break;
          ptx::cp_async_bulk(stage[slab][0] + i * tile_bytes_, source + i / 2 * tile_bytes_,
                             tile_bytes_, full, policy_);
        }
      }
    });
    return slabs_ * copies * bytes(first_k_block);
  }

  __device__ __forceinline__ void prefetch(int first_k_block) const {
    for_each_slab(first_k_block, [&](int, const std::byte* source) {
      ptx::cp_async_bulk_prefetch(source, bytes(first_k_block));
    });
  }

 private:
  static constexpr int kTilesPerKBlock = k_block_elements(Tile::kKind) / kPackedSide;
  static constexpr bool kMulticasts = multicasts_weights(Tile::kKind);

  /// Or a consumer would wait for DRAM in every work. L1 is not coherent, but folding always has a
  /// gate, which has waited for whatever wrote them.
  __device__ __forceinline__ void prefetch_factors(const LoadJob& job) const {
    if (job.lane / 2 >= slabs_) return;
    const int row = job.work.bounds.feature + Tile::first_feature(job.lane / 2 * 2 + half_);
    ptx::prefetch<Tile::kKind == OperandKind::w4a8>(
        job.params.w_factors[Tile::matrix(half_)] +
        job.weight_group * (job.w.array.group_stride / 4) + row + job.lane % 2 * 32);
  }

  __device__ int first_tile(int k_block) const { return (k_block >> log_terms_) * kTilesPerKBlock; }

  /// A row may end within a stage.
  __device__ int tiles(int first_k_block) const {
    constexpr int kMost = Tile::kKBlocks * kTilesPerKBlock;
    return kMost == 1 ? 1 : min(kMost >> log_terms_, row_tiles_ - first_tile(first_k_block));
  }

  __device__ int bytes(int first_k_block) const { return tiles(first_k_block) * tile_bytes_; }

  template <class Visit>
  __device__ __forceinline__ void for_each_slab(int first_k_block, Visit visit) const {
    const std::byte* source = row_ + std::int64_t{first_tile(first_k_block)} * tile_bytes_;
#pragma unroll
    for (int slab = 0; slab < Tile::kAllSlabs; slab += 2) {
      if (slab / 2 >= slabs_) break;
      visit(slab + half_, source + slab / 2 * slab_pair_bytes_);
    }
  }

  std::uint64_t policy_;
  Multicast multicast_;
  int tile_bytes_;
  int half_;
  int slabs_;
  int log_terms_;
  int row_tiles_;
  const std::byte* row_;
  std::int64_t slab_pair_bytes_;
};

}  // namespace nybl::hopper

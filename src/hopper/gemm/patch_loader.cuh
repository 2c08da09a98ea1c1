// Fills one stage with packed MXFP4 weights, and hands each consumer thread its share of them.
#pragma once

#include "hopper/gemm/stage_loader.cuh"

namespace nybl::hopper {

/// What one thread decodes of a patch.
struct PatchShare {
  uint4 codes;
  std::uint32_t scales;

  static __device__ PatchShare of(const std::byte* patch, Seat seat) {
    const unsigned thread = seat.thread();
    return {ptx::load_vector_now(patch + 16 * thread),
            ptx::load_word_now(patch + kPatchCodeBytes + (thread & ~3U))};
  }

  __device__ std::uint32_t word(int index) const {
    const std::uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    return words[index];
  }
};

/// A slab's chunks are neighbouring patches, so they are one copy and need no tensor map. They
/// are so few bytes that a cluster gains nothing by sharing them.
template <class Tile>
class PatchWeights {
 public:
  __device__ __forceinline__ explicit PatchWeights(const LoadJob& job)
      : policy_(job.weight_policy()),
        half_(job.half),
        slabs_(job.own_slabs<Tile>()),
        log_terms_(Tile::kFormat == Format::mxfp4 ? job.params.log_x_terms : 0),
        row_patches_(core::ceil_div(job.x.k, kPatchSide)) {
    // The array's rows are rows of patches, and its strides count bytes.
    const core::Array& w = job.w.array;
    const unsigned feature = job.work.region.feature + Tile::first_feature(job.half);
    row_ =
        static_cast<const std::byte*>(w.data) + w.offset(job.weight_group, feature / kPatchSide, 0);
    slab_pair_bytes_ = w.row_stride * (2 / Tile::kMatrices);
  }

  __device__ __forceinline__ int load(typename Tile::StageW& stage, int first_chunk,
                                      ptx::Barrier& full) const {
    // Both terms of the activations meet the same patch.
    const int copies = Tile::kChunks == 2 ? log_terms_ + 1 : 1;
    for_each_slab(first_chunk, [&](int slab, const std::byte* source) {
      ptx::load_bytes(stage[slab], source, bytes(first_chunk), full, policy_);
      if (copies == 2) {
        ptx::load_bytes(stage[slab][Tile::kChunks - 1], source, kPatchBytes, full, policy_);
      }
    });
    return slabs_ * copies * bytes(first_chunk);
  }

  __device__ __forceinline__ void prefetch(int first_chunk) const {
    for_each_slab(first_chunk, [&](int, const std::byte* source) {
      ptx::prefetch_bytes(source, bytes(first_chunk));
    });
  }

 private:
  static constexpr int kChunkPatches = Tile::kSlabBytes / kPatchBytes;
  static_assert(Tile::kChunks * kChunkPatches <= 2);

  __device__ int first_patch(int chunk) const { return (chunk >> log_terms_) * kChunkPatches; }

  /// A row may end between a stage's two patches.
  __device__ int bytes(int first_chunk) const {
    const bool has_two = Tile::kChunks * kChunkPatches == 2 && log_terms_ == 0 &&
                         first_patch(first_chunk) + 1 < row_patches_;
    return has_two ? 2 * kPatchBytes : kPatchBytes;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_slab(int first_chunk, Visit visit) const {
    const std::byte* source = row_ + std::int64_t{first_patch(first_chunk)} * kPatchBytes;
#pragma unroll
    for (int slab = 0; slab < Tile::kAllSlabs; slab += 2) {
      if (slab / 2 >= slabs_) break;
      visit(slab + half_, source + slab / 2 * slab_pair_bytes_);
    }
  }

  std::uint64_t policy_;
  int half_;
  int slabs_;
  int log_terms_;
  int row_patches_;
  const std::byte* row_;
  std::int64_t slab_pair_bytes_;
};

}  // namespace nybl::hopper

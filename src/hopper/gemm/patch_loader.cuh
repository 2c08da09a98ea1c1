// Fills one stage with packed MXFP4 weights, and hands each consumer thread its share of them.
#pragma once

#include "hopper/gemm/stage_loader.cuh"

namespace nybl::hopper {

/// What one thread decodes of a patch.
struct PatchShare {
  uint4 codes;
  std::uint32_t scales;

  static __device__ PatchShare of(const std::byte* patch, Seat seat) {
    return {reinterpret_cast<const uint4*>(patch)[seat.thread()],
            reinterpret_cast<const std::uint32_t*>(patch + kPatchCodeBytes)[seat.thread() / 4]};
  }

  __device__ std::uint32_t word(int index) const {
    const std::uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    return words[index];
  }
};

/// A slab's chunks are neighbouring patches, so they are one copy and need no tensor map. They
/// are so few bytes that a cluster gains nothing by sharing them.
template <class Tile>
struct PatchWeights {
  static __device__ __forceinline__ int load(typename Tile::StageW& stage, int slab, const Input& w,
                                             const StageLoad& load) {
    ptx::load_bytes(stage[slab], source(slab, w, load), bytes(w, load), load.full);
    return bytes(w, load);
  }

  static __device__ __forceinline__ void prefetch(int slab, const Input& w, const StageLoad& load) {
    ptx::prefetch_bytes(source(slab, w, load), bytes(w, load));
  }

 private:
  static constexpr int kPatchesInChunk = Tile::kSlabBytes / kPatchBytes;

  /// The array's rows are rows of patches, and its strides count bytes.
  static __device__ const std::byte* source(int slab, const Input& w, const StageLoad& load) {
    const unsigned feature = load.work.region.feature + Tile::first_feature(slab);
    return static_cast<const std::byte*>(w.array.data) +
           w.array.offset(load.weight_group, feature / kPatchSide, 0) +
           std::int64_t{load.first_chunk >> load.log_x_terms} * Tile::kSlabBytes;
  }

  static __device__ int bytes(const Input& w, const StageLoad& load) {
    const int whole = ((load.chunks + load.log_x_terms) >> load.log_x_terms) * Tile::kSlabBytes;
    if constexpr (kPatchesInChunk == 1) return whole;
    // A row may end in the middle of a chunk.
    return min(whole, static_cast<int>(w.array.row_stride) - load.first_chunk * Tile::kSlabBytes);
  }
};

}  // namespace nybl::hopper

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
struct PatchWeights {
  static __device__ __forceinline__ int load(typename Tile::StageW& stage, const StageLoad& load) {
    int total = 0;
    load.for_each_slab<Tile>([&](int slab, const Input& w, int feature) {
      const std::byte* from = source(w, feature, load);
      total += bytes(load);
      if (Tile::kChunks == 1 || load.log_x_terms == 0) {
        ptx::load_bytes(stage[slab], from, bytes(load), load.full, load.streams_weights);
      } else {  // Both terms of the activations meet the same patch.
#pragma unroll 1
        for (int c = 0; c < load.chunks; ++c) {
          ptx::load_bytes(stage[slab][c], from + c / 2 * kPatchBytes, kPatchBytes, load.full,
                          load.streams_weights);
        }
      }
    });
    return total;
  }

  static __device__ __forceinline__ void prefetch(const StageLoad& load) {
    load.for_each_slab<Tile>([&](int, const Input& w, int feature) {
      ptx::prefetch_bytes(source(w, feature, load), bytes(load) >> load.log_x_terms);
    });
  }

 private:
  /// The array's rows are rows of patches, and its strides count bytes.
  static __device__ const std::byte* source(const Input& w, unsigned feature,
                                            const StageLoad& load) {
    return static_cast<const std::byte*>(w.array.data) +
           w.array.offset(load.weight_group, feature / kPatchSide, 0) +
           std::int64_t{load.first_chunk >> load.log_x_terms} * Tile::kSlabBytes;
  }

  static __device__ int bytes(const StageLoad& load) {
    if constexpr (Tile::kSlabBytes == kPatchBytes) return load.chunks * kPatchBytes;
    // A chunk is two patches, and a row may end between them.
    return load.inputs[kX].k - load.first_chunk * 2 * kPatchSide > kPatchSide ? 2 * kPatchBytes
                                                                              : kPatchBytes;
  }
};

}  // namespace nybl::hopper

// The fix-up of a wide tile. Each warp leaves its partial sums in its block's slot and raises a
// flag; the same warp of the tile's first split adds them, and lowers the flag.
#pragma once

#include <cuda/atomic>

#include "hopper/mainloop/work.cuh"

namespace nybl::hopper {

template <class Tile>
class FlaggedPartials {
 public:
  __device__ FlaggedPartials(const GemmParams& params, const Work& work, ThreadCoord coord)
      : params_(params), work_(work), coord_(coord) {}

  __device__ __forceinline__ void leave(const typename Tile::Accumulators& acc) const {
    float4* slot = slot_of(blockIdx.x);
    for_each_vector([&](int slab, int i, int index) {
      const float* four = &acc[slab][i];
      __stcg(slot + index, {four[0], four[1], four[2], four[3]});
    });
    __syncwarp();
    // A thread that reads its own sums back needs no flag, and another block may be watching it.
    if (coord_.lane == 0 && !work_.fixup.is_serial()) {
      Flag(flag_of(blockIdx.x)).store(raised(), cuda::memory_order_release);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void add_to(typename Tile::Accumulators& acc) const {
    const int partials = work_.fixup.partials();
    const bool watches = coord_.lane < partials && !work_.fixup.is_serial();
    const Flag flag(flag_of(source_block(watches ? coord_.lane : 0)));
    ptx::spin_until([&] { return !watches || flag.load(cuda::memory_order_acquire) == raised(); });
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < partials; first += kPartialsAtOnce) {
      const float4* slots[kPartialsAtOnce];
#pragma unroll
      for (int j = 0; j < kPartialsAtOnce; ++j) {
        slots[j] = slot_of(source_block(first + j));
        asm volatile("" : "+l"(slots[j]));  // Or every vector's address gets a pair of registers.
      }
      for_each_vector([&](int slab, int i, int index) {
#pragma unroll
        for (int j = 0; j < kPartialsAtOnce; ++j) {
          const bool exists = j == 0 || first + j < partials;
          const float4 part = exists ? __ldcg(slots[j] + index) : float4{0, 0, 0, 0};
          acc[slab][i] += part.x;
          acc[slab][i + 1] += part.y;
          acc[slab][i + 2] += part.z;
          acc[slab][i + 3] += part.w;
        }
      });
    }
    __syncwarp();
    if (watches) flag.store(0, cuda::memory_order_relaxed);
  }

 private:
  using Flag = cuda::atomic_ref<std::uint64_t, cuda::thread_scope_device>;

  static constexpr int kThreads = Tile::kConsumerThreads;
  static constexpr int kVectors = Tile::kSlabs * Tile::kTokens / 8;
  static_assert(kMaxSms * Tile::kBlocksPerSm * kVectors * kThreads * sizeof(float4) <=
                kPartialBytes);
  /// Small tiles fetch several partial sums at a time, since they wait on latency, not bandwidth.
  static constexpr int kPartialsAtOnce = kVectors <= (Tile::kConsumers == 1 ? 8 : 4) ? 3 : 1;
  static constexpr int kTokensAtOnce = Tile::kLayout.partial_step;

  __device__ std::uint64_t raised() const { return params_.scratch.raised; }

  __device__ int source_block(int partial) const {
    return blockIdx.x - (partial + !work_.fixup.is_serial()) * cluster_place<Tile>(params_).size();
  }

  __device__ std::uint64_t& flag_of(int block) const {
    return params_.scratch.flags[block * kFlagsPerBlock + coord_.warpgroup * 4 + coord_.warp];
  }

  __device__ float4* slot_of(int block) const {
    return reinterpret_cast<float4*>(params_.scratch.partials) + block * kVectors * kThreads +
           coord_.consumer_thread();
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_vector(Visit visit) const {
#pragma unroll
    for (int first = 0; first < Tile::kTokens; first += kTokensAtOnce) {
      if (first >= work_.bounds.tokens) break;
#pragma unroll
      for (int token = first; token < first + kTokensAtOnce; token += 8) {
#pragma unroll
        for (int slab = 0; slab < Tile::kSlabs; ++slab) {
          visit(slab, token / 2, (token / 8 * Tile::kSlabs + slab) * kThreads);
        }
      }
    }
  }

  const GemmParams& params_;
  const Work& work_;
  ThreadCoord coord_;
};

}  // namespace nybl::hopper

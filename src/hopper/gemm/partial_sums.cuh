// How the pieces of a split tile meet. Each warp of a helper leaves its sums in its block's slot
// and raises a flag; the same warp of the owner adds them in the order of K and lowers the flag.
#pragma once

#include <cuda/atomic>

#include "hopper/gemm/work.cuh"

namespace nybl::hopper {

template <class Tile>
class PartialSums {
 public:
  __device__ PartialSums(const GemmParams& params, Seat seat) : params_(params), seat_(seat) {}

  __device__ __forceinline__ void send(const typename Tile::Sums& sums, const Work& work) const {
    const Flag flag(flag_of(blockIdx.x));
    if (params_.split.reuses_slots()) {
      ptx::spin_until([&] { return flag.load(cuda::memory_order_acquire) != raised(); });
    }
    float4* slot = slot_of(blockIdx.x);
    for_each_vector(work, [&](int slab, int i, int index) {
      const float* four = &sums[slab][i];
      __stcg(slot + index, {four[0], four[1], four[2], four[3]});
    });
    __syncwarp();
    if (seat_.lane == 0) flag.store(raised(), cuda::memory_order_release);
    __syncwarp();
  }

  __device__ __forceinline__ void collect(typename Tile::Sums& sums, const Work& work) const {
    const bool watches = seat_.lane < work.helpers;
    const Flag flag(flag_of(helper_block(watches ? seat_.lane : 0)));
    ptx::spin_until([&] { return !watches || flag.load(cuda::memory_order_acquire) == raised(); });
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < work.helpers; first += kHelpersAtOnce) {
      const float4* slots[kHelpersAtOnce];
#pragma unroll
      for (int j = 0; j < kHelpersAtOnce; ++j) {
        slots[j] = slot_of(helper_block(first + j));
        asm volatile("" : "+l"(slots[j]));  // Or every vector's address gets a pair of registers.
      }
      for_each_vector(work, [&](int slab, int i, int index) {
#pragma unroll
        for (int j = 0; j < kHelpersAtOnce; ++j) {
          const bool exists = j == 0 || first + j < work.helpers;
          const float4 part = exists ? __ldcg(slots[j] + index) : float4{0, 0, 0, 0};
          sums[slab][i] += part.x;
          sums[slab][i + 1] += part.y;
          sums[slab][i + 2] += part.z;
          sums[slab][i + 3] += part.w;
        }
      });
    }
    __syncwarp();
    if (watches) {
      flag.store(0, params_.split.reuses_slots() ? cuda::memory_order_release
                                                 : cuda::memory_order_relaxed);
    }
  }

 private:
  using Flag = cuda::atomic_ref<std::uint64_t, cuda::thread_scope_device>;

  static constexpr int kThreads = Tile::kConsumerThreads;
  static constexpr int kVectors = Tile::kSlabs * Tile::kTokens / 8;
  static_assert(kMaxSms * Tile::kBlocksPerSm * kVectors * kThreads * sizeof(float4) <=
                kPartialSumBytes);
  /// Small tiles fetch several helpers' sums at a time, since they wait on latency, not bandwidth.
  static constexpr int kHelpersAtOnce = kVectors <= (Tile::kConsumers == 1 ? 8 : 4) ? 3 : 1;
  static constexpr int kTokensAtOnce = Tile::kTokens % 64 == 0 ? 64 : 32;

  __device__ std::uint64_t raised() const { return params_.scratch.raised; }

  __device__ int helper_block(int helper) const {
    return blockIdx.x - (helper + 1) * cluster_place<Tile>(params_).size();
  }

  __device__ std::uint64_t& flag_of(int block) const {
    return params_.scratch.flags[block * kFlagsPerBlock + seat_.warpgroup * 4 + seat_.warp];
  }

  __device__ float4* slot_of(int block) const {
    return reinterpret_cast<float4*>(params_.scratch.sums) + block * kVectors * kThreads +
           seat_.consumer_thread();
  }

  template <class Visit>
  static __device__ __forceinline__ void for_each_vector(const Work& work, Visit visit) {
#pragma unroll
    for (int first = 0; first < Tile::kTokens; first += kTokensAtOnce) {
      if (first >= work.region.tokens) break;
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
  Seat seat_;
};

}  // namespace nybl::hopper

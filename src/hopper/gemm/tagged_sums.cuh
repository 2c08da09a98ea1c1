// How the pieces of a narrow tile meet. A flag after the sums costs a fence and a second trip to
// L2. Here each pair of sums carries its own flag, in one 16-byte access, and the owner clears it.
#pragma once

#include "hopper/gemm/work.cuh"

namespace nybl::hopper {

template <class Tile>
class TaggedSums {
 public:
  __device__ TaggedSums(const GemmParams& params, Seat seat) : params_(params), seat_(seat) {}

  __device__ __forceinline__ void send(const typename Tile::Sums& sums, const Work& work) const {
    const bool slots_are_reused = params_.split.pieces > 1;
    for_each_step(work, [&](int step) {
      Tagged* slot = slot_of(blockIdx.x, step);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        if (slots_are_reused)
          ptx::spin_until([&] { return load(slot + i * kThreads).tag != raised(); });
        const float* pair = &sums[i / 2][4 * step + i % 2 * 2];
        store(slot + i * kThreads, {{pair[0], pair[1]}, raised()});
      }
    });
  }

  __device__ __forceinline__ void collect(typename Tile::Sums& sums, const Work& work) const {
    for_each_step(work, [&](int step) {
#pragma unroll 1
      for (int first = 0; first < work.helpers; first += kHelpersAtOnce) {
        const auto address = [&](int j, int i) {
          return slot_of(blockIdx.x - 1 - min(first + j, work.helpers - 1), step) + i * kThreads;
        };
        Tagged parts[kHelpersAtOnce][kPairs];
        ptx::spin_until([&] {
          bool all = true;
#pragma unroll
          for (int n = 0; n < kHelpersAtOnce * kPairs; ++n) {
            parts[n / kPairs][n % kPairs] = load(address(n / kPairs, n % kPairs));
          }
#pragma unroll
          for (int n = 0; n < kHelpersAtOnce * kPairs; ++n) {
            all &= parts[n / kPairs][n % kPairs].tag == raised();
          }
          return all;
        });
#pragma unroll
        for (int j = 0; j < kHelpersAtOnce && first + j < work.helpers; ++j) {
#pragma unroll
          for (int i = 0; i < kPairs; ++i) {
            sums[i / 2][4 * step + i % 2 * 2] += parts[j][i].pair.x;
            sums[i / 2][4 * step + i % 2 * 2 + 1] += parts[j][i].pair.y;
            store(address(j, i), {});
          }
        }
      }
    });
  }

 private:
  static_assert(!Tile::kHasClusters);
  static constexpr int kThreads = Tile::kConsumers * kWarpgroupThreads;
  static constexpr int kSteps = Tile::kTokens / 8;
  static constexpr int kPairs = 2 * Tile::kSlabs;  // Of a thread, for a step of 8 tokens.
  static constexpr int kHelpersAtOnce = (Tile::kConsumers == 1 ? 16 : 8) / kPairs;

  struct alignas(16) Tagged {
    float2 pair;
    std::uint64_t tag;
  };

  static __device__ Tagged load(const Tagged* source) {
    const auto [pair, tag] = ptx::load_atomically(source);
    return {cuda::std::bit_cast<float2>(pair), tag};
  }

  static __device__ void store(Tagged* target, Tagged value) {
    ptx::store_atomically(target, {cuda::std::bit_cast<std::uint64_t>(value.pair), value.tag});
  }

  __device__ std::uint64_t raised() const { return params_.scratch.raised; }

  __device__ Tagged* slot_of(int block, int step) const {
    return reinterpret_cast<Tagged*>(params_.scratch.sums) +
           ((block * kSteps + step) * kPairs * kThreads + seat_.warpgroup * kWarpgroupThreads +
            seat_.thread());
  }

  template <class Visit>
  static __device__ __forceinline__ void for_each_step(const Work& work, Visit visit) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (8 * step < work.region.tokens) visit(step);
    }
  }

  const GemmParams& params_;
  Seat seat_;
};

}  // namespace nybl::hopper

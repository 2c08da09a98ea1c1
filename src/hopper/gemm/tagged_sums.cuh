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
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (i == kPairs / 2 && is_half_empty(work)) break;
      Tagged* place = slot_of(blockIdx.x) + i * kThreads;
      if (params_.split.reuses_slots())
        ptx::spin_until([&] { return load(place).tag != raised(); });
      store(place, {{pair_of(sums, i)[0], pair_of(sums, i)[1]}, raised()});
    }
  }

  __device__ __forceinline__ void collect(typename Tile::Sums& sums, const Work& work) const {
    is_half_empty(work) ? collect<kPairs / 2>(sums, work.helpers)
                        : collect<kPairs>(sums, work.helpers);
  }

 private:
  static_assert(!Tile::kHasClusters);
  static constexpr int kThreads = Tile::kConsumerThreads;
  static constexpr int kPairs = Tile::kSlabs * Tile::kTokens / 4;
  static constexpr int kLoadsAtOnce = Tile::kLayout.consumer_registers <= 128 ? 8
                                      : kPairs == 8                           ? 24
                                                                              : 16;

  struct alignas(16) Tagged {
    float2 pair;
    std::uint64_t tag;
  };

  static_assert(kMaxBlocks * kPairs * kThreads * sizeof(Tagged) <= kPartialSumBytes);

  static __device__ Tagged load(const Tagged* source) {
    const auto [pair, tag] = ptx::load_atomically(source);
    return {cuda::std::bit_cast<float2>(pair), tag};
  }

  static __device__ void store(Tagged* target, Tagged value) {
    ptx::store_atomically(target, {cuda::std::bit_cast<std::uint64_t>(value.pair), value.tag});
  }

  __device__ std::uint64_t raised() const { return params_.scratch.raised; }

  __device__ Tagged* slot_of(int block) const {
    return reinterpret_cast<Tagged*>(params_.scratch.sums) +
           (block * kPairs * kThreads + seat_.consumer_thread());
  }

  /// The first half of the pairs is for the first half of the tokens.
  static __device__ bool is_half_empty(const Work& work) {
    return work.region.tokens <= Tile::kTokens / 2;
  }

  template <class Sums>
  static __device__ __forceinline__ auto* pair_of(Sums& sums, int i) {
    return &sums[i % Tile::kSlabs][i / Tile::kSlabs * 2];
  }

  template <int kUsed>
  __device__ __forceinline__ void collect(typename Tile::Sums& sums, int helpers) const {
#pragma unroll 1
    for (int first = 0; first < helpers; first += kLoadsAtOnce / kUsed) {
      const auto place = [&](int n) {
        return slot_of(blockIdx.x - 1 - (first + n / kUsed)) + n % kUsed * kThreads;
      };
      Tagged parts[kLoadsAtOnce];
      ptx::spin_until([&] {
#pragma unroll
        for (int n = 0; n < kLoadsAtOnce; ++n)
          parts[n] =
              n < kUsed || first + n / kUsed < helpers ? load(place(n)) : Tagged{{0, 0}, raised()};
        bool all = true;
#pragma unroll
        for (const Tagged& part : parts) all &= part.tag == raised();
        return all;
      });
#pragma unroll
      for (int n = 0; n < kLoadsAtOnce; ++n) {
        if (n % kUsed == 0 && first + n / kUsed >= helpers) break;
        pair_of(sums, n % kUsed)[0] += parts[n].pair.x;
        pair_of(sums, n % kUsed)[1] += parts[n].pair.y;
        store(place(n), {});
      }
    }
  }

  const GemmParams& params_;
  Seat seat_;
};

}  // namespace nybl::hopper

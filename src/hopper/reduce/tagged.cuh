// The fix-up of a narrow tile. A flag after the partial sums costs a fence and a second trip to L2.
// Here each pair of sums carries its own flag, in one 16-byte access, and its reader clears it.
#pragma once

#include "hopper/mainloop/work.cuh"

namespace nybl::hopper {

template <class Tile>
class TaggedPartials {
 public:
  __device__ TaggedPartials(const GemmParams& params, const Work& work, ThreadCoord coord)
      : params_(params), work_(work), coord_(coord) {}

  __device__ __forceinline__ void leave(const typename Tile::Accumulators& acc) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (i == kPairs / 2 && is_half_empty()) break;
      store(slot_of(blockIdx.x) + i * kThreads,
            {{pair_of(acc, i)[0], pair_of(acc, i)[1]}, raised()});
    }
  }

  __device__ __forceinline__ void add_to(typename Tile::Accumulators& acc) const {
    is_half_empty() ? add_to<kPairs / 2>(acc) : add_to<kPairs>(acc);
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

  static_assert(kMaxBlocks * kPairs * kThreads * sizeof(Tagged) <= kPartialBytes);

  static __device__ Tagged load(const Tagged* source) {
    const auto [pair, tag] = ptx::ld_relaxed_b128(source);
    return {cuda::std::bit_cast<float2>(pair), tag};
  }

  static __device__ void store(Tagged* target, Tagged value) {
    ptx::st_relaxed_b128(target, {cuda::std::bit_cast<std::uint64_t>(value.pair), value.tag});
  }

  /// Another block may be watching this slot already, and must not take sums that are not for it.
  __device__ std::uint64_t raised() const {
    return work_.fixup.is_serial() ? 0 : params_.scratch.raised;
  }

  __device__ Tagged* slot_of(int block) const {
    return reinterpret_cast<Tagged*>(params_.scratch.partials) +
           (block * kPairs * kThreads + coord_.consumer_thread());
  }

  /// The first half of the pairs is for the first half of the tokens.
  __device__ bool is_half_empty() const {
    return work_.bounds.tokens <= Tile::kLayout.partial_step;
  }

  template <class Accumulators>
  static __device__ __forceinline__ auto* pair_of(Accumulators& acc, int i) {
    return &acc[i % Tile::kSlabs][i / Tile::kSlabs * 2];
  }

  template <int kUsed>
  __device__ __forceinline__ void add_to(typename Tile::Accumulators& acc) const {
    const int partials = work_.fixup.partials();
    const int nearest = blockIdx.x - !work_.fixup.is_serial();
#pragma unroll 1
    for (int first = 0; first < partials; first += kLoadsAtOnce / kUsed) {
      const auto place = [&](int n) {
        return slot_of(nearest - (first + n / kUsed)) + n % kUsed * kThreads;
      };
      Tagged parts[kLoadsAtOnce];
      ptx::spin_until([&] {
#pragma unroll
        for (int n = 0; n < kLoadsAtOnce; ++n)
          parts[n] =
              n < kUsed || first + n / kUsed < partials ? load(place(n)) : Tagged{{0, 0}, raised()};
        bool all = true;
#pragma unroll
        for (const Tagged& part : parts) all &= part.tag == raised();
        return all;
      });
#pragma unroll
      for (int n = 0; n < kLoadsAtOnce; ++n) {
        if (n % kUsed == 0 && first + n / kUsed >= partials) break;
        pair_of(acc, n % kUsed)[0] += parts[n].pair.x;
        pair_of(acc, n % kUsed)[1] += parts[n].pair.y;
        store(place(n), {});
      }
    }
  }

  const GemmParams& params_;
  const Work& work_;
  ThreadCoord coord_;
};

}  // namespace nybl::hopper

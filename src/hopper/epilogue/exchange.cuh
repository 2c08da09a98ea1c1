// Tiles in which half of the threads sum gate and half sum up. With 256 tokens these are the two
// consumers, so that each decodes a weight once. With 32 features they are the two halves of one
// slab, so that a small layer fills the SMs without cutting K. They then exchange, and each has
// both accumulators for half of the tokens.
#pragma once

#include "hopper/mainloop/work.cuh"

namespace nybl::hopper {

/// Afterwards the first half of `acc` is gate, and the second half up.
template <class Tile>
__device__ __forceinline__ void exchange_halves(typename Tile::Accumulators& acc,
                                                std::byte* staging, int each_bytes,
                                                ThreadCoord coord) {
  constexpr int kHalf = Tile::kTokens / 4;
  constexpr int kVectors = Tile::kStagingBytes / kWarpgroupThreads / sizeof(float4);
  constexpr int kThreads = Tile::kConsumerThreads;
  const unsigned thread = Tile::slab_of(coord.warpgroup, 0) * kWarpgroupThreads + coord.thread();
  // A consumer's inboxes lie in its own staging area, which its store may reuse first.
  const auto box_of = [&](unsigned reader) {
    return reinterpret_cast<float4*>(staging + reader / kWarpgroupThreads * each_bytes) +
           reader % kWarpgroupThreads;
  };
  float4* inbox = box_of(thread);
  float4* outbox = box_of(thread ^ kThreads / 2);
  const bool has_gate = Tile::kConsumers == 2 ? coord.warpgroup == 0 : coord.warp < 2;
  const auto for_each_vector = [&](int first, auto visit) {
    const auto from = [&](float* four) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) visit(four + 4 * i, i * kWarpgroupThreads);
    };
    has_gate ? from(&acc[0][kHalf + first]) : from(&acc[0][first]);
  };
#pragma unroll
  for (int first = 0; first < kHalf; first += 4 * kVectors) {
    ptx::bar_sync_consumers<kThreads>();
    for_each_vector(first, [&](const float* v, int at) { outbox[at] = {v[0], v[1], v[2], v[3]}; });
    ptx::bar_sync_consumers<kThreads>();
    for_each_vector(first, [&](float* v, int at) {
      const float4 got = inbox[at];
      v[0] = got.x, v[1] = got.y, v[2] = got.z, v[3] = got.w;
    });
  }
}

}  // namespace nybl::hopper

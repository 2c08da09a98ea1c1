// Tiles in which half of the threads sum gate and half sum up. With 256 tokens these are the two
// consumers, so that each decodes a weight once. With 32 features they are the two halves of one
// slab, so that a small layer fills the SMs without cutting K. They then trade, and each has both
// sums for half of the tokens.
#pragma once

#include "hopper/gemm/work.cuh"

namespace nybl::hopper {

/// Afterwards the first half of `sums` is gate, and the second half up.
template <class Tile>
__device__ __forceinline__ void trade_halves(typename Tile::Sums& sums, std::byte* staging,
                                             Seat seat) {
  constexpr int kHalf = Tile::kTokens / 4;
  constexpr int kVectors = Tile::kStagingBytes / kWarpgroupThreads / sizeof(float4);
  constexpr int kThreads = Tile::kConsumerThreads;
  const unsigned thread = Tile::slab_of(seat.warpgroup, 0) * kWarpgroupThreads + seat.thread();
  // A consumer's inboxes lie in its own staging area, which its store may reuse first.
  const auto box_of = [&](unsigned owner) {
    return reinterpret_cast<float4*>(staging + owner / kWarpgroupThreads * Tile::kStagingBytes) +
           owner % kWarpgroupThreads;
  };
  float4* inbox = box_of(thread);
  float4* outbox = box_of(thread ^ kThreads / 2);
  const bool has_gate = Tile::kConsumers == 2 ? seat.warpgroup == 0 : seat.warp < 2;
  const auto for_each_vector = [&](int first, auto visit) {
    const auto from = [&](float* four) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) visit(four + 4 * i, i * kWarpgroupThreads);
    };
    has_gate ? from(&sums[0][kHalf + first]) : from(&sums[0][first]);
  };
#pragma unroll
  for (int first = 0; first < kHalf; first += 4 * kVectors) {
    ptx::sync_consumers<kThreads>();
    for_each_vector(first, [&](const float* v, int at) { outbox[at] = {v[0], v[1], v[2], v[3]}; });
    ptx::sync_consumers<kThreads>();
    for_each_vector(first, [&](float* v, int at) {
      const float4 got = inbox[at];
      v[0] = got.x, v[1] = got.y, v[2] = got.z, v[3] = got.w;
    });
  }
}

}  // namespace nybl::hopper

// In the widest gated tile one consumer sums gate and the other up, so that each decodes a weight
// once for 256 tokens. They then trade halves, and each has both sums for half of the tokens.
#pragma once

#include "hopper/gemm/work.cuh"

namespace nybl::hopper {

/// Afterwards the first half of `sums` is gate, and the second half up.
template <class Tile>
__device__ __forceinline__ void trade_halves(typename Tile::Sums& sums,
                                             std::byte (&staging)[2][Tile::kStagingBytes],
                                             Seat seat) {
  constexpr int kHalf = Tile::kTokens / 4;
  constexpr int kVectors = Tile::kStagingBytes / kWarpgroupThreads / sizeof(float4);
  auto* inbox = reinterpret_cast<float4*>(staging[seat.warpgroup]) + seat.thread();
  auto* outbox = reinterpret_cast<float4*>(staging[1 - seat.warpgroup]) + seat.thread();
  const auto for_each_vector = [&](int first, auto visit) {
    const auto from = [&](float* four) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) visit(four + 4 * i, i * kWarpgroupThreads);
    };
    seat.warpgroup == 0 ? from(&sums[0][kHalf + first]) : from(&sums[0][first]);
  };
#pragma unroll
  for (int first = 0; first < kHalf; first += 4 * kVectors) {
    ptx::sync_consumers();
    for_each_vector(first, [&](const float* v, int at) { outbox[at] = {v[0], v[1], v[2], v[3]}; });
    ptx::sync_consumers();
    for_each_vector(first, [&](float* v, int at) {
      const float4 got = inbox[at];
      v[0] = got.x, v[1] = got.y, v[2] = got.z, v[3] = got.w;
    });
  }
}

}  // namespace nybl::hopper

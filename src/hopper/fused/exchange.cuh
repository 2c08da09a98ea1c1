// How a cluster gets from its sums of gate and up to h. Token t belongs to block t % cluster. Every
// consumer sends a token's sums there, and one warp there sends the token's h to every block.
//
// The stores carry their own signal, so each step is one trip across the cluster. No buffer needs
// freeing: a warp sends sums only once it has the last h, and h needs the sums of all warps.
#pragma once

#include "hopper/fused/block.cuh"
#include "hopper/ptx/copy.cuh"

namespace nybl::hopper {

class SliceExchange {
 public:
  __device__ SliceExchange(FusedStorage& shared, int cluster, ThreadCoord coord)
      : shared_(shared),
        coord_(coord),
        cluster_(cluster),
        rank_(ptx::uniform(__clusterRelativeBlockRank())),
        reciprocal_(core::ceil_div(64, cluster)) {}

  /// The token that this warp may add up. The last consumer has the least to multiply.
  __device__ int own_token() const {
    return (kFusedConsumers - 1 - coord_.warpgroup) * 4 + coord_.warp;
  }
  __device__ bool owns_token(int tokens) const {
    return own_token() < tokens && owner_of(own_token()) == rank_;
  }

  /// A thread's two rows go side by side.
  __device__ __forceinline__ void send_sums(const float (&sums)[kGroupTokens / 2], int tokens) {
    wait_for_h();
#pragma unroll
    for (const int i : {0, 1, 4, 5}) {
      // Only the usual tokens' addresses are worth registers.
      const ThreadCoord coord = i < 4 ? coord_ : coord_.afresh();
      const int token = token_of_sum(i, coord.lane);
      if (token >= tokens) break;
      const int owner = owner_of(token);
      ptx::st_async(shared_.sums[token - owner + rank_][coord_.warpgroup] + coord.thread() / 4,
                    owner, float2{sums[i], sums[i + 2]}, shared_.sums_arrived);
    }
    __syncwarp();
    const bool owns_any = rank_ < tokens;
    if (own_token() == rank_ && ptx::elect_sync()) {
      const int owned = quotient(tokens - 1 - rank_) + 1;
      if (owns_any) shared_.sums_arrived.arrive_expect_tx(owned * cluster_ * sizeof(*shared_.sums));
      shared_.h_arrived.arrive_expect_tx(tokens * kKBlockBytes);
    }
    __syncwarp();
    sums_phase_ ^= owns_any ? 1 : 0;
    awaits_h_ = true;
  }

  /// Gives the own token's gate and up for features 2·lane and the next, added in a fixed order.
  __device__ __forceinline__ void receive_sums(float (&sums)[2][2]) const {
    const int lane = coord_.afresh().lane;
    const int first = lane / 8 * 16 + lane % 4 * 4 + lane / 4 % 2;
    shared_.sums_arrived.wait(sums_phase_ ^ 1);
#pragma unroll 2
    for (int sender = 0; sender < cluster_; ++sender) {
#pragma unroll
      for (int consumer = 0; consumer < kFusedConsumers; ++consumer) {
        const float* part = &shared_.sums[own_token() - rank_ + sender][consumer]->x + first;
        sums[consumer % 2][0] += part[0];
        sums[consumer % 2][1] += part[2];
      }
    }
  }

  __device__ __forceinline__ void send_h(std::uint32_t pair, std::byte* slice) const {
    const int token = own_token();
    std::byte* target = slice + token * kKBlockBytes + (4 * coord_.afresh().lane ^ token % 8 * 16);
#pragma unroll 1
    for (int block = 0; block < cluster_; ++block) {
      ptx::st_async(target, block, pair, shared_.h_arrived);
    }
  }

  __device__ __forceinline__ void wait_for_h() {
    if (!awaits_h_) return;
    shared_.h_arrived.wait(h_phase_);
    h_phase_ ^= 1;
    awaits_h_ = false;
  }

 private:
  /// A token over the cluster's size, without a division.
  __device__ int quotient(int token) const { return token * reciprocal_ >> 6; }
  __device__ int owner_of(int token) const { return token - quotient(token) * cluster_; }

  FusedStorage& shared_;
  ThreadCoord coord_;
  int cluster_;
  int rank_;
  int reciprocal_;
  std::uint32_t sums_phase_ = 0;  ///< Of the next slice in which this block has a token.
  std::uint32_t h_phase_ = 0;
  bool awaits_h_ = false;
};

}  // namespace nybl::hopper

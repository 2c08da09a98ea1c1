// A block's counting sort of (token, choice) pairs by expert. It is stable, so a call's order is
// always the same.
#pragma once

#include "hopper/moe/pair_sort_size.h"
#include "hopper/ptx/element.cuh"
#include "hopper/ptx/scan.cuh"

namespace nybl::hopper {

struct Pair {
  unsigned index;
  int token;
  int choice;
  int expert;  ///< −1 if the pair is skipped.
};

/// One at or past `end` is skipped.
__device__ __forceinline__ Pair load_pair(const core::Choices& choices, unsigned index,
                                          unsigned end) {
  const int token = index / choices.top_k;
  const int choice = index - token * choices.top_k;
  return {index, token, choice,
          index < end ? choices.expert_of(load_id(choices, token, choice)) : -1};
}

/// The whole block calls `clear`, `count`, `scan` and `place` in turn, and meets after each.
class PairSort {
 public:
  /// This block places the pairs from `begin` to `end`, and each warp a run of them.
  __device__ PairSort(const core::Choices& choices, unsigned begin, unsigned end, std::byte* memory)
      : choices_(choices),
        warp_totals_(*reinterpret_cast<int (*)[32]>(memory)),
        earlier_(warp_totals_ + 32),
        starts_(earlier_ + choices.experts),
        counts_(starts_ + choices.experts) {
    const unsigned run = core::round_up(core::ceil_div(end - begin, blockDim.x / 32), 32U);
    warps_ = core::ceil_div(end - begin, run);
    begin_ = begin + threadIdx.x / 32 * run;
    end_ = min(begin_ + run, end);
  }

  __device__ void clear() const {
#pragma unroll 1
    for (int i = threadIdx.x; i < (2 + warps_) * choices_.experts; i += blockDim.x) earlier_[i] = 0;
  }

  __device__ __forceinline__ void count() const {
    for_each_pair([&](const Pair& pair) {
      if (pair.expert >= 0) atomicAdd(own_counts() + pair.expert, 1);
    });
  }

  /// Beside `count`, for the pairs that other blocks place.
  __device__ void count_other(int expert, bool is_earlier, int pairs = 1) const {
    atomicAdd((is_earlier ? earlier_ : starts_) + expert, pairs);
  }

  /// After `count`, how many of this block's pairs an expert has.
  __device__ int own_pairs(int expert) const {
    int pairs = 0;
#pragma unroll 4
    for (int warp = 0; warp < warps_; ++warp) pairs += counts_[warp * choices_.experts + expert];
    return pairs;
  }

  /// Lays the experts end to end, each in `room_for(its pairs)`, and gives the room of all.
  template <class RoomFor>
  __device__ __forceinline__ int scan(RoomFor room_for) const {
    const int each = core::ceil_div<unsigned>(choices_.experts, blockDim.x);
    const int first = threadIdx.x * each;
    const int last = min(first + each, choices_.experts);
    int room = 0;
#pragma unroll 1
    for (int expert = first; expert < last; ++expert) {
      int pairs = earlier_[expert];
#pragma unroll 4
      for (int warp = 0; warp < warps_; ++warp) {
        int& count = counts_[warp * choices_.experts + expert];
        pairs += count;
        count = pairs - count;
      }
      room += earlier_[expert] = room_for(pairs + starts_[expert]);
    }
    auto [start, total] = block_scan(room, warp_totals_);
#pragma unroll 1
    for (int expert = first; expert < last; start += earlier_[expert++]) starts_[expert] = start;
    return total;
  }

  __device__ int start(int expert) const { return starts_[expert]; }
  __device__ int end(int expert) const { return starts_[expert] + earlier_[expert]; }

  /// Calls `visit(pair, rank)`, with the number of earlier pairs that have the same expert.
  template <class Visit>
  __device__ __forceinline__ void place(Visit visit) const {
    const unsigned lane = threadIdx.x % 32;
    for_each_pair([&](const Pair& pair) {
      const unsigned same = __match_any_sync(ptx::kAllLanes, pair.expert);
      int& count = own_counts()[max(pair.expert, 0)];
      const int rank = pair.expert < 0 ? 0 : count + __popc(same & ((1U << lane) - 1));
      __syncwarp();
      if (pair.expert >= 0 && same >> lane == 1) count = rank + 1;
      __syncwarp();
      if (pair.index < end_) visit(pair, rank);
    });
  }

 private:
  __device__ int* own_counts() const { return counts_ + threadIdx.x / 32 * choices_.experts; }

  template <class Visit>
  __device__ __forceinline__ void for_each_pair(Visit visit) const {
#pragma unroll 1
    for (unsigned first = begin_; first < end_; first += 32) {
      visit(load_pair(choices_, first + threadIdx.x % 32, end_));
    }
  }

  const core::Choices& choices_;
  int (&warp_totals_)[32];
  int* earlier_;  ///< Each expert's pairs before this block's. After `scan`, its room.
  int* starts_;   ///< Until `scan`, its pairs after this block's.
  int* counts_;   ///< [warp][expert]. After `scan`, the rank of the warp's next pair.
  int warps_;     ///< That have pairs.
  unsigned begin_;
  unsigned end_;
};

}  // namespace nybl::hopper

// Chooses each token's experts. A warp takes a token, and keeps its experts' ranks in shared
// memory.
#include <algorithm>
#include <cmath>

#include "hopper/moe/moe.h"
#include "hopper/ptx/element.cuh"
#include "hopper/ptx/scan.cuh"

namespace nybl::hopper {
namespace {

constexpr int kWarps = 4;
/// Below every value's rank, even that of −Inf.
constexpr std::uint32_t kOutOfTheRace = 0;

/// Ranks are padded to whole runs of this many, so that loops need few branches.
constexpr int kRun = 4 * 32;

/// Unsigned integers that order as the floats do. Adding 0 turns −0 into 0, and puts NaN on top.
__device__ std::uint32_t rank_of(float value) {
  const int bits = __float_as_int(__fadd_rn(value, 0));
  return bits ^ (bits >> 31 | 0x80000000U);
}

__host__ __device__ int padded_experts(const core::RouteProblem& problem) {
  return core::round_up(problem.experts, kRun);
}

__device__ float value_of(std::uint32_t rank) {
  return __uint_as_float(rank >> 31 != 0 ? rank & 0x7FFFFFFFU : ~rank);
}

__device__ float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

/// Softmax's lacks its sum.
__device__ float score_of(Scoring scoring, float logit, float largest_logit) {
  switch (scoring) {
    case Scoring::softmax:
      return expf(logit - largest_logit);
    case Scoring::sigmoid:
      return 1 / (1 + expf(-logit));
    case Scoring::sqrt_softplus:  // Far down, the softplus itself would underflow.
      return logit < -20 ? expf(logit / 2) : sqrtf(softplus(logit));
  }
  return NAN;
}

class TokenRouter {
 public:
  __device__ TokenRouter(const core::RouteProblem& problem, std::int64_t token,
                         std::uint32_t* ranks)
      : problem_(problem), routing_(problem.routing), token_(token), ranks_(ranks) {}

  __device__ void run() {
    const bool limits_groups = routing_.top_groups < routing_.groups;
    const bool needs_scores = problem_.bias.data != nullptr || limits_groups;
    std::uint32_t best = rank_by_logit();
    if (routing_.scoring == Scoring::softmax && (needs_scores || !routing_.normalize))
      sum_softmax();
    if (needs_scores) rank_by_biased_score();
    if (limits_groups) drop_losing_groups();
    if (__any_sync(ptx::kAllLanes, has_nan_)) return store(lane_, NAN);
    if (needs_scores) best = best_of_lane();
    const int id = choose(list_finalists(least_to_qualify(best)));
    store(id, weight_of(id));
  }

 private:
  __device__ float logit(int expert) const {
    return load_float(problem_.logits, problem_.logits.offset(0, token_, expert));
  }

  /// Every scoring rises with the logit, and the logit does not saturate into false ties. Gives
  /// the lane's best rank.
  __device__ std::uint32_t rank_by_logit() {
    const core::Array& logits = problem_.logits;
    std::uint32_t best = kOutOfTheRace;
    // The type is settled outside, so that the loads' latencies overlap.
    const auto rank_all = [&]<class Stored>(Stored) {
      constexpr int kAhead = 16;
      const auto* own = static_cast<const Stored*>(logits.data) + logits.offset(0, token_, lane_);
#pragma unroll 1
      for (int first = 0; first < problem_.experts; first += 32 * kAhead) {
        const int left = problem_.experts - first - lane_;
        Stored values[kAhead] = {};
        const auto for_each = [&](auto visit) {
#pragma unroll
          for (int i = 0; i < kAhead; ++i) {
            if (i > 0 && 32 * i % kRun == 0 && first + 32 * i >= problem_.experts) break;
            visit(32 * i, values[i]);
          }
        };
        for_each([&](int i, Stored& value) {
          if (i < left) value = *own;
          own += 32 * logits.col_stride;
        });
        for_each([&](int i, const Stored& value) {
          best = max(best, ranks_[first + i + lane_] = i < left ? rank_of(value) : kOutOfTheRace);
        });
      }
    };
    logits.dtype == DType::f32    ? rank_all(float{})
    : logits.dtype == DType::bf16 ? rank_all(__nv_bfloat16{})
                                  : rank_all(__half{});
    largest_logit_ = value_of(__reduce_max_sync(ptx::kAllLanes, best));
    has_nan_ =
        isnan(largest_logit_) || (routing_.scoring == Scoring::softmax && isinf(largest_logit_));
    return best;
  }

  __device__ void sum_softmax() {
    float sum = 0;
    for (int expert = lane_; expert < problem_.experts; expert += 32) {
      sum += expf(value_of(ranks_[expert]) - largest_logit_);
    }
    divisor_ = warp_sum(sum);
  }

  __device__ void rank_by_biased_score() {
    const core::Array& bias = problem_.bias;
    for (int expert = lane_; expert < problem_.experts; expert += 32) {
      const float score =
          score_of(routing_.scoring, value_of(ranks_[expert]), largest_logit_) / divisor_ +
          (bias.data != nullptr ? load_float(bias, bias.offset(0, 0, expert)) : 0);
      has_nan_ |= isnan(score);
      ranks_[expert] = rank_of(score);
    }
  }

  __device__ void drop_losing_groups() {
    std::uint32_t* group_ranks = ranks_ + padded_experts(problem_);
    const int size = problem_.experts / routing_.groups;
    __syncwarp();
    for (int group = lane_; group < routing_.groups; group += 32) {
      std::uint32_t first = kOutOfTheRace;
      std::uint32_t second = kOutOfTheRace;
      for (int i = 0; i < size; ++i) {
        const std::uint32_t rank = ranks_[group * size + i];
        second = max(second, min(first, rank));
        first = max(first, rank);
      }
      group_ranks[group] = rank_of(
          value_of(first) + (routing_.group_score == GroupScore::top2 ? value_of(second) : 0));
    }
    __syncwarp();
    for (int expert = lane_; expert < problem_.experts; expert += 32) {
      const int group = expert / size;
      int ahead = 0;
      for (int other = 0; other < routing_.groups; ++other) {
        ahead += group_ranks[other] > group_ranks[group] ||
                 (group_ranks[other] == group_ranks[group] && other < group);
      }
      if (ahead >= routing_.top_groups) ranks_[expert] = kOutOfTheRace;
    }
  }

  __device__ std::uint32_t best_of_lane() const {
    std::uint32_t best = kOutOfTheRace;
    for (int expert = lane_; expert < problem_.experts; expert += 32) {
      best = max(best, ranks_[expert]);
    }
    return best;
  }

  /// No winner ranks below the k-th of the lanes' best, and few others reach it.
  __device__ std::uint32_t least_to_qualify(std::uint32_t best) const {
    int ahead = 0;
#pragma unroll
    for (int lane = 0; lane < 32; ++lane) ahead += __shfl_sync(ptx::kAllLanes, best, lane) > best;
    return __reduce_min_sync(ptx::kAllLanes, ahead < problem_.top_k ? best : ~0U);
  }

  /// In rising order, where the groups' ranks were.
  __device__ std::uint16_t* finalists() const {
    return reinterpret_cast<std::uint16_t*>(ranks_ + padded_experts(problem_));
  }

  /// Gives their number. Once there are k, a tie with the `least` can win no more.
  __device__ int list_finalists(std::uint32_t least) const {
    int count = 0;
    __syncwarp();
#pragma unroll 1
    for (int first = lane_; first - lane_ < problem_.experts; first += kRun) {
      const std::uint32_t to_beat = count < problem_.top_k ? max(least, 1U) - 1 : least;
      bool qualifies[kRun / 32];
#pragma unroll
      for (int i = 0; i < kRun / 32; ++i) qualifies[i] = ranks_[first + 32 * i] > to_beat;
#pragma unroll
      for (int i = 0; i < kRun / 32; ++i) {
        const unsigned lanes = __ballot_sync(ptx::kAllLanes, qualifies[i]);
        if (qualifies[i]) finalists()[count + __popc(lanes & ((1U << lane_) - 1))] = first + 32 * i;
        count += __popc(lanes);
      }
    }
    __syncwarp();
    return count;
  }

  /// A finalist's place is the number of those ahead of it. Lane j gets choice j.
  __device__ int choose(int count) const {
    __shared__ int winners[kWarps][32];
    int* chosen = winners[threadIdx.x / 32];
    const auto rank_at = [&](int i) { return i < count ? ranks_[finalists()[i]] : kOutOfTheRace; };
#pragma unroll 1
    for (int own = lane_; own - lane_ < count; own += 32) {
      const std::uint32_t rank = rank_at(own);
      int place = 0;
#pragma unroll 1
      for (int first = 0; first < count; first += 16) {
        const std::uint32_t others = rank_at(first + lane_ % 16);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          place += __shfl_sync(ptx::kAllLanes, others, i) + (first + i < own) > rank;
        }
      }
      if (own < count && place < problem_.top_k) chosen[place] = finalists()[own];
    }
    __syncwarp();
    return lane_ < problem_.top_k ? chosen[lane_] : 0;
  }

  __device__ float weight_of(int id) const {
    const float own = lane_ < problem_.top_k
                          ? score_of(routing_.scoring, logit(id), largest_logit_) / divisor_
                          : 0;
    return (routing_.normalize ? own / (warp_sum(own) + 1e-20F) : own) * routing_.scale;
  }

  __device__ void store(int id, float weight) const {
    if (lane_ >= problem_.top_k) return;
    static_cast<std::int32_t*>(problem_.ids.data)[problem_.ids.offset(0, token_, lane_)] = id;
    static_cast<float*>(problem_.weights.data)[problem_.weights.offset(0, token_, lane_)] = weight;
  }

  const core::RouteProblem& problem_;
  const Routing& routing_;
  std::int64_t token_;
  std::uint32_t* ranks_;  ///< Of the experts, then of the groups.
  int lane_ = threadIdx.x % 32;
  bool has_nan_ = false;
  float largest_logit_ = 0;
  float divisor_ = 1;
};

__host__ __device__ int ranks_per_warp(const core::RouteProblem& problem) {
  return padded_experts(problem) + std::max(problem.routing.groups, (problem.experts + 1) / 2);
}

__global__ void __launch_bounds__(32 * kWarps, 10)
    route_kernel(const __grid_constant__ core::RouteProblem problem) {
  extern __shared__ std::uint32_t ranks[];
  ptx::begin_small_kernel(problem);
  const int warp = threadIdx.x / 32;
  const std::int64_t token = std::int64_t{blockIdx.x} * kWarps + warp;
  if (token >= problem.tokens) return;
  TokenRouter(problem, token, ranks + warp * ranks_per_warp(problem)).run();
}

}  // namespace

void route(const core::RouteProblem& problem, const Launcher& launcher) {
  if (problem.tokens == 0) return;
  launcher.launch("route", route_kernel,
                  {static_cast<unsigned>(core::ceil_div(problem.tokens, kWarps)), 32 * kWarps,
                   kWarps * ranks_per_warp(problem) * int{sizeof(std::uint32_t)}},
                  problem);
}

}  // namespace nybl::hopper

// Chooses each token's experts. A warp takes a token, and keeps its experts' ranks in shared
// memory.
#include <cmath>

#include "hopper/moe/moe.h"
#include "hopper/ptx/element.cuh"
#include "hopper/ptx/scan.cuh"

namespace nybl::hopper {
namespace {

constexpr int kWarps = 4;
/// Below every value's rank, even that of −Inf.
constexpr std::uint32_t kOutOfTheRace = 0;

/// Unsigned integers that order as the floats do.
__device__ std::uint32_t rank_of(float value) {
  const std::uint32_t bits = __float_as_uint(value == 0 ? 0 : value);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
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

/// A lane's best experts, in order. It seldom wins more often, and then looks again.
struct Leaders {
  static constexpr int kCount = 3;
  std::uint32_t ranks[kCount] = {};
  int experts[kCount] = {};

  /// Among equals the earlier stays ahead.
  __device__ __forceinline__ void insert(std::uint32_t rank, int expert) {
#pragma unroll
    for (int i = kCount - 1; i >= 0; --i) {
      if (rank <= ranks[i]) continue;
      const bool shifts = i > 0 && rank > ranks[i - 1];
      ranks[i] = shifts ? ranks[i - 1] : rank;
      experts[i] = shifts ? experts[i - 1] : expert;
    }
  }

  __device__ __forceinline__ void drop_first() {
#pragma unroll
    for (int i = 1; i < kCount; ++i) ranks[i - 1] = ranks[i], experts[i - 1] = experts[i];
  }
};

class TokenRouter {
 public:
  __device__ TokenRouter(const core::RouteProblem& problem, std::int64_t token,
                         std::uint32_t* ranks)
      : problem_(problem), routing_(problem.routing), token_(token), ranks_(ranks) {}

  __device__ void run() {
    const bool limits_groups = routing_.top_groups < routing_.groups;
    const bool needs_scores = problem_.bias.data != nullptr || limits_groups;
    rank_by_logit();
    if (routing_.scoring == Scoring::softmax && (needs_scores || !routing_.normalize))
      sum_softmax();
    if (needs_scores) rank_by_biased_score();
    if (limits_groups) drop_losing_groups();
    const int id = choose();
    if (__any_sync(ptx::kAllLanes, has_nan_)) {
      store(lane_, NAN);
    } else {
      store(id, weight_of(id));
    }
  }

 private:
  __device__ float logit(int expert) const {
    return load_float(problem_.logits, problem_.logits.offset(0, token_, expert));
  }

  /// Every scoring rises with the logit, and the logit does not saturate into false ties.
  __device__ void rank_by_logit() {
    const core::Array& logits = problem_.logits;
    std::uint32_t best = kOutOfTheRace;
    // The type is settled outside, so that the loads' latencies overlap.
    const auto rank_all = [&]<class Stored>(Stored) {
      constexpr int kAhead = 16;
      const auto* row = static_cast<const Stored*>(logits.data) + logits.offset(0, token_, 0);
#pragma unroll 1
      for (int first = lane_; first - lane_ < problem_.experts; first += 32 * kAhead) {
        Stored values[kAhead];
        const auto for_each = [&](auto visit) {
#pragma unroll
          for (int i = 0; i < kAhead; ++i) {
            if (i % 4 == 0 && first - lane_ + 32 * i >= problem_.experts) break;
            const int expert = first + 32 * i;
            if (expert < problem_.experts) visit(expert, values[i]);
          }
        };
        for_each([&](int expert, Stored& value) { value = row[expert * logits.col_stride]; });
        for_each([&](int expert, float value) {
          has_nan_ |= isnan(value);
          best = max(best, ranks_[expert] = rank_of(value));
        });
      }
    };
    logits.dtype == DType::f32    ? rank_all(float{})
    : logits.dtype == DType::bf16 ? rank_all(__nv_bfloat16{})
                                  : rank_all(__half{});
    largest_logit_ = value_of(__reduce_max_sync(ptx::kAllLanes, best));
    has_nan_ |= routing_.scoring == Scoring::softmax && isinf(largest_logit_);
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
    std::uint32_t* group_ranks = ranks_ + problem_.experts;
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

  /// Each lane reads and writes only the ranks of its own experts.
  __device__ __forceinline__ Leaders find_leaders() const {
    Leaders leaders;
#pragma unroll 4
    for (int expert = lane_; expert < problem_.experts; expert += 32) {
      leaders.insert(ranks_[expert], expert);
    }
    return leaders;
  }

  /// Lane j gets choice j.
  __device__ int choose() {
    int chosen = 0;
    for (int choice = 0; choice < problem_.top_k;) {
      Leaders own = find_leaders();
      int wins = 0;
      do {
        const bool leads = own.ranks[0] == __reduce_max_sync(ptx::kAllLanes, own.ranks[0]);
        const int winner =
            __reduce_min_sync(ptx::kAllLanes, leads ? own.experts[0] : problem_.experts);
        if (winner % 32 == lane_) {
          ranks_[winner] = kOutOfTheRace;
          own.drop_first();
          ++wins;
        }
        if (choice == lane_) chosen = winner;
      } while (++choice < problem_.top_k && __all_sync(ptx::kAllLanes, wins < Leaders::kCount));
    }
    return chosen;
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
  return problem.experts + problem.routing.groups;
}

__global__ void __launch_bounds__(32 * kWarps)
    route_kernel(const __grid_constant__ core::RouteProblem problem) {
  extern __shared__ std::uint32_t ranks[];
  ptx::begin_small_kernel(problem);
  const int warp = threadIdx.x / 32;
  for (std::int64_t token = blockIdx.x * kWarps + warp; token < problem.tokens;
       token += gridDim.x * kWarps) {
    TokenRouter(problem, token, ranks + warp * ranks_per_warp(problem)).run();
    __syncwarp();
  }
}

}  // namespace

void route(const core::RouteProblem& problem, const Launcher& launcher) {
  launcher.launch_tasks("route", route_kernel, core::ceil_div(problem.tokens, kWarps), 32 * kWarps,
                        problem, kWarps * ranks_per_warp(problem) * int{sizeof(std::uint32_t)});
}

}  // namespace nybl::hopper

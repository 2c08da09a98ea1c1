// The sum of each token's weighted experts. A thread gathers its own outputs, so no atomics.
#include "hopper/moe/moe.h"
#include "hopper/ptx/element.cuh"
#include "hopper/ptx/sync.cuh"

namespace nybl::hopper {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpFeatures = 32 * 8;
constexpr int kAhead = 4;

struct Params {
  core::CombineProblem problem;
  const float* weights;
  unsigned tasks_per_token;
};

/// A warp takes 256 features of a token, and lane j fetches choice j's row for all.
__global__ void __launch_bounds__(32 * kWarps) combine_kernel(const Params params) {
  ptx::griddepcontrol_launch_dependents();
  ptx::warm_constants(params);
  const core::CombineProblem& problem = params.problem;
  const int lane = threadIdx.x % 32;
  const core::Array& y = problem.sorted_y;
  const unsigned task = blockIdx.x * kWarps + threadIdx.x / 32;
  if (task >= problem.tokens * params.tasks_per_token) return;
  const std::int64_t token = task / params.tasks_per_token;
  const std::int64_t feature =
      std::int64_t{task % params.tasks_per_token} * kWarpFeatures + 8 * lane;
  const bool chooses = lane < problem.top_k;
  // The GEMM before lets this kernel start only once it has itself waited for the sort.
  const int own_row = chooses ? __ldcg(problem.sorted_row + token * problem.top_k + lane) : -1;
  const float own_weight =
      params.weights != nullptr && own_row >= 0 ? __ldcg(params.weights + own_row) : 1;
  ptx::griddepcontrol_wait();
  float sums[8] = {};
  for (int first = 0; first < problem.top_k; first += kAhead) {
    uint4 bits[kAhead] = {};
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int row = __shfl_sync(ptx::kAllLanes, own_row, first + i);
      // Rows are padded to whole vectors, and what lies in the padding is never stored.
      if (row >= 0 && feature < problem.features) {
        bits[i] = __ldcs(reinterpret_cast<const uint4*>(static_cast<const std::uint16_t*>(y.data) +
                                                        row * y.row_stride + feature));
      }
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const float weight = __shfl_sync(ptx::kAllLanes, own_weight, first + i);
      float values[8];
      widen_eight(bits[i], y.dtype, values);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = fmaf(values[j], weight, sums[j]);
    }
  }
  store_eight(problem.out, problem.out.offset(0, token, feature), problem.features - feature, sums);
}

}  // namespace

void combine(const core::CombineProblem& problem, const float* weights, const Launcher& launcher) {
  const auto each = static_cast<unsigned>(core::ceil_div(problem.features, kWarpFeatures));
  // Blocks that loop over several tasks measure 4% slower.
  const auto blocks = static_cast<unsigned>(core::ceil_div(problem.tokens * each, kWarps));
  launcher.launch("combine", combine_kernel, {blocks, 32 * kWarps}, {problem, weights, each});
}

}  // namespace nybl::hopper

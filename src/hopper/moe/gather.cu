// Copies each token to the sorted rows of its pairs, for a GEMM that does not gather them itself.
#include "hopper/moe/moe.h"
#include "hopper/ptx/element.cuh"
#include "hopper/ptx/sync.cuh"

namespace nybl::hopper {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpFeatures = 32 * 8;

__host__ __device__ std::int64_t tasks_per_token(const core::DispatchProblem& problem) {
  return core::ceil_div(problem.x.cols, kWarpFeatures);
}

struct GatherParams {
  core::DispatchProblem problem;
  TierGate gate;
};

/// A warp takes 256 features of a token, and lane j fetches choice j's row for all.
__global__ void __launch_bounds__(32 * kWarps) gather_kernel(const GatherParams params) {
  ptx::begin_small_kernel(params);
  if (!params.gate.is_open()) return;
  const core::DispatchProblem& problem = params.problem;
  const int lane = threadIdx.x % 32;
  const int top_k = problem.choices.top_k;
  const core::MutableArray& sorted = problem.sorted_x;
  const auto per_token = static_cast<unsigned>(tasks_per_token(problem));
  for (unsigned task = blockIdx.x * kWarps + threadIdx.x / 32; task < problem.x.rows * per_token;
       task += gridDim.x * kWarps) {
    const std::int64_t token = task / per_token;
    const std::int64_t feature = std::int64_t{task % per_token} * kWarpFeatures + 8 * lane;
    const int own_row = lane < top_k ? problem.sorted_row[token * top_k + lane] : -1;
    const uint4 bits = load_eight_bits(problem.x.values, problem.x.values.offset(0, token, feature),
                                       problem.x.cols - feature);
    for (int choice = 0; choice < top_k; ++choice) {
      const int row = __shfl_sync(ptx::kAllLanes, own_row, choice);
      if (row < 0 || feature >= problem.x.cols) continue;
      // Rows are padded to whole vectors.
      *reinterpret_cast<uint4*>(static_cast<std::uint16_t*>(sorted.data) + row * sorted.row_stride +
                                feature) = bits;
    }
  }
}

}  // namespace

void gather(const core::DispatchProblem& problem, TierGate gate, const Launcher& launcher) {
  launcher.launch_fallback("gather", gate, gather_kernel,
                           core::ceil_div(problem.x.rows * tasks_per_token(problem), kWarps),
                           32 * kWarps, {problem, gate});
}

}  // namespace nybl::hopper

// The end of a fused layer: adds each token's partial sums and down's biases, in a fixed order.
#include "hopper/fused/fused.h"
#include "hopper/ptx/element.cuh"
#include "hopper/ptx/scan.cuh"

namespace nybl::hopper {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpFeatures = 32 * 4;
constexpr int kAhead = 9;  // One token has about a row for each of 66 workers.

__device__ void add(float4& sum, float4 part) {
  sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
}

/// Of this warp's choices. Lane j gives choice j's `own_expert`.
__device__ __forceinline__ float4 weighted_biases(const AddParams& params, int token, int feature,
                                                  int own_expert, int part) {
  float4 sum{0, 0, 0, 0};
#pragma unroll 1
  for (int choice = part; choice < params.choices.top_k; choice += 1 << params.log_warps) {
    const int expert = __shfl_sync(ptx::kAllLanes, own_expert, choice);
    if (expert < 0) continue;
    const float weight = params.weighs_input ? 1 : load_weight(params.choices, token, choice);
    const auto at = [&](int i) {
      return weight *
             load_float(params.bias, params.bias.offset(expert, 0, min(feature + i, params.d - 1)));
    };
    add(sum, {at(0), at(1), at(2), at(3)});
  }
  return sum;
}

/// A task is 128 features of a token, and each of its warps has a part of the rows. The kernel
/// before lets this one start once it has itself waited, and has written `of_pair`.
__global__ void __maxnreg__(56) add_partials_kernel(const __grid_constant__ AddParams params) {
  __shared__ float4 of_warp[kWarps][32];
  ptx::griddepcontrol_launch_dependents();
  ptx::warm_constants(params);
  const PartialSums& partials = params.partials;
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const int warps = 1 << params.log_warps;
  const int part = warp & (warps - 1);
  const unsigned task = (blockIdx.x * kWarps + warp) >> params.log_warps;
  const unsigned tasks_per_token = core::ceil_div<unsigned>(params.d, kWarpFeatures);
  const int token = task / tasks_per_token;
  const int first_feature = task % tasks_per_token * kWarpFeatures;
  const int feature = first_feature + 4 * lane;
  const int first_pair = token * params.choices.top_k;

  PairRows own{0, 0, -1};
  const bool has_task = first_pair < partials.pairs;
  if (has_task && lane < params.choices.top_k) {
    const int4 words = __ldcg(reinterpret_cast<const int4*>(partials.of_pair + first_pair + lane));
    own = {words.x, words.y, words.z};
  }
  float4 sum{0, 0, 0, 0};
  if (params.bias.data != nullptr) sum = weighted_biases(params, token, feature, own.expert, part);
  const int end = warp_scan(own.count, lane);
  const int total = __shfl_sync(ptx::kAllLanes, end, 31);

  int first = part;
  do {
    int rows[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int position = first + i * warps;
      const int choice = __popc(__ballot_sync(ptx::kAllLanes, end <= position));
      const int index = position - (end - own.count);
      const int row =
          index == 0 ? first_pair + lane : own.second + (index - 1) * partials.group_tokens;
      rows[i] = __shfl_sync(ptx::kAllLanes, row, choice);
      if (position >= total || feature >= params.d) rows[i] = -1;
    }
    ptx::griddepcontrol_wait();
    float4 parts[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const float* row = partials.rows + std::int64_t{rows[i]} * partials.row_floats + feature;
      parts[i] = rows[i] < 0 ? float4{0, 0, 0, 0} : __ldcg(reinterpret_cast<const float4*>(row));
    }
    for (const float4& each : parts) add(sum, each);
  } while ((first += kAhead * warps) < total);

  of_warp[warp][lane] = sum;
  __syncthreads();
  const int features = has_task ? min(params.d - first_feature, kWarpFeatures) : 0;
#pragma unroll 1
  for (int i = 32 * part + lane; i < features; i += 32 * warps) {
    float result = 0;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      if (other < warps) result += reinterpret_cast<const float*>(of_warp[warp - part + other])[i];
    }
    store_float(params.out, params.out.offset(0, token, first_feature + i), result);
  }
}

}  // namespace

void add_partials(AddParams params, int tokens, const Launcher& launcher) {
  // One block for each SM can get ready beside the kernel before.
  const int tasks = tokens * core::ceil_div(params.d, kWarpFeatures);
  const auto blocks = [&](int log_warps) { return core::ceil_div(tasks << log_warps, kWarps); };
  while (2 << params.log_warps <= kWarps && blocks(params.log_warps + 1) <= launcher.sm_count()) {
    ++params.log_warps;
  }
  launcher.launch("combine", add_partials_kernel,
                  {static_cast<unsigned>(blocks(params.log_warps)), 32 * kWarps}, params);
}

}  // namespace nybl::hopper

// Rounds float activations to E4M3, with one factor a row, in the order of `folded_k`.
#include "hopper/convert/convert.h"
#include "hopper/operands/fold_packed.h"
#include "hopper/ptx/element.cuh"
#include "hopper/ptx/sync.cuh"

namespace nybl::hopper {
namespace {

constexpr int kThreads = 128;
/// A thread keeps this many sixteens in registers. The rest of a longer row is read twice.
constexpr int kKept = 2;

struct RoundParams {
  core::Matrix x;
  Folded out;
  TierGate gate;
  const std::int32_t* sorted_row;  ///< Or null.
  int top_k;
  bool spreads;
  int row_threads;  ///< A warp or a block.
};

/// Half a block of a row. Elements past the row's end are 0.
struct Sixteen {
  uint4 halves[2] = {};

  Sixteen() = default;

  __device__ __forceinline__ Sixteen(const core::Matrix& x, std::int64_t row, int first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int col = first + 8 * half;
      if (col >= x.cols) return;
      halves[half] = load_eight_bits(x.values, x.values.offset(0, row, col), x.cols - col);
    }
  }

  /// Magnitudes order as their bits do, with NaN on top.
  __device__ std::uint32_t largest_pair(std::uint32_t so_far) const {
    for (const uint4& half : halves) {
      for (const std::uint32_t pair : {half.x, half.y, half.z, half.w}) {
        so_far = __vmaxu2(so_far, pair & 0x7FFF7FFFU);
      }
    }
    return so_far;
  }

  template <int kPlace>
  __device__ __forceinline__ uint4 rounded(DType dtype, float inverse) const {
    float values[2][8];
    widen_eight(halves[0], dtype, values[0]);
    widen_eight(halves[1], dtype, values[1]);
    const auto four = [&](int first) {
      const auto at = [&](int i) {
        const int k = folded_k(kPlace + first + i) - kPlace;
        return values[k / 8][k % 8] * inverse;
      };
      return to_e4m3(at(0), at(1), at(2), at(3));
    };
    return {four(0), four(4), four(8), four(12)};
  }
};

__device__ std::uint32_t largest_in_row(std::uint32_t value, int row_threads) {
  __shared__ std::uint32_t of_warp[kThreads / 32];
  value = __reduce_max_sync(ptx::kAllLanes, value);
  if (row_threads == 32) return value;
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  for (const std::uint32_t other : of_warp) value = max(value, other);
  return value;
}

__global__ void __launch_bounds__(kThreads, 8) round_kernel(const RoundParams params) {
  ptx::begin_small_kernel(params);
  if (!params.gate.is_open()) return;
  const core::Matrix& x = params.x;
  const int stride = 16 * params.row_threads;
  const int thread = threadIdx.x % params.row_threads;
  const int rows_at_once = kThreads / params.row_threads;
  const int first = 16 * thread;
  const int cols = static_cast<int>(params.out.row_bytes);
  // Backwards: L2 still has the rows that were written last, and a GEMM starts with the first.
  const std::int64_t row =
      std::int64_t{gridDim.x - 1 - blockIdx.x} * rows_at_once + threadIdx.x / params.row_threads;
  if (row >= x.rows) return;
  std::int64_t factor_row = thread == 0 ? row : -1;
  if (params.sorted_row != nullptr) {
    factor_row = thread < params.top_k ? params.sorted_row[row * params.top_k + thread] : -1;
  }
  Sixteen kept[kKept];
#pragma unroll
  for (int i = 0; i < kKept; ++i) kept[i] = {x, row, first + i * stride};
  std::uint32_t pair = 0;
#pragma unroll 1
  for (int col = first + kKept * stride; col < cols; col += stride) {
    pair = Sixteen(x, row, col).largest_pair(pair);
  }
  for (const Sixteen& sixteen : kept) pair = sixteen.largest_pair(pair);
  const std::uint32_t largest = __float_as_uint(
      widen_pair(largest_in_row(max(pair >> 16, pair & 0xFFFF), params.row_threads), x.values.dtype)
          .x);

  // A power of two puts the largest in [224, 448) and adds no rounding of its own. Inf and NaN
  // have no place in that scale, so they spoil the row through its factor.
  const int exponent = max(static_cast<int>((largest + 0x200000U) >> 23) - 8, 1);
  const float inverse = __int_as_float((254 - exponent) << 23);
  if (factor_row >= 0) {
    params.out.factors[factor_row] = __int_as_float(largest >= 0x7F800000U ? ~0 : exponent << 23);
  }
  const auto store = [&](const Sixteen& sixteen, int col) {
    const uint4 bytes = threadIdx.x % 2 == 0 ? sixteen.rounded<0>(x.values.dtype, inverse)
                                             : sixteen.rounded<16>(x.values.dtype, inverse);
#pragma unroll 1
    for (int choice = 0; choice < (params.spreads ? params.top_k : 1); ++choice) {
      const std::int64_t to = params.spreads ? params.sorted_row[row * params.top_k + choice] : row;
      if (to >= 0) *reinterpret_cast<uint4*>(params.out.values + to * cols + col) = bytes;
    }
  };
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    if (first + i * stride < cols) store(kept[i], first + i * stride);
  }
#pragma unroll 1
  for (int col = first + kKept * stride; col < cols; col += stride) store({x, row, col}, col);
}

}  // namespace

void round_to_fp8(const core::Matrix& x, const core::DispatchProblem* pairs, bool spreads,
                  const Folded& out, TierGate gate, const Launcher& launcher) {
  const int row_threads = x.cols <= 16 * kKept * 32 ? 32 : kThreads;
  const auto blocks = static_cast<unsigned>(core::ceil_div(x.rows, kThreads / row_threads));
  const RoundParams params{x,
                           out,
                           gate,
                           pairs != nullptr ? pairs->sorted_row : nullptr,
                           pairs != nullptr ? pairs->choices.top_k : 0,
                           spreads,
                           row_threads};
  launcher.launch({"round", gate.is_conditional()}, round_kernel, {blocks, kThreads}, params);
}

}  // namespace nybl::hopper

// About one row in a thousand of real weights is too wide for INT8. Its column of the output is
// worked out again, with integer dot products that keep each block's scale apart.
#include "hopper/convert/convert.h"
#include "hopper/convert/fold.cuh"
#include "hopper/ptx/scan.cuh"

namespace nybl::hopper {
namespace {

constexpr int kWarps = 4;
/// A warp takes this many tokens, which share the decoding of the weights,
constexpr int kTokens = 4;
/// and this many columns at a time, which share the loads of the tokens.
constexpr int kColumns = 8;

struct Params {
  core::Matrix w;
  Folded x;
  RowTiers rows;
  core::Array bias;
  core::MutableArray out;
};

/// Adds one block's products, in halves of the weights' unit.
__device__ __forceinline__ void add_block(float (&sums)[kTokens], const uint4 (&x)[kTokens][2],
                                          const core::Matrix& w, BlockIndex at) {
  const Codes codes = load_codes(w, at);
  const float scale = widen_pair(scale_pair(load_scale(w, at)), DType::bf16).x;
  int dots[kTokens] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int four = fold_four(true, magnitudes(true, kInt8Span), codes.words[i / 2] >> i % 2 * 16);
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      dots[token] = __dp4a(four, reinterpret_cast<const int*>(x[token])[i], dots[token]);
    }
  }
#pragma unroll
  for (int token = 0; token < kTokens; ++token) sums[token] = fmaf(dots[token], scale, sums[token]);
}

__global__ void __launch_bounds__(32 * kWarps) wide_columns_kernel(const Params params) {
  ptx::begin_small_kernel(params);
  const int lane = threadIdx.x % 32;
  const int tokens = *params.rows.narrow_x.count;
  const int columns = *params.rows.wide_w.count;
  for (std::int64_t first = (blockIdx.x * kWarps + threadIdx.x / 32) * kTokens; first < tokens;
       first += gridDim.x * kWarps * kTokens) {
    for (int first_column = 0; first_column < columns; first_column += kColumns) {
      float sums[kColumns][kTokens] = {};
      for (int block = lane; block < blocks_in_row(params.w); block += 32) {
        uint4 x[kTokens][2];
#pragma unroll
        for (int i = 0; i < 2 * kTokens; ++i) {
          const std::int64_t row = min(first + i / 2, std::int64_t{tokens - 1});
          x[i / 2][i % 2] = reinterpret_cast<const uint4*>(
              params.x.values + row * params.x.row_bytes)[2 * block + i % 2];
        }
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          if (first_column + i >= columns) break;
          add_block(sums[i], x, params.w, {0, params.rows.wide_w.rows[first_column + i], block});
        }
      }
      static_assert(kColumns * kTokens == 32, "each lane stores one");
      float own = 0;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const float sum = warp_sum(sums[i / kTokens][i % kTokens]);
        if (i == lane) own = sum;
      }
      const std::int64_t token = first + lane % kTokens;
      if (token >= tokens || first_column + lane / kTokens >= columns) continue;
      const int column = params.rows.wide_w.rows[first_column + lane / kTokens];
      const core::Array& bias = params.bias;
      // INT8 holds a quarter of what x's factor assumes.
      store_float(params.out, params.out.offset(0, params.rows.narrow_x.rows[token], column),
                  fmaf(own, 2 * params.x.factors[token],
                       bias.data != nullptr ? load_float(bias, bias.offset(0, 0, column)) : 0));
    }
  }
}

}  // namespace

void redo_wide_columns(const core::GemmProblem& problem, const Folded& x, const RowTiers& rows,
                       const Launcher& launcher) {
  launcher.launch_tasks({"wide_columns", true}, wide_columns_kernel,
                        core::ceil_div(problem.m(), kWarps * kTokens), 32 * kWarps,
                        {problem.w, x, rows, problem.bias, problem.out});
}

}  // namespace nybl::hopper

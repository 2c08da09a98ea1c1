// Between floats and plain MXFP4.
#include "hopper/convert/blocks.cuh"
#include "hopper/convert/convert.h"

namespace nybl::hopper {
namespace {

struct QuantizeParams {
  Sweep sweep;
  core::Matrix x;
  core::Destination out;
  Rounding rounding;
};

__global__ void __launch_bounds__(kSweepThreads) quantize_kernel(const QuantizeParams params) {
  ptx::begin_small_kernel(params);
  params.sweep.for_each([&](BlockIndex at) {
    const core::Array& x = params.x.values;
    float values[4][8];
    std::uint32_t largest = 0;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const std::int64_t col = at.block * core::kBlockElements + 8 * word;
      load_eight(x, x.offset(at.group, at.row, col), params.x.cols - col, values[word]);
      for (const float value : values[word]) {
        largest = max(largest, __float_as_uint(value) & 0x7FFFFFFFU);
      }
    }
    const int scale = core::scale_for(largest, params.rounding);
    Codes codes;
#pragma unroll
    for (int i = 0; i < core::kBlockElements; ++i) {
      codes.words[i / 8] |= core::encode(__float_as_uint(values[i / 8][i % 8]), scale) << i % 8 * 4;
    }
    store_block(params.out, params.x.cols, at, codes, scale);
  });
}

struct DequantizeParams {
  Sweep sweep;
  core::Matrix q;
  core::MutableArray out;
  TierGate gate;
};

__global__ void __launch_bounds__(kSweepThreads) dequantize_kernel(const DequantizeParams params) {
  ptx::begin_small_kernel(params);
  if (!params.gate.is_open()) return;
  params.sweep.for_each([&](BlockIndex at) {
    const Codes codes = load_codes(params.q, at);
    const std::uint32_t scale = scale_pair(load_scale(params.q, at));
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const std::uint32_t unit = normalize_pair(pair_of_byte(codes.byte(4 * word + i)));
        const float2 pair = widen_pair(ptx::mul_bf16x2(unit, scale), DType::bf16);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
      }
      const std::int64_t col = at.block * core::kBlockElements + 8 * word;
      store_eight(params.out, params.out.offset(at.group, at.row, col), params.q.cols - col,
                  values);
    }
  });
}

}  // namespace

void quantize(const core::Matrix& x, const core::Destination& out, Rounding rounding,
              const Launcher& launcher) {
  if (core::row_of(out.format).is_scaled) return quantize_scaled(x, out, launcher);
  const Sweep sweep = sweep_blocks(x);
  launcher.launch_tasks("quantize", quantize_kernel, sweep.tasks, kSweepThreads,
                        {sweep, x, out, rounding});
}

void dequantize(const core::Matrix& q, const core::MutableArray& out, TierGate gate,
                const Launcher& launcher) {
  if (core::row_of(q.format).is_scaled) return dequantize_scaled(q, out, launcher);
  const Sweep sweep = sweep_blocks(q);
  launcher.launch_tasks({"dequantize", gate.is_conditional()}, dequantize_kernel, sweep.tasks,
                        kSweepThreads, {sweep, q, out, gate});
}

}  // namespace nybl::hopper

// Between floats and plain FP8, NVFP4 and INT4.
#include "core/scaled.h"
#include "hopper/convert/blocks.cuh"
#include "hopper/convert/convert.h"

namespace nybl::hopper {
namespace {

using core::Index;
using core::kScaledRun;
using core::Range;

struct QuantizeParams {
  Sweep sweep;  ///< A cell is a block, or a run of elements.
  core::Matrix x;
  core::Destination out;
  Block block;  ///< What one scale covers; for global scales, all.
  bool is_global;
  int code_bits;

  /// Of every `stride`th eight elements of a block.
  __device__ Range range_of(Index at, int first, int stride) const {
    const std::int64_t row = at.row * block.rows;
    const std::int64_t col = at.col * block.cols;
    const std::int64_t rows = min(std::int64_t{block.rows}, x.rows - row);
    const std::int64_t cols = min(std::int64_t{block.cols}, x.cols - col);
    const std::int64_t across = core::ceil_div(cols, 8);
    Range range;
    for (std::int64_t i = first; i < rows * across; i += stride) {
      const std::int64_t down = rows == 1 ? 0 : i / across;
      const std::int64_t done = (i - down * across) * 8;
      float values[8];
      load_eight(x.values, x.values.offset(at.group, row + down, col + done), cols - done, values);
      for (const float value : values) range.add(value);
    }
    return range;
  }
};

__global__ void __launch_bounds__(kSweepThreads, 3)
    scale_small_blocks(const __grid_constant__ QuantizeParams params) {
  ptx::begin_small_kernel(params);
  params.sweep.for_each([&](BlockIndex cell) {
    const Index block{cell.group, cell.row, cell.block};
    core::store_scale(params.out, block, params.range_of(block, 0, 1));
  });
}

constexpr int kLargeBlockThreads = 512;

__global__ void __launch_bounds__(kLargeBlockThreads)
    scale_large_blocks(const __grid_constant__ QuantizeParams params) {
  __shared__ std::uint32_t extremes[2];
  ptx::begin_small_kernel(params);
  const std::int64_t across = params.sweep.columns;
  const std::int64_t each = params.sweep.rows * across;
  for (std::int64_t task = blockIdx.x; task < params.x.groups * each; task += gridDim.x) {
    const Index block{task / each, task % each / across, task % across};
    if (threadIdx.x == 0) extremes[0] = extremes[1] = 0;
    __syncthreads();
    const Range own = params.range_of(block, threadIdx.x, blockDim.x);
    // The bits of magnitudes rise with them.
    atomicMax(&extremes[0], core::bits_of(fabsf(own.low)));
    atomicMax(&extremes[1], core::bits_of(own.high));
    const bool is_finite = __syncthreads_and(own.is_finite) != 0;
    if (threadIdx.x != 0) continue;
    const Range all{0 - core::float_of(extremes[0]), core::float_of(extremes[1]), is_finite};
    if (params.is_global) {
      core::store_global_scale(params.out, block.group, all);
    } else {
      core::store_scale(params.out, block, all);
    }
  }
}

__global__ void __launch_bounds__(kSweepThreads, 3)
    encode_kernel(const __grid_constant__ QuantizeParams params) {
  ptx::begin_small_kernel(params);
  const core::Array& x = params.x.values;
  params.sweep.for_each([&](BlockIndex cell) {
    const Index first{cell.group, cell.row, cell.block * kScaledRun};
    const core::BlockCodec codec(params.out, core::block_of(params.out.scaling, first));
#pragma unroll 1
    for (std::int64_t col = first.col; col < first.col + kScaledRun; col += 8) {
      float values[8];
      load_eight(x, x.offset(first.group, first.row, col), params.x.cols - col, values);
      std::uint32_t byte = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const bool is_high = params.code_bits == 4 && i % 2 == 1;
        const std::uint32_t code = codec.encode(values[i]);
        byte = is_high ? byte | code << 4 : code;
        if (col + i >= params.x.cols || (params.code_bits == 4 && !is_high)) continue;
        core::element<std::uint8_t>(
            params.out.values, {first.group, first.row, (col + i) * params.code_bits / 8}) = byte;
      }
    }
  });
}

struct DequantizeParams {
  Sweep sweep;  ///< A cell is 8 elements.
  core::Matrix q;
  core::MutableArray out;
  int code_bits;
  bool gives_terms;
  std::int64_t first_row;  ///< Of `q`.
};

__global__ void __launch_bounds__(kSweepThreads, 3)
    decode_kernel(const __grid_constant__ DequantizeParams params) {
  ptx::begin_small_kernel(params);
  const core::Matrix& q = params.q;
  params.sweep.for_each([&](BlockIndex cell) {
    const Index first{cell.group, params.first_row + cell.row, cell.block * 8};
    const core::BlockCodec codec(q, core::block_of(q.scaling, first));
    const std::int64_t count = q.cols - first.col;
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Index at{first.group, first.row, first.col + i};
      values[i] = i < count ? codec.decode(core::load_code(q.values, params.code_bits, at)) : 0;
    }
    if (params.gives_terms) return store_bf16_terms(params.out, cell.row, first.col, count, values);
    store_eight(params.out, params.out.offset(cell.group, cell.row, first.col), count, values);
  });
}

void decode(const core::Matrix& q, std::int64_t first_row, const core::MutableArray& out,
            bool gives_terms, const Launcher& launcher) {
  const Sweep sweep(q.groups, q.rows, core::ceil_div(q.cols, 8));
  launcher.launch_tasks(
      "dequantize", decode_kernel, sweep.tasks, kSweepThreads,
      {sweep, q, out, core::row_of(q.format).element_bits, gives_terms, first_row});
}

}  // namespace

void quantize_scaled(const core::Matrix& x, const core::Destination& out,
                     const Launcher& launcher) {
  const int bits = core::row_of(out.format).element_bits;
  if (out.global_scales.data != nullptr) {
    const Block all{static_cast<int>(x.rows), static_cast<int>(x.cols)};
    launcher.launch_tasks("quantize", scale_large_blocks, x.groups, kLargeBlockThreads,
                          {Sweep(x.groups, 1, 1), x, out, all, true, bits});
  }
  const Block block = out.scaling.block;
  const Sweep blocks(x.groups, core::ceil_div(x.rows, block.rows),
                     core::ceil_div(x.cols, block.cols));
  QuantizeParams params{blocks, x, out, block, false, bits};
  if (std::int64_t{block.rows} * block.cols <= 128) {
    launcher.launch_tasks("quantize", scale_small_blocks, blocks.tasks, kSweepThreads, params);
  } else {
    launcher.launch_tasks("quantize", scale_large_blocks, x.groups * blocks.rows * blocks.columns,
                          kLargeBlockThreads, params);
  }
  params.sweep = {x.groups, x.rows, core::ceil_div(x.cols, kScaledRun)};
  launcher.launch_tasks("quantize", encode_kernel, params.sweep.tasks, kSweepThreads, params);
}

void dequantize_scaled(const core::Matrix& q, const core::MutableArray& out,
                       const Launcher& launcher) {
  decode(q, 0, out, false, launcher);
}

void split_scaled(const core::Matrix& x, std::int64_t first_row, const core::MutableArray& terms,
                  const Launcher& launcher) {
  decode(x, first_row, terms, true, launcher);
}

}  // namespace nybl::hopper

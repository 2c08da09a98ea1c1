// Between floats and plain MXFP4.
#include "core/scaled.h"
#include "hopper/convert/blocks.cuh"
#include "hopper/convert/convert.h"
#include "hopper/convert/encode.h"

namespace nybl::hopper {
namespace {

/// Floats are the most bytes, so a thread takes eight of them and a warp 256 of a row: its accesses
/// are then whole cache lines. Each has four such runs under way.
class Runs {
 public:
  static constexpr int kAtOnce = 4;
  static constexpr int kThreads = 256;

  explicit Runs(const core::Matrix& matrix)
      : rows_(matrix.rows),
        down_(core::ceil_div(matrix.rows, kAtOnce)),
        across_(core::ceil_div(matrix.cols, 256)),
        tasks_(matrix.groups * down_ * across_) {}

  std::int64_t blocks() const { return core::ceil_div(tasks_, kThreads / 32); }

  /// Calls `store(at, load(at))` for each of this thread's eights, which may lie past a row's end.
  template <class Load, class Store>
  __device__ __forceinline__ void for_each(Load load, Store store) const {
    for (std::uint32_t task = (blockIdx.x * kThreads + threadIdx.x) / 32; task < tasks_;
         task += gridDim.x * (kThreads / 32)) {
      const std::uint32_t band = task / across_;
      const std::uint32_t group = band / down_;
      const auto at = [&](int i) {
        return core::Index{group, std::int64_t{band - group * down_} * kAtOnce + i,
                           std::int64_t{task - band * across_} * 256 + threadIdx.x % 32 * 8};
      };
      decltype(load(at(0))) loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (at(i).row < rows_) loaded[i] = load(at(i));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (at(i).row < rows_) store(at(i), loaded[i]);
      }
    }
  }

 private:
  std::int64_t rows_;
  std::uint32_t down_;
  std::uint32_t across_;
  std::uint32_t tasks_;
};

struct QuantizeParams {
  Runs runs;
  core::Matrix x;
  core::Destination out;
  Rounding rounding;
};

__device__ __forceinline__ void quantize_eight(const QuantizeParams& params, core::Index at,
                                               const float (&values)[8]) {
  float magnitude = 0;
  for (const float value : values) magnitude = -ptx::min_nan(-magnitude, -fabsf(value));
  std::uint32_t largest = __float_as_uint(magnitude) & 0x7FFFFFFFU;
  for (const int other : {1, 2}) {
    largest = max(largest, __shfl_xor_sync(ptx::kAllLanes, largest, other));
  }
  const int scale = core::scale_for(largest, params.rounding);
  const std::uint32_t word = encode_eight(values, scale);
  const std::int64_t count = (params.x.cols - at.col) / 2;
  if (count <= 0) return;
  const core::MutableArray& codes = params.out.values;
  if (threadIdx.x % 4 == 0) {
    core::element<std::uint8_t>(params.out.scales, {at.group, at.row, at.col >> 5}) = scale;
  }
  std::uint8_t* bytes = &core::element<std::uint8_t>(codes, {at.group, at.row, at.col >> 1});
  if (count >= 4 && has_vector_rows(codes, 1)) {
    *reinterpret_cast<std::uint32_t*>(bytes) = word;
    return;
  }
#pragma unroll 1
  for (int i = 0; i < 4 && i < count; ++i) bytes[i * codes.col_stride] = word >> 8 * i;
}

__global__ void __launch_bounds__(Runs::kThreads, 4) quantize_kernel(const QuantizeParams params) {
  ptx::begin_small_kernel(params);
  const core::Array& x = params.x.values;
  const auto offset = [&](core::Index at) { return x.offset(at.group, at.row, at.col); };
  // The usual type has code of its own, since this waits on instructions and not on DRAM.
  if (x.dtype == DType::bf16) {
    return params.runs.for_each(
        [&](core::Index at) { return load_eight_bits(x, offset(at), params.x.cols - at.col); },
        [&](core::Index at, uint4 bits) {
          float values[8];
          widen_eight(bits, DType::bf16, values);
          quantize_eight(params, at, values);
        });
  }
  params.runs.for_each([](core::Index) { return 0; },
                       [&](core::Index at, int) {
                         float values[8];
                         load_eight(x, offset(at), params.x.cols - at.col, values);
                         quantize_eight(params, at, values);
                       });
}

struct DequantizeParams {
  Runs runs;
  core::Matrix q;
  core::MutableArray out;
  RowList rows;
  TierGate gate;
};

__global__ void __launch_bounds__(Runs::kThreads, 4)
    dequantize_kernel(const DequantizeParams params) {
  ptx::begin_small_kernel(params);
  if (!params.gate.is_open()) return;
  const core::Matrix& q = params.q;
  struct Eight {
    std::uint32_t codes;
    int scale;  ///< Negative where there is none.
  };
  params.runs.for_each(
      [&](core::Index at) {
        const BlockIndex block{at.group, params.rows.at(at.row), at.col >> 5};
        if (block.row < 0 || at.col >= q.cols) return Eight{0, -1};
        return Eight{load_code_word(q, block, threadIdx.x % 4), load_scale(q, block)};
      },
      [&](core::Index at, Eight eight) {
        if (eight.scale < 0) return;
        const auto pair = [&](int i) {
          return ptx::mul_bf16x2(normalize_pair(pair_of_byte(eight.codes >> 8 * i & 0xFF)),
                                 scale_pair(eight.scale));
        };
        float values[8];
        widen_eight({pair(0), pair(1), pair(2), pair(3)}, DType::bf16, values);
        store_eight(params.out, params.out.offset(at.group, at.row, at.col), q.cols - at.col,
                    values);
      });
}

}  // namespace

void quantize(const core::Matrix& x, const core::Destination& out, Rounding rounding,
              const Launcher& launcher) {
  if (core::row_of(out.format).is_scaled) return quantize_scaled(x, out, launcher);
  const Runs runs(x);
  launcher.launch_tasks("quantize", quantize_kernel, runs.blocks(), Runs::kThreads,
                        {runs, x, out, rounding});
}

void dequantize(const core::Matrix& q, const core::MutableArray& out, RowList rows, TierGate gate,
                const Launcher& launcher) {
  if (core::row_of(q.format).is_scaled) return dequantize_scaled(q, out, launcher);
  const Runs runs(q);
  launcher.launch_tasks({"dequantize", gate.is_conditional()}, dequantize_kernel, runs.blocks(),
                        Runs::kThreads, {runs, q, out, rows, gate});
}

}  // namespace nybl::hopper

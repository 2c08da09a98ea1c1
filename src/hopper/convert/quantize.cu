// Between floats and plain MXFP4.
#include "core/scaled.h"
#include "hopper/convert/blocks.cuh"
#include "hopper/convert/convert.h"
#include "hopper/convert/encode.h"

namespace nybl::hopper {
namespace {

/// Floats are the most bytes, so a thread takes eight of them and a warp 256 of a row: its accesses
/// are then whole cache lines. A warp's task is four such runs, one below the other.
class Runs {
 public:
  static constexpr int kRows = 4;
  static constexpr int kThreads = 256;

  explicit Runs(const core::Matrix& matrix)
      : rows_(matrix.rows),
        cols_(matrix.cols),
        down_(core::ceil_div(matrix.rows, kRows)),
        across_(core::ceil_div(matrix.cols, 256)),
        tasks_(matrix.groups * down_ * across_) {}

  std::int64_t blocks() const { return core::ceil_div(tasks_, kThreads / 32); }

  /// Calls `whole(first)` for a task that lies inside a matrix of the usual kind. For the others it
  /// calls `any(at)` with each of this thread's eights, which may lie past a row's end.
  template <class Whole, class Any>
  __device__ __forceinline__ void for_each(bool is_usual, Whole whole, Any any) const {
    for (std::uint32_t task = (blockIdx.x * kThreads + threadIdx.x) / 32; task < tasks_;
         task += gridDim.x * (kThreads / 32)) {
      const std::uint32_t band = task / across_;
      const std::uint32_t group = band / down_;
      core::Index at{group, std::int64_t{band - group * down_} * kRows,
                     std::int64_t{task - band * across_} * 256 + threadIdx.x % 32 * 8};
      if (is_usual && at.row + kRows <= rows_ && (at.col | 255) < cols_) [[likely]] {
        whole(at);
        continue;
      }
#pragma unroll 1
      for (int i = 0; i < kRows && at.row < rows_; ++i, ++at.row) any(at);
    }
  }

 private:
  std::int64_t rows_;
  std::int64_t cols_;
  std::uint32_t down_;
  std::uint32_t across_;
  std::uint32_t tasks_;
};

struct Eight {
  std::uint32_t codes;
  int scale;
};

/// Four neighbouring lanes have a block.
__device__ __forceinline__ Eight quantize_eight(const float (&values)[8], Rounding rounding) {
  float magnitude = 0;
  for (const float value : values) magnitude = -ptx::min_nan(-magnitude, -fabsf(value));
  std::uint32_t largest = __float_as_uint(magnitude) & 0x7FFFFFFFU;
  for (const int other : {1, 2}) {
    largest = max(largest, __shfl_xor_sync(ptx::kAllLanes, largest, other));
  }
  const int scale = core::scale_for(largest, rounding);
  return {encode_eight(values, scale), scale};
}

/// As BF16.
__device__ __forceinline__ uint4 dequantize_eight(Eight eight) {
  const auto pair = [&](int i) {
    return ptx::mul_bf16x2(normalize_pair(pair_of_byte(eight.codes >> 8 * i & 0xFF)),
                           scale_pair(eight.scale));
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

struct QuantizeParams {
  Runs runs;
  core::Matrix x;
  core::Destination out;
  Rounding rounding;
};

__global__ void __launch_bounds__(Runs::kThreads, 4) quantize_kernel(const QuantizeParams params) {
  ptx::begin_small_kernel(params);
  const core::Array& x = params.x.values;
  const core::MutableArray& codes = params.out.values;
  const core::MutableArray& scales = params.out.scales;
  const auto codes_at = [&](core::Index at) {
    return &core::element<std::uint8_t>(codes, {at.group, at.row, at.col >> 1});
  };
  const auto scale_at = [&](core::Index at) {
    return &core::element<std::uint8_t>(scales, {at.group, at.row, at.col >> 5});
  };
  params.runs.for_each(
      x.dtype == DType::bf16 && has_vector_rows(x, 2) && has_vector_rows(codes, 1),
      [&](core::Index first) {
        uint4 bits[Runs::kRows];
#pragma unroll
        for (int i = 0; i < Runs::kRows; ++i) {
          bits[i] = *reinterpret_cast<const uint4*>(&core::element<std::uint16_t>(x, first) +
                                                    i * x.row_stride);
        }
#pragma unroll
        for (int i = 0; i < Runs::kRows; ++i) {
          float values[8];
          widen_eight(bits[i], DType::bf16, values);
          const Eight eight = quantize_eight(values, params.rounding);
          *reinterpret_cast<std::uint32_t*>(codes_at(first) + i * codes.row_stride) = eight.codes;
          if (threadIdx.x % 4 == 0) scale_at(first)[i * scales.row_stride] = eight.scale;
        }
      },
      [&](core::Index at) {
        const std::int64_t count = params.x.cols - at.col;
        float values[8];
        load_eight(x, x.offset(at.group, at.row, at.col), count, values);
        const Eight eight = quantize_eight(values, params.rounding);
        if (count > 0 && threadIdx.x % 4 == 0) *scale_at(at) = eight.scale;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (2 * i < count) codes_at(at)[i * codes.col_stride] = eight.codes >> 8 * i;
        }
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
  const core::MutableArray& out = params.out;
  params.runs.for_each(
      q.storage == core::Storage::strided && has_vector_rows(q.values, 1) &&
          out.dtype == DType::bf16 && has_vector_rows(out, 2),
      [&](core::Index first) {
        Eight eights[Runs::kRows];
#pragma unroll
        for (int i = 0; i < Runs::kRows; ++i) {
          const std::int64_t row = params.rows.at(first.row + i);
          eights[i].scale = -1;
          if (row < 0) continue;
          const auto* codes =
              &core::element<std::uint8_t>(q.values, {first.group, row, first.col >> 1});
          eights[i] = {*reinterpret_cast<const std::uint32_t*>(codes),
                       core::element<std::uint8_t>(q.scales, {first.group, row, first.col >> 5})};
        }
#pragma unroll
        for (int i = 0; i < Runs::kRows; ++i) {
          if (eights[i].scale < 0) break;
          *reinterpret_cast<uint4*>(&core::element<std::uint16_t>(out, first) +
                                    i * out.row_stride) = dequantize_eight(eights[i]);
        }
      },
      [&](core::Index at) {
        const BlockIndex block{at.group, params.rows.at(at.row), at.col >> 5};
        if (block.row < 0 || at.col >= q.cols) return;
        const std::uint32_t word = load_codes(q, block).word(threadIdx.x % 4);
        float values[8];
        widen_eight(dequantize_eight({word, load_scale(q, block)}), DType::bf16, values);
        store_eight(out, out.offset(at.group, at.row, at.col), q.cols - at.col, values);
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
  launcher.launch_fallback("dequantize", gate, dequantize_kernel, runs.blocks(), Runs::kThreads,
                           {runs, q, out, rows, gate});
}

}  // namespace nybl::hopper

// Elements whose type is known only at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "core/problem.h"

namespace nybl::hopper {

template <class Void>
__device__ __forceinline__ float load_float(const core::BasicArray<Void>& array,
                                            std::int64_t offset) {
  switch (array.dtype) {
    case DType::bf16:
      return __bfloat162float(static_cast<const __nv_bfloat16*>(array.data)[offset]);
    case DType::f16:
      return __half2float(static_cast<const __half*>(array.data)[offset]);
    default:
      return static_cast<const float*>(array.data)[offset];
  }
}

/// From an element's bits, without a branch. A load that is widened only later holds nothing up.
__device__ __forceinline__ float widen_bits(std::uint32_t bits, DType dtype) {
  const float from_f16 = __half2float(__ushort_as_half(bits));
  return dtype == DType::f16 ? from_f16 : __uint_as_float(bits << (dtype == DType::bf16 ? 16 : 0));
}

__device__ __forceinline__ void store_float(const core::MutableArray& array, std::int64_t offset,
                                            float value) {
  switch (array.dtype) {
    case DType::bf16:
      static_cast<__nv_bfloat16*>(array.data)[offset] = __float2bfloat16_rn(value);
      break;
    case DType::f16:
      static_cast<__half*>(array.data)[offset] = __float2half_rn(value);
      break;
    default:
      static_cast<float*>(array.data)[offset] = value;
  }
}

__device__ __forceinline__ std::int64_t load_id(const core::Choices& choices, std::int64_t token,
                                                int choice) {
  const core::Array& ids = choices.ids;
  const std::int64_t offset = ids.offset(0, token, choice);
  return ids.dtype == DType::i32 ? static_cast<const std::int32_t*>(ids.data)[offset]
                                 : static_cast<const std::int64_t*>(ids.data)[offset];
}

__device__ __forceinline__ float load_weight(const core::Choices& choices, std::int64_t token,
                                             int choice) {
  return load_float(choices.weights, choices.weights.offset(0, token, choice));
}

/// Rounds two values to BF16 or FP16, the first in the low half.
__device__ __forceinline__ std::uint32_t narrow_pair(float low, float high, DType dtype) {
  std::uint32_t pair;
  if (dtype == DType::bf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

__device__ __forceinline__ float2 widen_pair(std::uint32_t pair, DType dtype) {
  if (dtype == DType::bf16) return {__uint_as_float(pair << 16), __uint_as_float(pair & ~0xFFFFU)};
  return {__half2float(__ushort_as_half(pair & 0xFFFF)),
          __half2float(__ushort_as_half(pair >> 16))};
}

__device__ __forceinline__ void widen_eight(uint4 bits, DType dtype, float (&values)[8]) {
  const std::uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = widen_pair(pairs[i], dtype);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

__device__ __forceinline__ std::uint32_t to_e4m3(float a, float b, float c, float d) {
  return __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, __NV_E4M3) |
         std::uint32_t{__nv_cvt_float2_to_fp8x2({c, d}, __NV_SATFINITE, __NV_E4M3)} << 16;
}

/// Whether every row is dense and starts at a multiple of 16 bytes.
template <class Void>
__device__ __forceinline__ bool has_vector_rows(const core::BasicArray<Void>& array,
                                                int element_bytes) {
  const std::uint64_t strides = (array.row_stride | array.group_stride) * element_bytes;
  return array.col_stride == 1 &&
         (reinterpret_cast<std::uintptr_t>(array.data) | strides) % 16 == 0;
}

/// Eight 16-bit neighbours of a row, as they are. Those from `count` on read as 0.
__device__ __forceinline__ uint4 load_eight_bits(const core::Array& array, std::int64_t offset,
                                                 std::int64_t count) {
  const auto* first = static_cast<const std::uint16_t*>(array.data) + offset;
  if (count >= 8 && has_vector_rows(array, 2)) return *reinterpret_cast<const uint4*>(first);
  const auto at = [&](int i) { return i < count ? first[i * array.col_stride] : 0U; };
  return {at(0) | at(1) << 16, at(2) | at(3) << 16, at(4) | at(5) << 16, at(6) | at(7) << 16};
}

/// Eight neighbours of a row. Those from `count` on do not exist, and read as 0.
__device__ __forceinline__ void load_eight(const core::Array& array, std::int64_t offset,
                                           std::int64_t count, float (&values)[8]) {
  if (count >= 8 && core::byte_size(array.dtype) == 2 && has_vector_rows(array, 2)) {
    const auto* first = static_cast<const std::uint16_t*>(array.data) + offset;
    widen_eight(*reinterpret_cast<const uint4*>(first), array.dtype, values);
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    values[i] = i < count ? load_float(array, offset + i * array.col_stride) : 0;
  }
}

__device__ __forceinline__ void store_eight(const core::MutableArray& array, std::int64_t offset,
                                            std::int64_t count, const float (&values)[8]) {
  if (count >= 8 && array.dtype != DType::f32 && has_vector_rows(array, 2)) {
    *reinterpret_cast<uint4*>(static_cast<std::uint16_t*>(array.data) + offset) = {
        narrow_pair(values[0], values[1], array.dtype),
        narrow_pair(values[2], values[3], array.dtype),
        narrow_pair(values[4], values[5], array.dtype),
        narrow_pair(values[6], values[7], array.dtype)};
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (i < count) store_float(array, offset + i * array.col_stride, values[i]);
  }
}

}  // namespace nybl::hopper

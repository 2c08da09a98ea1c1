#pragma once

#include <cstdint>

#include "nybl/tensor.h"

#ifdef __CUDACC__
#define NYBL_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define NYBL_HOST_DEVICE inline
#endif

namespace nybl::core {

template <class T, class U>
NYBL_HOST_DEVICE constexpr auto ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
NYBL_HOST_DEVICE constexpr auto round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// Of one stored element; for a four-bit format that is a byte of two codes.
NYBL_HOST_DEVICE constexpr int byte_size(DType dtype) {
  switch (dtype) {
    case DType::u8:
    case DType::mxfp4:
    case DType::fp8:
    case DType::nvfp4:
    case DType::int4:
      return 1;
    case DType::bf16:
    case DType::f16:
      return 2;
    case DType::f32:
    case DType::i32:
      return 4;
    case DType::f64:
    case DType::i64:
      return 8;
  }
  return 0;
}

}  // namespace nybl::core

// From pairs of MXFP4 codes (see `kPairBits`) to pairs of BF16, which holds every value exactly.
#pragma once

#include <cstdint>

#include "formats/mxfp4.h"
#include "hopper/operands/packed_layout.h"
#include "hopper/ptx/math.cuh"

namespace nybl::hopper {

/// Gives a pair of codes their own values.
__device__ __forceinline__ std::uint32_t normalize_pair(std::uint32_t pair) {
  constexpr std::uint32_t kTwoTo126 = 0x7E807E80U;
  return ptx::mul_bf16x2(pair, kTwoTo126);
}

/// A scale's value, twice. Byte 0 is subnormal, and byte 255 is NaN rather than Inf.
__device__ __forceinline__ std::uint32_t scale_pair(std::uint32_t scale) {
  const bool special = scale == 0 || scale == core::kNanScale;
  return scale * 0x00800080U | (special ? 0x00400040U : 0U);
}

}  // namespace nybl::hopper

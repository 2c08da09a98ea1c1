// Runs of FP8, NVFP4 and INT4 to and from FP32: the formats' own rules, in loops that vectorise.
#pragma once

#include <cstdint>

#include "cpu/micro/formats.h"
#include "formats/fp8.h"
#include "formats/int4.h"
#include "formats/nvfp4.h"

namespace nybl::cpu::micro {

/// Maxima of integers vectorise, and those of floats do not.
static core::Range range_of(const float* values, int count) {
  std::int32_t highest = 0;
  std::uint32_t lowest = kSignBit;
  std::uint32_t left_out = 0;
  for (int half = 0; half < count; half += kHalfElements) {
    _Pragma("GCC unroll 1") for (int i = 0; i < kHalfElements; ++i) {
      const auto bits = as<std::uint32_t>(values[half + i]);
      const std::uint32_t finite = (bits & kInfinityBits) == kInfinityBits ? 0 : bits;
      highest = as<std::int32_t>(finite) > highest ? as<std::int32_t>(finite) : highest;
      lowest = finite > lowest ? finite : lowest;
      left_out |= bits ^ finite;
    }
  }
  return {lowest == kSignBit ? 0 : as<float>(lowest), as<float>(highest), left_out == 0};
}

/// Sets out[i] = rule(in[i], scale, zero) for the elements of a block.
template <class In, class Out, class Rule>
NYBL_INLINE static void map_block(const In* in, const HalfScales& scales, int block,
                                  Out* __restrict out, const Rule& rule) {
  _Pragma("GCC unroll 1") for (int half = 2 * block; half < 2 * block + 2; ++half) {
    const float scale = scales.scales[half];
    const int zero = scales.zeros[half];
    _Pragma("GCC unroll 1") for (int i = 0; i < kHalfElements; ++i) {
      *out++ = rule(*in++, scale, zero);
    }
  }
}

[[gnu::flatten]] static void encode(const float* values, int blocks, const HalfScales& scales,
                                    std::uint8_t* __restrict codes) {
  const float global_scale = scales.global_scale;
  for (int block = 0; block < blocks; ++block, values += kBlockElements) {
    std::uint32_t wide[kBlockElements];
    if (scales.format == Format::fp8) {
      map_block(values, scales, block, wide, [](float value, float scale, int /*zero*/) {
        return core::fp8::encode(value, scale);
      });
      for (const std::uint32_t code : wide) *codes++ = code;
      continue;
    }
    if (scales.format == Format::nvfp4) {
      map_block(values, scales, block, wide, [=](float value, float scale, int /*zero*/) {
        return core::nvfp4::encode(value, scale, global_scale);
      });
    } else {
      map_block(values, scales, block, wide, [](float value, float scale, int zero) {
        return core::int4::encode(value, scale, zero);
      });
    }
    for (std::int64_t i = 0; i < kBlockBytes; ++i) *codes++ = wide[2 * i] | wide[2 * i + 1] << 4;
  }
}

[[gnu::flatten]] static void decode(const std::uint8_t* codes, int blocks, const HalfScales& scales,
                                    float* __restrict out) {
  const float global_scale = scales.global_scale;
  for (int block = 0; block < blocks; ++block, out += kBlockElements) {
    std::uint32_t wide[kBlockElements];
    if (scales.format == Format::fp8) {
      for (std::uint32_t& code : wide) code = *codes++;
      map_block(wide, scales, block, out, [](std::uint32_t code, float scale, int /*zero*/) {
        return core::fp8::decode(code, scale);
      });
      continue;
    }
    for (std::int64_t i = 0; i < kBlockBytes; ++i, ++codes) {
      wide[2 * i] = *codes & 15U;
      wide[2 * i + 1] = *codes >> 4;
    }
    if (scales.format == Format::nvfp4) {
      map_block(wide, scales, block, out, [=](std::uint32_t code, float scale, int /*zero*/) {
        return core::nvfp4::decode(code, scale, global_scale);
      });
    } else if (scales.dtype == DType::bf16) {
      map_block(wide, scales, block, out, [](std::uint32_t code, float scale, int zero) {
        return core::int4::decode(code, scale, zero, DType::bf16);
      });
    } else {
      map_block(wide, scales, block, out, [](std::uint32_t code, float scale, int zero) {
        return core::int4::decode(code, scale, zero, DType::f16);
      });
    }
  }
}

}  // namespace nybl::cpu::micro

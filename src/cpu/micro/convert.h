// Runs of values from one format to another, as plain loops for the compiler to vectorise.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/micro/formats.h"
#include "formats/mxfp4.h"

namespace nybl::cpu::micro {

static void to_floats(DType dtype, const std::byte* source, int count, float* out) {
  const auto half = [=](std::int64_t i) -> std::uint32_t {
    return load<std::uint16_t>(source + 2 * i);
  };
  if (dtype == DType::bf16) {
    for (int i = 0; i < count; ++i) out[i] = as<float>(half(i) << 16);
  } else if (dtype == DType::f16) {
    for (int i = 0; i < count; ++i) out[i] = f16_value<float>(half(i));
  } else {
    std::memcpy(out, source, count * sizeof(float));
  }
}

static void from_floats(const float* values, int count, DType dtype, std::byte* out) {
  if (dtype == DType::bf16) {
    for (std::int64_t i = 0; i < count; ++i) store(out + 2 * i, to_bf16(values[i]));
  } else if (dtype == DType::f16) {
    for (std::int64_t i = 0; i < count; ++i) store(out + 2 * i, to_f16(values[i]));
  } else {
    std::memcpy(out, values, count * sizeof(float));
  }
}

/// The bits of a block's largest magnitude. As integers, NaNs rank above Inf.
NYBL_INLINE static std::uint32_t largest_bits(const float* block) {
  std::uint32_t largest = 0;
  for (int i = 0; i < kBlockElements; ++i) {
    const std::uint32_t bits = as<std::uint32_t>(block[i]) & ~kSignBit;
    largest = bits > largest ? bits : largest;
  }
  return largest;
}

[[gnu::flatten]] static void quantize(const float* values, int blocks, Rounding rounding,
                                      std::uint8_t* codes, std::uint8_t* scales) {
  for (int block = 0; block < blocks; ++block, values += kBlockElements, codes += kBlockBytes) {
    const int scale = core::scale_for(largest_bits(values), rounding);
    std::uint32_t wide[kBlockElements];
    for (int i = 0; i < kBlockElements; ++i) {
      wide[i] = core::encode(as<std::uint32_t>(values[i]), scale);
    }
    for (std::int64_t i = 0; i < kBlockBytes; ++i) codes[i] = wide[2 * i] | wide[2 * i + 1] << 4;
    scales[block] = scale;
  }
}

static void dequantize(const std::uint8_t* codes, const std::uint8_t* scales, int blocks,
                       float* __restrict out) {
  for (int block = 0; block < blocks; ++block, codes += kBlockBytes, out += kBlockElements) {
    const auto scale = scale_value<float>(std::uint32_t{scales[block]});
    for (std::int64_t i = 0; i < kBlockBytes; ++i) {
      const std::uint32_t pair = codes[i];
      out[2 * i] = code_value<float>(pair) * scale;
      out[2 * i + 1] = code_value<float>(pair >> 4) * scale;
    }
  }
}

template <class Isa>
NYBL_INLINE static std::int32_t start_for(const IntegerBlock& block) {
  int first_pairs = 0;
  int second_pairs = 0;
  for (int i = 0; i < kBlockElements; ++i) {
    const int value = int{block.values[i]};
    first_pairs += i % kWordBytes < 2 ? value : 0;
    second_pairs += i % kWordBytes < 2 ? 0 : value;
  }
  return Isa::start(first_pairs, second_pairs);
}

template <class Isa>
static void round_to_integers(const float* values, int blocks, IntegerBlock* __restrict out) {
  constexpr float kLargestInteger = 127;
  constexpr float kRounder = 0x1.8p23F;  // A sum with it has the nearest integer in its low bits.
  for (int block = 0; block < blocks; ++block, values += kBlockElements, ++out) {
    const auto largest = as<float>(largest_bits(values));
    // The reciprocal of a tiny block would overflow: its NaN scale sends it to the float product.
    const bool usable = largest >= 0x1p-100F;
    const float factor = usable ? kLargestInteger / largest : 0;
    const auto nearest = [=](float value) {
      return static_cast<std::int8_t>(as<std::int32_t>(value * factor + kRounder));
    };
    for (std::int64_t i = 0; i < kBlockBytes; ++i) {
      out->values[i] = nearest(values[2 * i]);
      out->values[kBlockBytes + i] = nearest(values[2 * i + 1]);
    }
    out->scale = usable || largest == 0 ? largest / (8 * kLargestInteger) : as<float>(kNanBits);
    out->start = start_for<Isa>(*out);
  }
}

template <class Isa>
static void decode_to_integers(const std::uint8_t* codes, const std::uint8_t* scales, int blocks,
                               IntegerBlock* __restrict out) {
  using Bytes [[gnu::vector_size(kBlockBytes)]] = std::int8_t;
  for (int block = 0; block < blocks; ++block, codes += kBlockBytes, ++out) {
    const auto pairs = load<Bytes>(codes);
    store(out->values, doubled_codes<Bytes>(pairs & 15));
    store(out->values + kBlockBytes, doubled_codes<Bytes>(pairs >> 4 & 15));
    // An eighth of the step, which is half the scale.
    out->scale = quadrupled_scale<float>(std::uint32_t{scales[block]}) / (4 * 2 * 8);
    out->start = start_for<Isa>(*out);
  }
}

}  // namespace nybl::cpu::micro

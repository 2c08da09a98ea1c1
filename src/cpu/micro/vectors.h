// The micro-kernels are written once, over the compiler's vector types and a few operations that an
// `Isa` class supplies. Everything in this folder is static, so that the linker cannot hand code
// compiled for one instruction set to another.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/kernels.h"

// Accumulators stay in registers only if the loops that index them disappear.
#if defined(NYBL_CPU_SIMDE) || defined(__SANITIZE_ADDRESS__)
#define NYBL_UNROLL _Pragma("GCC unroll 1")  // Unrolled, these take minutes to compile.
#else
#define NYBL_UNROLL _Pragma("GCC unroll 32")
#endif
#define NYBL_INLINE [[gnu::always_inline]] inline

namespace nybl::cpu::micro {

template <class To, class From>
NYBL_INLINE static To as(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T>
NYBL_INLINE static T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
NYBL_INLINE static void store(void* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

template <class Vector, class Scalar>
NYBL_INLINE static Vector splat(Scalar value) {
  return value - Vector{};  // Unlike a sum, this is exact for −0 and so compiles to nothing.
}

/// Hides where a vector came from. Otherwise GCC loads it again for each use, or regroups a chain
/// of sums until it must spill them.
template <class Vector>
NYBL_INLINE static Vector in_register(Vector value) {
#if defined(__x86_64__) && !defined(NYBL_CPU_SIMDE)
  asm("" : "+v"(value));
#endif
  return value;
}

/// Hides where a pointer came from, so that what it points to is loaded here. Otherwise GCC loads
/// it once before a loop, and spills sums to make room.
template <class T>
NYBL_INLINE static const T* anew(const T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

template <class Isa>
static constexpr int kLanes = sizeof(typename Isa::Floats) / sizeof(float);

/// The features that one pass over the activations covers: whole panels.
template <class Isa>
static constexpr int kStripFeatures = Isa::kVectors* kLanes<Isa>;

/// Where vector number `vector` of a strip has its part of a line.
template <class Isa>
NYBL_INLINE static std::int64_t vector_offset(std::int64_t panel_stride, int vector,
                                              std::int64_t line) {
  const int row = vector * kLanes<Isa>;
  return row / kPanelRows * panel_stride + line * kLineBytes +
         std::int64_t{row % kPanelRows} * kWordBytes;
}

template <class Isa>
NYBL_INLINE static typename Isa::Words load_words(const Panels& panels, int vector, int line) {
  const std::byte* address = panels.data + vector_offset<Isa>(panels.stride, vector, line);
  return in_register(load<typename Isa::Words>(address));
}

/// The index of a block's scale, in FP8 and INT4.
NYBL_INLINE static int scale_index(const Slab& w, int block) {
  return w.first_scale + (w.blocks_passed + block) / w.scale_blocks;
}

/// The first block after `block` that has another scale, or the slab's end.
NYBL_INLINE static int end_of_scale(const Slab& w, int block) {
  const int end = block + w.scale_blocks - (w.blocks_passed + block) % w.scale_blocks;
  return end < w.blocks ? end : w.blocks;
}

template <class Isa>
NYBL_INLINE static typename Isa::Floats load_fp8_scales(const Slab& w, int vector, int block) {
  return as<typename Isa::Floats>(load_words<Isa>(w.scales, vector, scale_index(w, block)));
}

template <class Isa>
NYBL_INLINE static typename Isa::Words load_scale_bytes(const Slab& w, int vector, int block) {
  const unsigned index = w.first_scale + block;
  const auto words = load_words<Isa>(w.scales, vector, static_cast<int>(index / kWordBytes));
  return words >> index % kWordBytes * 8 & 0xFFU;
}

}  // namespace nybl::cpu::micro

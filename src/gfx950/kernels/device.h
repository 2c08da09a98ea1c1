// The instructions that C++ has no words for.
#pragma once

#include "gfx950/arguments.h"

#define NYBL_DEVICE [[clang::always_inline]] inline
#define NYBL_KERNEL \
  extern "C" [[clang::amdgpu_kernel, clang::amdgpu_flat_work_group_size(kThreads, kThreads)]]
#define NYBL_GLOBAL [[clang::address_space(1)]]
#define NYBL_LDS [[clang::address_space(3)]]

namespace nybl::gfx950 {

template <class T, int Count>
using Vector [[clang::ext_vector_type(Count)]] = T;
using Quad = Vector<float, kQuad>;
using Block = Vector<int, 4>;  ///< 32 codes.
using LdsByte = char NYBL_LDS;

template <class T>
NYBL_DEVICE T NYBL_GLOBAL& global(uint64_t address) {
  return *reinterpret_cast<T NYBL_GLOBAL*>(address);
}

template <class T>
NYBL_DEVICE T NYBL_LDS& lds(LdsByte* address) {
  return *reinterpret_cast<T NYBL_LDS*>(address);
}

NYBL_DEVICE constexpr unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
NYBL_DEVICE constexpr unsigned ceil_div(unsigned a, unsigned b) { return (a + b - 1) / b; }

NYBL_DEVICE unsigned workgroup_x() { return __builtin_amdgcn_workgroup_id_x(); }
NYBL_DEVICE unsigned workgroup_y() { return __builtin_amdgcn_workgroup_id_y(); }
NYBL_DEVICE unsigned thread() { return __builtin_amdgcn_workitem_id_x(); }
NYBL_DEVICE unsigned lane() { return thread() % kLanes; }
NYBL_DEVICE unsigned wave() {
  const unsigned index = __builtin_amdgcn_readfirstlane(thread() / kLanes);
  __builtin_assume(index < kWaves);
  return index;
}

/// Keeps the compiler from moving anything past this point.
NYBL_DEVICE void pin() {
  asm volatile("" ::: "memory");
  __builtin_amdgcn_sched_barrier(0);
}

/// Waits for the other waves, but for no memory access.
NYBL_DEVICE void barrier() {
  pin();
  __builtin_amdgcn_s_barrier();
  pin();
}

// A counter whose field is all ones is not waited for.
NYBL_DEVICE void wait_for_copies() { __builtin_amdgcn_s_waitcnt(0x0F70); }  // vmcnt(0)
NYBL_DEVICE void wait_for_lds() { __builtin_amdgcn_s_waitcnt(0xC07F); }     // lgkmcnt(0)

/// As an offset for `copy_to_lds`, it gives zeros and reads nothing.
inline constexpr unsigned kNowhere = 0x80000000;

/// Starts to copy `Bytes` bytes from `base + offset` to `target + Bytes * lane`.
template <int Bytes>
NYBL_DEVICE void copy_to_lds(LdsByte* target, uint64_t base, unsigned offset) {
  constexpr int kRawDwords = 0x00020000;  // The descriptor's data format, 32 bits.
  const auto buffer =
      __builtin_amdgcn_make_buffer_rsrc(reinterpret_cast<void*>(base), 0, kNowhere, kRawDwords);
  if constexpr (Bytes == 16) {
    __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer, target, 16, offset, 0, 0, 0);
  } else {
    __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer, target, 4, offset, 0, 0, 0);
  }
}

/// sum + a·bᵀ for 16 × 16 × 128. Lane l brings block l / 16 of row l % 16 and, in byte `ScaleByte`,
/// its scale. It gets rows 4·(l / 16) and up of `a`, times row l % 16 of `b`.
template <int ScaleByte>
NYBL_DEVICE Quad mfma(Block a, unsigned a_scales, Block b, unsigned b_scales, Quad sum) {
  constexpr int kFp4 = 4;
  const auto widen = [](Block v) {
    return __builtin_shufflevector(v, v, 0, 1, 2, 3, -1, -1, -1, -1);
  };
  return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(widen(a), widen(b), sum, kFp4, kFp4,
                                                          ScaleByte, a_scales, ScaleByte, b_scales);
}

}  // namespace nybl::gfx950

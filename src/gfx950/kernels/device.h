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
using Block = Vector<unsigned, 4>;  ///< 32 codes or 8 floats.
using Pair = Vector<unsigned, 2>;
using LdsByte = char NYBL_LDS;

template <class T>
NYBL_DEVICE T NYBL_GLOBAL& global(uint64_t address) {
  return *reinterpret_cast<T NYBL_GLOBAL*>(address);
}

template <class T>
NYBL_DEVICE T NYBL_LDS& lds(LdsByte* address) {
  return *reinterpret_cast<T NYBL_LDS*>(address);
}

template <bool Condition, class Then, class Else>
struct Choose {
  using Type = Then;
};
template <class Then, class Else>
struct Choose<false, Then, Else> {
  using Type = Else;
};

template <class To, class From>
NYBL_DEVICE To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

/// Calls `body.operator()<I>()` for each I under `Count`, for where an index must be a constant.
template <int Count, class Body>
NYBL_DEVICE void unroll(const Body& body) {
  if constexpr (Count > 0) {
    unroll<Count - 1>(body);
    [[clang::always_inline]] body.template operator()<Count - 1>();
  }
}

template <class T>
NYBL_DEVICE constexpr T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
NYBL_DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}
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

/// Makes the compiler have `sums` by this point, and not put off their MFMAs to a later slot.
NYBL_DEVICE void pin(Quad& sums) { asm volatile("" : "+v"(sums)); }

/// Hides where a wave-uniform `value` came from, so that it is kept and not worked out again.
template <class T>
NYBL_DEVICE T opaque(T value) {
  asm("" : "+s"(value));
  return value;
}

/// Keeps a rare branch a branch. The compiler would rather run its body every time, and select.
NYBL_DEVICE void keep_branch() { asm volatile(""); }

/// Waits for the other waves, but for no memory access.
NYBL_DEVICE void barrier() {
  pin();
  __builtin_amdgcn_s_barrier();
  pin();
}

// In s_waitcnt's operand, a counter whose field is all ones is not waited for.

/// Until only the last `InFlight` copies are left: they end in order.
template <int InFlight>
NYBL_DEVICE void wait_for_copies() {
  __builtin_amdgcn_s_waitcnt(0x0F70 | InFlight % 16 | InFlight / 16 << 14);  // vmcnt(InFlight)
}
NYBL_DEVICE void wait_for_lds() { __builtin_amdgcn_s_waitcnt(0xC07F); }  // lgkmcnt(0)

/// As an offset for `copy_to_lds`, it gives zeros and reads nothing.
inline constexpr unsigned kNowhere = 0x80000000;

/// The four scalar registers that describe a raw buffer of 2 GiB: its 48-bit address, then its size
/// and its format. Adding to the first moves it.
using Descriptor = Vector<uint64_t, 2>;

NYBL_DEVICE Descriptor descriptor_at(uint64_t address) {
  constexpr uint64_t kRawDwords = 0x00020000;
  return {address, kRawDwords << 32 | kNowhere};
}

/// Starts to copy 1, 4 or 16 bytes from `offset` in `source` to the lane's place in an array at
/// `target`. A single byte is widened to four.
template <int Bytes>
NYBL_DEVICE void copy_to_lds(LdsByte* target, Descriptor source, unsigned offset) {
  __amdgpu_buffer_rsrc_t buffer;
  __builtin_memcpy(&buffer, &source, sizeof source);
  if constexpr (Bytes == 16) {
    __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer, target, 16, offset, 0, 0, 0);
  } else if constexpr (Bytes == 4) {
    __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer, target, 4, offset, 0, 0, 0);
  } else {
    __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer, target, 1, offset, 0, 0, 0);
  }
}

/// sum + a·bᵀ for 16 × 16 × 128 codes. Lane l brings block l / 16 of row l % 16 and, in the given
/// byte, its scale. It gets rows 4·(l / 16) and up of `a`, times row l % 16 of `b`.
template <int ByteA, int ByteB>
NYBL_DEVICE Quad mfma_fp4(Block a, unsigned a_scales, Block b, unsigned b_scales, Quad sum) {
  constexpr int kFp4 = 4;
  const auto widen = [](Block v) {
    return bit_cast<Vector<int, 8>>(__builtin_shufflevector(v, v, 0, 1, 2, 3, -1, -1, -1, -1));
  };
  return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(widen(a), widen(b), sum, kFp4, kFp4,
                                                          ByteA, a_scales, ByteB, b_scales);
}

/// The same for 16 × 16 × 32 BF16 values, of which a lane brings 8.
NYBL_DEVICE Quad mfma_bf16(Block a, Block b, Quad sum) {
  using Values = Vector<__bf16, 8>;
  return __builtin_amdgcn_mfma_f32_16x16x32_bf16(bit_cast<Values>(a), bit_cast<Values>(b), sum, 0,
                                                 0, 0);
}

/// Eight codes times their scale, as BF16. The instruction takes the scale from a float's exponent.
NYBL_DEVICE Block decode_to_bf16(unsigned codes, unsigned scale) {
  Block result;
  unroll<4>([&]<int Byte> {
    result[Byte] = bit_cast<unsigned>(
        __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(codes, bit_cast<float>(scale << 23), Byte));
  });
  return result;
}

/// Lanes 16 to 31 and 48 to 63 trade their `a` for the `b` of the lane that is 16 lower.
NYBL_DEVICE Pair permlane16_swap(unsigned a, unsigned b) {
  return __builtin_amdgcn_permlane16_swap(a, b, false, false);
}

/// The `value` of the lane whose number differs from this one's in the bits of `mask`.
NYBL_DEVICE unsigned shuffle_xor(unsigned value, unsigned mask) {
  return __builtin_amdgcn_ds_bpermute(4 * (lane() ^ mask), value);
}

}  // namespace nybl::gfx950

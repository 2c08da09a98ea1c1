// Asynchronous copies to and from shared memory, and the transposing store out of registers.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "hopper/ptx/load.cuh"
#include "hopper/ptx/sync.cuh"

namespace nybl::hopper::ptx {

/// What `createpolicy` gives on sm_90. Making them would slow every copy.
inline constexpr std::uint64_t kEvictNormal = 0x1000000000000000;
inline constexpr std::uint64_t kEvictFirst = 0x12F0000000000000;

/// `receivers` is a mask of the cluster's blocks, or 0 for this block alone. Each receiver gets
/// the bytes at the same offset, and counts them on its own `full`.
__device__ __forceinline__ void cp_async_bulk_tensor(void* target, const void* map,
                                                     const std::int32_t (&corner)[3],
                                                     Mbarrier& full, std::uint16_t receivers,
                                                     std::uint64_t policy) {
  if (receivers != 0) {
    cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, target, map,
                                    corner, full.handle(), receivers);
    return;
  }
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(target)),
      "l"(map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(shared_address(&full)),
      "l"(policy)
      : "memory");
}

__device__ __forceinline__ void cp_async_bulk(void* target, const void* source, std::uint32_t bytes,
                                              Mbarrier& full, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(&full)), "l"(policy)
      : "memory");
}

/// The same for several blocks of the cluster.
__device__ __forceinline__ void cp_async_bulk_multicast(void* target, const void* source,
                                                        std::uint32_t bytes, Mbarrier& full,
                                                        std::uint16_t receivers) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_cluster, cuda::ptx::space_global, target, source, bytes,
                           full.handle(), receivers);
}

/// Stores to the same place in block `rank` of the cluster, and counts the bytes on its `arrived`.
__device__ __forceinline__ void st_async(void* target, int rank, std::uint32_t value,
                                         Mbarrier& arrived) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   mapa(target, rank)),
               "r"(value), "r"(mapa(&arrived, rank))
               : "memory");
}

__device__ __forceinline__ void st_async(void* target, int rank, float2 value, Mbarrier& arrived) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
          mapa(target, rank)),
      "f"(value.x), "f"(value.y), "r"(mapa(&arrived, rank))
      : "memory");
}

/// From shared to global memory. The caller commits it to a group.
__device__ __forceinline__ void cp_async_bulk_tensor_store(const void* map,
                                                           const std::int32_t (&corner)[3],
                                                           const void* source) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, map, corner,
                                  source);
}

__device__ __forceinline__ void cp_async_bulk_commit_group() {
  cuda::ptx::cp_async_bulk_commit_group();
}

/// Waits until at most `kPending` of this thread's groups have shared memory left to read.
template <int kPending>
__device__ __forceinline__ void cp_async_bulk_wait_group_read() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kPending>{});
}

/// The same, until they have also written.
template <int kPending>
__device__ __forceinline__ void cp_async_bulk_wait_group() {
  cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<kPending>{});
}

/// One lane's 16 bytes, or zeros unless they `exist`. L2 fetches as much round them as for TMA.
__device__ __forceinline__ void cp_async_16(void* target, const void* source, bool exist) {
  asm volatile(
      "{ .reg .pred ignore; setp.eq.s32 ignore, %2, 0;"
      "  cp.async.cg.shared.global.L2::256B [%0], [%1], 16, ignore; }" ::"r"(
          shared_address(target)),
      "l"(source), "r"(int{exist})
      : "memory");
}

__device__ __forceinline__ void cp_async_4(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(shared_address(target)),
               "l"(source)
               : "memory");
}

/// An address in one instruction, and not on the unit that decoding needs. Given as `mad.wide`,
/// ptxas takes the moving part out of `base`, and adds it with two more.
__device__ __forceinline__ const std::byte* mad_wide(std::uint32_t index, std::uint32_t stride,
                                                     const std::byte* base) {
  asm("{ .reg .b32 low, high; mov.b64 {low, high}, %0;"
      "  mad.lo.cc.u32 low, %1, %2, low; madc.hi.u32 high, %1, %2, high;"
      "  mov.b64 %0, {low, high}; }"
      : "+l"(base)
      : "r"(index), "r"(stride));
  return base;
}

/// Without a branch.
__device__ __forceinline__ void st_global_v4_if(void* target, uint4 bits, bool active) {
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %1, 0; @p st.global.v4.b32 [%0], {%2, %3, %4, %5}; }" ::"l"(
          target),
      "r"(int{active}), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w)
      : "memory");
}

__device__ __forceinline__ void st_global_if(float* target, float value, bool active) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %1, 0; @p st.global.f32 [%0], %2; }" ::"l"(target),
               "r"(int{active}), "f"(value)
               : "memory");
}

template <bool kToL1>
__device__ __forceinline__ void prefetch(const void* source) {
  if (kToL1) asm volatile("prefetch.global.L1 [%0];" ::"l"(source));
  if (!kToL1) asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

/// Arrives once this lane's `cp.async` so far have ended. The form that raises the barrier's count
/// by itself would do, but synccheck cannot follow it.
__device__ __forceinline__ void cp_async_mbarrier_arrive(Mbarrier& full) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&full))
               : "memory");
}

__device__ __forceinline__ void cp_async_bulk_prefetch_tensor(const void* map,
                                                              const std::int32_t (&corner)[3]) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(map),
               "r"(corner[0]), "r"(corner[1]), "r"(corner[2]));
}

__device__ __forceinline__ void cp_async_bulk_prefetch(const void* source, std::uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

__device__ __forceinline__ void prefetch_tensormap(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

/// Makes this thread's ordinary stores to shared memory visible to wgmma and TMA.
__device__ __forceinline__ void fence_proxy_async() {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

/// Orders TMA's use of global memory with this thread's own.
__device__ __forceinline__ void fence_proxy_async_global() {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
}

/// Stores four 8×8 matrices of 16-bit values. Lane 8m + j gives the address of matrix m's column j.
__device__ __forceinline__ void stmatrix_trans(void* column, const std::uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(column)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

}  // namespace nybl::hopper::ptx

// Barriers within a block, a cluster and a stream.
#pragma once

#include <cstdint>
#include <cuda/ptx>

namespace nybl::hopper::ptx {

inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The address of the same place in block `rank` of the cluster.
__device__ __forceinline__ std::uint32_t mapa(const void* pointer, int rank) {
  std::uint32_t remote;
  asm volatile("mapa.shared::cluster.u32 %0, %1, %2;"
               : "=r"(remote)
               : "r"(shared_address(pointer)), "r"(rank));
  return remote;
}

/// Tells the compiler that all lanes hold this value, which lets it use the uniform registers.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

/// From the lane of `quad` that has this lane's place in its own. It needs no register for that
/// lane, and equal calls become one.
__device__ __forceinline__ float shfl_quad(float value, int quad) {
  asm("shfl.sync.idx.b32 %0, %0, %1, 0x31F, 0xFFFFFFFF;" : "+f"(value) : "r"(4 * quad));
  return value;
}

__device__ __forceinline__ bool elect_sync() {
  std::uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

/// Called by a whole warp. The vote shows the compiler that the lanes stay together.
template <class Condition>
__device__ __forceinline__ void spin_until(Condition done) {
  for ([[maybe_unused]] unsigned spins = 0; !__all_sync(kAllLanes, done()); ++spins) {
#ifdef NYBL_TRAP_ON_HANG
    // A fault, because `trap` makes ptxas ignore the registers that setmaxnreg grants.
    if (spins == 1U << 22) *reinterpret_cast<volatile int*>(std::uintptr_t{1}) = 0;
#endif
  }
}

__device__ __forceinline__ ulonglong2 ld_relaxed_b128(const void* source) {
  ulonglong2 v;
  asm volatile("{ .reg .b128 t; ld.relaxed.gpu.global.b128 t, [%2]; mov.b128 {%0, %1}, t; }"
               : "=l"(v.x), "=l"(v.y)
               : "l"(source)
               : "memory");
  return v;
}

__device__ __forceinline__ void st_relaxed_b128(void* target, ulonglong2 v) {
  asm volatile(
      "{ .reg .b128 t; mov.b128 t, {%1, %2}; st.relaxed.gpu.global.b128 [%0], t; }" ::"l"(target),
      "l"(v.x), "l"(v.y)
      : "memory");
}

/// An mbarrier in shared memory. A phase ends when all arrivals and all expected bytes are in.
class Mbarrier {
 public:
  __device__ void init(std::uint32_t arrivals) { cuda::ptx::mbarrier_init(&state_, arrivals); }

  __device__ void wait(std::uint32_t parity) {
#ifdef NYBL_TRAP_ON_HANG
    spin_until([&] { return cuda::ptx::mbarrier_try_wait_parity(&state_, parity); });
#else
    while (!cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) {
    }
#endif
  }

  /// Whether `wait` would return at once.
  __device__ bool test_wait(std::uint32_t parity) {
    return cuda::ptx::mbarrier_test_wait_parity(&state_, parity);
  }

  __device__ void arrive_expect_tx(std::uint32_t bytes) {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                         cuda::ptx::space_shared, &state_, bytes);
  }

  __device__ void arrive() { static_cast<void>(cuda::ptx::mbarrier_arrive(&state_)); }

  /// Without a branch, which would cost the K loop more than the arrival does.
  __device__ void arrive_if(bool active) {
    asm volatile(
        "{ .reg .pred p; setp.ne.s32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(
            shared_address(&state_)),
        "r"(int{active})
        : "memory");
  }

  /// Unlike cuda::ptx's form it has no cluster-wide fence, which freeing a stage does not need.
  static __device__ void arrive_remote_if(std::uint32_t remote, bool active) {
    asm volatile(
        "{ .reg .pred p; setp.ne.s32 p, %1, 0;"
        "  @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(remote),
        "r"(int{active})
        : "memory");
  }

  __device__ std::uint64_t* handle() { return &state_; }

 private:
  std::uint64_t state_;
};

/// Barrier 0 belongs to __syncthreads.
__device__ __forceinline__ void bar_sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}

template <int kThreads>
__device__ __forceinline__ void bar_sync_consumers() {
  asm volatile("bar.sync 4, %0;" ::"n"(kThreads) : "memory");
}

/// Orders no memory but the initialisation of barriers. Threads that have ended count as arrived.
__device__ __forceinline__ void barrier_cluster() {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

/// Lets the cluster read what this thread wrote to its shared memory. The barrier's own ordering
/// would cover global memory too, at the cost of a trip to L2.
__device__ __forceinline__ void barrier_cluster_release() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void exit() { asm volatile("exit;"); }

/// Every kernel is launched early, and must call this before it reads what another may have
/// written, before it writes anything, and before it ends.
__device__ __forceinline__ void griddepcontrol_wait() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ __forceinline__ void griddepcontrol_launch_dependents() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

/// The first use of each line of a kernel's parameters takes about 450 cycles. This spends them
/// while the kernel would wait anyway.
template <class Params>
__device__ __forceinline__ void warm_constants(const Params& params, int first_byte = 0) {
  constexpr int kLineWords = 16;
  const auto* words = reinterpret_cast<const std::uint32_t*>(&params);
  std::uint32_t mixed = words[sizeof(Params) / 4 - 1];
#pragma unroll
  for (int i = first_byte / 4; i < int{sizeof(Params)} / 4; i += kLineWords) mixed += words[i];
  if (mixed == kAllLanes) __nanosleep(0);  // Harmless, but the compiler cannot drop the loads.
}

/// The start of a small kernel, whose successor may as well get ready at once.
template <class Params>
__device__ __forceinline__ void begin_small_kernel(const Params& params) {
  griddepcontrol_launch_dependents();
  warm_constants(params);
  griddepcontrol_wait();
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace nybl::hopper::ptx

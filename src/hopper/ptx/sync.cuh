// Barriers within a block, a cluster and a stream.
#pragma once

#include <cstdint>
#include <cuda/ptx>

namespace nybl::hopper::ptx {

inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Tells the compiler that all lanes hold this value, which lets it use the uniform registers.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

__device__ __forceinline__ bool elect_one_lane() {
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

/// An mbarrier in shared memory. A phase ends when all arrivals and all expected bytes are in.
class Barrier {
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

  __device__ void arrive_expecting(std::uint32_t bytes) {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                         cuda::ptx::space_shared, &state_, bytes);
  }

  __device__ void arrive() { static_cast<void>(cuda::ptx::mbarrier_arrive(&state_)); }

  /// Arrives at this barrier's twin in block `rank` of the cluster, if `active`. Unlike cuda::ptx's
  /// form it has no cluster-wide fence, which handing back a buffer does not need.
  __device__ void arrive_at(int rank, bool active) {
    asm volatile(
        "{ .reg .pred p; .reg .b32 twin; setp.ne.s32 p, %2, 0;"
        "  mapa.shared::cluster.u32 twin, %0, %1;"
        "  @p mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(&state_)),
        "r"(rank), "r"(int{active})
        : "memory");
  }

  __device__ std::uint64_t* handle() { return &state_; }

 private:
  std::uint64_t state_;
};

/// Barrier 0 belongs to __syncthreads.
__device__ __forceinline__ void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}

/// Orders no memory but the initialisation of barriers.
__device__ __forceinline__ void sync_cluster() {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

/// Every kernel is launched early, and must call this before it reads what another may have
/// written, before it writes anything, and before it ends.
__device__ __forceinline__ void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ __forceinline__ void let_next_kernel_start() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

/// The start of a small kernel, whose successor may as well get ready at once.
__device__ __forceinline__ void begin_small_kernel() {
  let_next_kernel_start();
  wait_for_previous_kernel();
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace nybl::hopper::ptx

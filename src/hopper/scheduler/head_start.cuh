// Lets an expert layer's second GEMM start on the SMs that the first has left, with the groups of
// the first's first wave. It only looks and never spins: other groups wait for the whole kernel.
#pragma once

#include <cuda/atomic>

#include "hopper/mainloop/work.cuh"
#include "hopper/ptx/copy.cuh"

namespace nybl::hopper {

class HeadStart {
 public:
  /// In the first GEMM, by one warp, before it hands over its first work.
  static __device__ void announce(Progress& progress, int warps, int first_group,
                                  std::uint32_t groups) {
    progress.warps = warps;
    progress.first_group = first_group;
    progress.groups = groups;
  }

  /// In the first GEMM, by each warp of the consumers, once it has started its first work's stores.
  static __device__ __forceinline__ void report_stored(Progress& progress) {
    ptx::cp_async_bulk_wait_group<0>();
    ptx::fence_proxy_async_global();
    __syncwarp();
    if (ptx::elect_sync()) Counter(progress.stored_warps).fetch_add(1, cuda::memory_order_release);
    __syncwarp();
  }

  /// In the second GEMM, with the first's progress.
  __device__ __forceinline__ void look_at(Progress& progress) {
    const std::uint32_t stored = Counter(progress.stored_warps).load(cuda::memory_order_acquire);
    const auto read = [](auto& word) {
      return cuda::atomic_ref<std::decay_t<decltype(word)>, cuda::thread_scope_device>(word).load(
          cuda::memory_order_relaxed);
    };
    const std::uint32_t warps = read(progress.warps);
    const int first_group = read(progress.first_group);
    const std::uint32_t groups = read(progress.groups);
    const bool is_stored = __all_sync(ptx::kAllLanes, stored > 0 && stored == warps);
    first_group_ = ptx::uniform(is_stored ? first_group : 0);
    groups_ = ptx::uniform(is_stored ? groups : 0);
    ptx::fence_proxy_async_global();
  }

  __device__ bool covers(int group) const {
    const int bit = group - first_group_;
    return group >= 0 && (bit < 0 || (bit < 32 && (groups_ >> bit & 1) != 0));
  }

 private:
  using Counter = cuda::atomic_ref<std::uint32_t, cuda::thread_scope_device>;

  int first_group_ = 0;
  std::uint32_t groups_ = 0;
};

}  // namespace nybl::hopper

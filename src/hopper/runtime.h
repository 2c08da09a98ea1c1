// The little that the back end needs of the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "core/backend.h"

namespace nybl::hopper {

/// Throws an `Error` that names `action`.
void check(cudaError_t status, const char* action);

/// Makes the call's device current for as long as it lives, and launches on the call's stream.
class Launcher {
 public:
  struct Shape {
    unsigned blocks;
    unsigned threads;
    int shared_bytes = 0;
    int cluster = 1;
  };

  explicit Launcher(const core::Call& call);
  ~Launcher();
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;

  cudaStream_t stream() const { return stream_; }
  int sm_count() const { return sm_count_; }

  /// How many clusters of this shape can run at once.
  int resident_clusters(const void* kernel, const Shape& shape) const;

  /// Kernels may start before the one before them ends; see `ptx::wait_for_previous_kernel`.
  void launch(const void* kernel, const Shape& shape, const void* params) const;

  /// For a kernel that loops over `tasks` with a stride of the grid, one task to a block.
  template <class Params>
  void launch_tasks(void (*kernel)(Params), std::int64_t tasks, unsigned threads,
                    const Params& params, int shared_bytes = 0) const {
    if (tasks == 0) return;
    launch(reinterpret_cast<const void*>(kernel), {blocks_for(tasks), threads, shared_bytes},
           &params);
  }

 private:
  unsigned blocks_for(std::int64_t tasks) const;
  void prepare(const void* kernel) const;

  int device_;
  int previous_device_ = 0;
  int sm_count_ = 0;
  cudaStream_t stream_;
};

}  // namespace nybl::hopper

// Launches a call's kernels on its stream, or in a dry run only lists them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/backend.h"
#include "hopper/convert/tier.h"
#include "hopper/launch/driver.h"

namespace nybl::hopper {

/// It works in the caller's context if that is on the call's device, and otherwise borrows that
/// device's primary context for as long as it lives.
class Launcher {
 public:
  struct Shape {
    unsigned blocks;
    unsigned threads;
    int shared_bytes = 0;
    int cluster = 1;
  };

  /// For `explain`.
  struct Name {
    const char* kernel;
    bool is_conditional;

    Name(const char* name, bool conditional = false) : kernel(name), is_conditional(conditional) {}
  };

  explicit Launcher(const core::Call& call);
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;

  cudaStream_t stream() const { return stream_; }
  /// Those that the stream has, which in a green context are only some.
  int sm_count() const { return sm_count_; }
  int memory_gbps() const { return memory_gbps_; }
  std::vector<Step>* dry_run() const { return dry_run_; }

  /// How many clusters of this shape can run at once.
  int resident_clusters(const void* kernel, const Shape& shape) const;

  void clear(void* data, std::size_t bytes) const;

  /// Kernels may start before the one before them ends; see `ptx::griddepcontrol_wait`.
  void launch(Name name, const void* kernel, const Shape& shape, const void* params) const;

  template <class Params>
  void launch(Name name, void (*kernel)(Params), const Shape& shape, const Params& params) const {
    launch(name, reinterpret_cast<const void*>(kernel), shape, &params);
  }

  /// For a kernel that loops over `tasks` with a stride of the grid, one task to a block.
  template <class Params>
  void launch_tasks(Name name, void (*kernel)(Params), std::int64_t tasks, unsigned threads,
                    const Params& params, int shared_bytes = 0) const {
    constexpr std::int64_t kBlocksPerSm = 16;
    if (tasks == 0) return;
    const auto blocks = static_cast<unsigned>(std::min(tasks, sm_count_ * kBlocksPerSm));
    launch(name, kernel, {blocks, threads, shared_bytes}, params);
  }

  /// The same where a conditional `gate` is usually closed. Each wave of blocks takes a microsecond
  /// to find that, so there is one.
  template <class Params>
  void launch_fallback(const char* name, TierGate gate, void (*kernel)(Params), std::int64_t tasks,
                       unsigned threads, const Params& params) const {
    constexpr std::int64_t kSurelyResident = 1024;
    if (gate.is_conditional()) tasks = std::min(tasks, sm_count_ * (kSurelyResident / threads));
    launch_tasks({name, gate.is_conditional()}, kernel, tasks, threads, params);
  }

 private:
  /// A member, so that it is given back also where the constructor throws.
  struct BorrowedContext {
    bool is_pushed = false;
    ~BorrowedContext();
  };

  CUfunction function_of(const void* kernel) const;

  cudaStream_t stream_;
  std::vector<Step>* dry_run_;
  int sm_count_;
  int memory_gbps_;
  bool has_device_;  ///< Only a dry run may have none.
  BorrowedContext borrowed_;
  unsigned long long context_id_ = 0;
  CUgreenCtx green_context_ = nullptr;
};

}  // namespace nybl::hopper

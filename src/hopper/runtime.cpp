#include "hopper/runtime.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <tuple>

namespace nybl::hopper {
namespace {

/// Remembers an answer from the runtime for each device, kernel, cluster and shared size.
class Memo {
 public:
  template <class Ask>
  int get(int device, const void* kernel, const Launcher::Shape& shape, Ask ask) {
    const std::lock_guard lock(mutex_);
    const Key key{device, kernel, shape.cluster, shape.shared_bytes};
    const auto found = answers_.find(key);
    return found != answers_.end() ? found->second : answers_[key] = ask();
  }

 private:
  using Key = std::tuple<int, const void*, int, int>;
  std::mutex mutex_;
  std::map<Key, int> answers_;
};

struct LaunchConfig {
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {};

  LaunchConfig(const Launcher::Shape& shape, cudaStream_t stream) {
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
    config.gridDim = shape.blocks;
    config.blockDim = shape.threads;
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = stream;
    config.attrs = attributes;
    config.numAttrs = shape.cluster > 1 ? 2 : 1;
  }
};

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());
  throw Error(std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(status));
}

Launcher::Launcher(const core::Call& call)
    : device_(call.device.index), stream_(static_cast<cudaStream_t>(call.stream)) {
  check(cudaGetDevice(&previous_device_), "find the current device");
  // A new thread has no context even on its current device, and making a tensor map needs one.
  thread_local int last_device = -1;
  thread_local int last_sm_count = 0;
  if (device_ != previous_device_ || device_ != last_device) {
    check(cudaSetDevice(device_), "select the device");
    check(cudaDeviceGetAttribute(&last_sm_count, cudaDevAttrMultiProcessorCount, device_),
          "count SMs");
    last_device = device_;
  }
  sm_count_ = last_sm_count;
}

Launcher::~Launcher() {
  if (previous_device_ != device_) static_cast<void>(cudaSetDevice(previous_device_));
}

unsigned Launcher::blocks_for(std::int64_t tasks) const {
  constexpr int kBlocksPerSm = 16;
  return static_cast<unsigned>(
      std::min<std::int64_t>(tasks, std::int64_t{sm_count_} * kBlocksPerSm));
}

void Launcher::prepare(const void* kernel) const {
  static Memo prepared;
  prepared.get(device_, kernel, {}, [&] {
    constexpr int kMaxSharedBytes = 227 << 10;
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kMaxSharedBytes - static_cast<int>(attributes.sharedSizeBytes)),
          "grant shared memory");
    // Kernels can share an SM only if they agree on its split between L1 and shared memory.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          "grant shared memory");
    return 0;
  });
}

int Launcher::resident_clusters(const void* kernel, const Shape& shape) const {
  static Memo counts;
  prepare(kernel);
  return counts.get(device_, kernel, shape, [&] {
    int clusters = 0;
    const LaunchConfig launch(shape, stream_);
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &launch.config), "place clusters");
    return clusters;
  });
}

void Launcher::launch(const void* kernel, const Shape& shape, const void* params) const {
  prepare(kernel);
  void* arguments[] = {const_cast<void*>(params)};
  const LaunchConfig launch(shape, stream_);
  check(cudaLaunchKernelExC(&launch.config, kernel, arguments), "launch a kernel");
}

}  // namespace nybl::hopper

#include "hopper/launch/launcher.h"

#include <map>
#include <mutex>
#include <tuple>

namespace nybl::hopper {
namespace {

/// Remembers the driver's answers, for all threads.
template <class Answer, class... Key>
class Memo {
 public:
  template <class Ask>
  Answer get(Key... parts, Ask ask) {
    const std::lock_guard lock(mutex_);
    const std::tuple<Key...> key{parts...};
    const auto found = answers_.find(key);
    return found != answers_.end() ? found->second : answers_[key] = ask();
  }

 private:
  std::mutex mutex_;
  std::map<std::tuple<Key...>, Answer> answers_;
};

struct LaunchConfig {
  CUlaunchAttribute attributes[2] = {};
  CUlaunchConfig config;

  LaunchConfig(const Launcher::Shape& shape, cudaStream_t stream)
      : config{shape.blocks,
               1,
               1,
               shape.threads,
               1,
               1,
               static_cast<unsigned>(shape.shared_bytes),
               stream,
               attributes,
               shape.cluster > 1 ? 2U : 1U} {
    attributes[0].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[0].value.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[1].value.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
};

/// Kept for good, as the runtime keeps it.
CUcontext primary_context(int device) {
  static Memo<CUcontext, int> retained;
  return retained.get(device, [&] {
    CUcontext context = nullptr;
    check(driver().cuDevicePrimaryCtxRetain(&context, device), "open the device");
    return context;
  });
}

}  // namespace

Launcher::Launcher(const core::Call& call)
    : stream_(static_cast<cudaStream_t>(call.stream)),
      dry_run_(call.dry_run),
      sm_count_(hopper_sms(call.device.index)),
      memory_gbps_(hopper::memory_gbps(call.device.index)),
      has_device_(sm_count_ > 0) {
  if (!has_device_) {
    constexpr int kH100Sms = 132;
    sm_count_ = kH100Sms;
    return;
  }
  // cudaSetDevice would replace a green context, and to undo it would make one on the old device.
  const Driver& cuda = driver();
  CUcontext context = nullptr;
  CUdevice device = -1;
  check(cuda.cuCtxGetCurrent(&context), "find the current context");
  if (context != nullptr) check(cuda.cuCtxGetDevice(&device), "find the current device");
  if (device != call.device.index) {
    context = primary_context(call.device.index);
    check(cuda.push_context(context), "select the device");
    borrowed_.is_pushed = true;
  }
  check(cuda.cuCtxGetId(context, &context_id_), "find the current context");

  check(cuda.cuStreamGetGreenCtx(stream_, &green_context_), "query the stream");
  if (green_context_ == nullptr) return;
  CUdevResource sms{};
  check(cuda.cuGreenCtxGetDevResource(green_context_, &sms, CU_DEV_RESOURCE_TYPE_SM), "count SMs");
  sm_count_ = static_cast<int>(sms.sm.smCount);
}

Launcher::BorrowedContext::~BorrowedContext() {
  CUcontext popped = nullptr;
  if (is_pushed) driver().pop_context(&popped);
}

CUfunction Launcher::function_of(const void* kernel) const {
  static Memo<CUfunction, unsigned long long, const void*> loaded;
  return loaded.get(context_id_, kernel, [&] {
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
    CUfunction function = nullptr;
    check(cudaGetFuncBySymbol(&function, kernel), "load a kernel");
    return function;
  });
}

int Launcher::resident_clusters(const void* kernel, const Shape& shape) const {
  if (!has_device_) return sm_count_ / shape.cluster;
  static Memo<int, CUfunction, CUgreenCtx, int, int, int> counts;
  CUfunction function = function_of(kernel);
  return counts.get(function, green_context_, sm_count_, shape.cluster, shape.shared_bytes, [&] {
    int clusters = 0;
    const LaunchConfig launch(shape, stream_);
    const CUresult status =
        driver().cuOccupancyMaxActiveClusters(&clusters, function, &launch.config);
    if (status != CUDA_ERROR_INVALID_CLUSTER_SIZE) check(status, "place clusters");
    return clusters;
  });
}

void Launcher::clear(void* data, std::size_t bytes) const {
  if (dry_run_ == nullptr) check(cudaMemsetAsync(data, 0, bytes, stream_), "clear memory");
}

void Launcher::launch(Name name, const void* kernel, const Shape& shape, const void* params) const {
  if (dry_run_ != nullptr) {
    dry_run_->push_back(
        {.kernel = name.kernel, .blocks = shape.blocks, .is_conditional = name.is_conditional});
    return;
  }
  void* arguments[] = {const_cast<void*>(params)};
  const LaunchConfig launch(shape, stream_);
  check(driver().cuLaunchKernelEx(&launch.config, function_of(kernel), arguments, nullptr),
        "launch a kernel");
}

}  // namespace nybl::hopper

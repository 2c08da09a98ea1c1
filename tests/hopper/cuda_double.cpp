#include "cuda_double.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <numeric>
#include <span>
#include <string_view>
#include <utility>

namespace nybl::cuda_double {
namespace {

/// A cluster stays within a GPC. Their sizes differ from card to card.
constexpr int kGpcSms[] = {18, 18, 18, 16, 16, 16, 16, 14};
constexpr int kSms = std::accumulate(std::begin(kGpcSms), std::end(kGpcSms), 0);
constexpr int kSmBytes = 228 << 10, kReservedPerBlock = 1 << 10;

const Context* current() {
  return machine().context_stack.empty() ? nullptr : machine().context_stack.back();
}

/// The dynamic shared memory that a kernel may have in the current context.
int& granted_bytes(const void* kernel) {
  static std::map<std::pair<const Context*, const void*>, int> granted;
  return granted.try_emplace({current(), kernel}, 48 << 10).first->second;
}

const Context* context_of(const void* stream) {
  return stream != nullptr ? static_cast<const Context*>(stream) : current();
}

Launch launch_of(const CUlaunchConfig& config, const void* kernel) {
  Launch launch{.kernel = kernel,
                .blocks = config.gridDimX,
                .shared_bytes = static_cast<int>(config.sharedMemBytes),
                .context = current(),
                .stream = config.hStream};
  for (const CUlaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      launch.cluster = attribute.value.clusterDim.x;
    }
  }
  return launch;
}

bool is_valid(const Launch& launch, unsigned threads) {
  return launch.kernel != nullptr && launch.context != nullptr && launch.blocks > 0 &&
         launch.blocks % launch.cluster == 0 && threads > 0 && threads <= 1024 &&
         launch.shared_bytes <= granted_bytes(launch.kernel);
}

/// As far as shared memory decides it.
int resident_clusters(const Launch& launch) {
  const int blocks_per_sm = kSmBytes / (launch.shared_bytes + kReservedPerBlock);
  const std::vector<int>& green = context_of(launch.stream)->green_sms;
  const auto cluster = static_cast<int>(launch.cluster);
  int clusters = 0;
  for (const int sms : green.empty() ? std::span<const int>(kGpcSms) : green) {
    clusters += sms < cluster ? 0 : sms * blocks_per_sm / cluster;
  }
  return clusters;
}

CUresult encode_tiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                      const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                      const cuuint32_t* /*steps*/, CUtensorMapInterleave, CUtensorMapSwizzle,
                      CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  *map = {};
  const unsigned line_bytes = box[0] * (type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : 2);
  bool valid = current() != nullptr && address != nullptr &&
               reinterpret_cast<std::uintptr_t>(address) % 16 == 0 && line_bytes % 16 == 0 &&
               line_bytes <= 128;
  for (unsigned dim = 0; dim < rank; ++dim) {
    valid = valid && sizes[dim] > 0 && sizes[dim] <= 1ULL << 32 && box[dim] > 0 && box[dim] <= 256;
    if (dim > 0) valid = valid && strides[dim - 1] % 16 == 0 && strides[dim - 1] < 1ULL << 40;
  }
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

template <class Handle>
Handle handle_of(const Context* context) {
  return reinterpret_cast<Handle>(const_cast<Context*>(context));
}

template <class Function>
void* entry(Function* function) {
  return reinterpret_cast<void*>(function);
}

const std::map<std::string_view, void*>& driver_functions() {
  static const std::map<std::string_view, void*> functions{
      {"cuTensorMapEncodeTiled", entry(encode_tiled)},
      {"cuCtxGetCurrent", entry(+[](CUcontext* context) {
         *context = handle_of<CUcontext>(current());
         return CUDA_SUCCESS;
       })},
      {"cuCtxGetDevice", entry(+[](CUdevice* device) {
         if (current() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
         *device = current()->device;
         return CUDA_SUCCESS;
       })},
      {"cuCtxGetId", entry(+[](CUcontext context, unsigned long long* id) {
         *id = reinterpret_cast<std::uintptr_t>(context);
         return CUDA_SUCCESS;
       })},
      {"cuCtxPushCurrent", entry(+[](CUcontext context) {
         machine().context_stack.push_back(reinterpret_cast<const Context*>(context));
         return CUDA_SUCCESS;
       })},
      {"cuCtxPopCurrent", entry(+[](CUcontext* /*context*/) {
         machine().context_stack.pop_back();
         return CUDA_SUCCESS;
       })},
      {"cuDevicePrimaryCtxRetain", entry(+[](CUcontext* context, CUdevice device) {
         static std::map<int, Context> primaries;
         *context = handle_of<CUcontext>(&(primaries[device] = {device}));
         machine().opened_devices.insert(device);
         return CUDA_SUCCESS;
       })},
      {"cuGetErrorString", entry(+[](CUresult /*status*/, const char** words) {
         *words = "refused";
         return CUDA_SUCCESS;
       })},
      {"cuStreamGetGreenCtx", entry(+[](CUstream stream, CUgreenCtx* green) {
         const Context* context = context_of(stream);
         *green = handle_of<CUgreenCtx>(context->green_sms.empty() ? nullptr : context);
         return CUDA_SUCCESS;
       })},
      {"cuGreenCtxGetDevResource",
       entry(+[](CUgreenCtx green, CUdevResource* resource, CUdevResourceType /*type*/) {
         const std::vector<int>& sms = reinterpret_cast<const Context*>(green)->green_sms;
         resource->sm.smCount = std::accumulate(sms.begin(), sms.end(), 0);
         return CUDA_SUCCESS;
       })},
      {"cuOccupancyMaxActiveClusters",
       entry(+[](int* clusters, CUfunction function, const CUlaunchConfig* config) {
         const Launch launch = launch_of(*config, function);
         *clusters = resident_clusters(launch);
         return is_valid(launch, config->blockDimX) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
       })},
      {"cuLaunchKernelEx",
       entry(+[](const CUlaunchConfig* config, CUfunction function, void**, void**) {
         const Launch launch = launch_of(*config, function);
         if (machine().fails_launches) return CUDA_ERROR_LAUNCH_FAILED;
         if (!is_valid(launch, config->blockDimX) || resident_clusters(launch) == 0) {
           return CUDA_ERROR_INVALID_VALUE;
         }
         machine().launches.push_back(launch);
         return CUDA_SUCCESS;
       })},
  };
  return functions;
}

}  // namespace

Machine& machine() {
  static Machine one;
  return one;
}

}  // namespace nybl::cuda_double

using namespace nybl::cuda_double;

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kHoppers + 1;
  return machine().driver_version < CUDART_VERSION / 1000 * 1000 ? cudaErrorInsufficientDriver
                                                                 : cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = machine().driver_version;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  if (attr == cudaDevAttrMultiProcessorCount) {
    *value = kSms;
  } else if (attr == cudaDevAttrMemoryClockRate) {
    *value = 2'619'000;
  } else if (attr == cudaDevAttrGlobalMemoryBusWidth) {
    *value = 5120;
  } else if (attr == cudaDevAttrComputeCapabilityMajor) {
    *value = device < kHoppers ? 9 : 8;
  } else {
    return cudaErrorNotSupported;
  }
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  *prop = {};
  std::ranges::copy(std::string_view(device < kHoppers ? "H100" : "A100"), prop->name);
  prop->multiProcessorCount = kSms;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** funcPtr,
                                             unsigned /*cudaVersion*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*driverStatus*/) {
  *funcPtr = driver_functions().at(symbol);
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attr, const void* func) {
  *attr = {};
  return func != nullptr ? cudaSuccess : cudaErrorInvalidDeviceFunction;
}

cudaError_t cudaFuncSetAttribute(const void* func, cudaFuncAttribute attr, int value) {
  if (attr != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (value > kSmBytes - kReservedPerBlock) return cudaErrorInvalidValue;
  granted_bytes(func) = value;
  return cudaSuccess;
}

cudaError_t cudaGetFuncBySymbol(cudaFunction_t* functionPtr, const void* symbolPtr) {
  *functionPtr = static_cast<cudaFunction_t>(const_cast<void*>(symbolPtr));
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* devPtr, int /*value*/, size_t /*count*/,
                            cudaStream_t /*stream*/) {
  return devPtr != nullptr ? cudaSuccess : cudaErrorInvalidValue;
}

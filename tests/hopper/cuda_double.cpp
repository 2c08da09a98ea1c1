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

/// The dynamic shared memory that a kernel may have on the current device.
int& granted_bytes(const void* kernel) {
  static std::map<std::pair<int, const void*>, int> granted;
  return granted.try_emplace({machine().current_device, kernel}, 48 << 10).first->second;
}

Launch launch_of(const cudaLaunchConfig_t& config, const void* kernel) {
  Launch launch{.kernel = kernel,
                .blocks = config.gridDim.x,
                .shared_bytes = static_cast<int>(config.dynamicSmemBytes),
                .device = machine().current_device,
                .stream = config.stream};
  for (const cudaLaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (attribute.id == cudaLaunchAttributeClusterDimension) {
      launch.cluster = attribute.val.clusterDim.x;
    }
  }
  return launch;
}

bool is_valid(const Launch& launch, unsigned threads) {
  return launch.kernel != nullptr && launch.blocks > 0 && launch.blocks % launch.cluster == 0 &&
         threads > 0 && threads <= 1024 && launch.shared_bytes <= granted_bytes(launch.kernel);
}

/// As far as shared memory decides it.
int resident_clusters(unsigned cluster, int shared_bytes) {
  const int blocks_per_sm = kSmBytes / (shared_bytes + kReservedPerBlock);
  int clusters = 0;
  for (const int sms : kGpcSms) clusters += sms * blocks_per_sm / static_cast<int>(cluster);
  return clusters;
}

CUresult encode_tiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                      const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                      const cuuint32_t* /*steps*/, CUtensorMapInterleave, CUtensorMapSwizzle,
                      CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  *map = {};
  const unsigned line_bytes = box[0] * (type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : 2);
  bool valid = address != nullptr && reinterpret_cast<std::uintptr_t>(address) % 16 == 0 &&
               line_bytes % 16 == 0 && line_bytes <= 128;
  for (unsigned dim = 0; dim < rank; ++dim) {
    valid = valid && sizes[dim] > 0 && sizes[dim] <= 1ULL << 32 && box[dim] > 0 && box[dim] <= 256;
    if (dim > 0) valid = valid && strides[dim - 1] % 16 == 0 && strides[dim - 1] < 1ULL << 40;
  }
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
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
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = machine().current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  machine().current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  if (attr == cudaDevAttrMultiProcessorCount) {
    *value = kSms;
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
  if (std::string_view(symbol) != "cuTensorMapEncodeTiled") return cudaErrorNotSupported;
  const decltype(&cuTensorMapEncodeTiled) encoder = encode_tiled;
  *funcPtr = reinterpret_cast<void*>(encoder);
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

cudaError_t cudaOccupancyMaxActiveClusters(int* numClusters, const void* func,
                                           const cudaLaunchConfig_t* launchConfig) {
  const Launch launch = launch_of(*launchConfig, func);
  *numClusters = resident_clusters(launch.cluster, launch.shared_bytes);
  return is_valid(launch, launchConfig->blockDim.x) ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMemsetAsync(void* devPtr, int /*value*/, size_t /*count*/,
                            cudaStream_t /*stream*/) {
  return devPtr != nullptr ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* func,
                                void** /*args*/) {
  if (machine().fails_launches) return cudaErrorLaunchFailure;
  const Launch launch = launch_of(*config, func);
  if (!is_valid(launch, config->blockDim.x)) return cudaErrorInvalidConfiguration;
  machine().launches.push_back(launch);
  return cudaSuccess;
}

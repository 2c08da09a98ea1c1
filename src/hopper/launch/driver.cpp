#include "hopper/launch/driver.h"

#include <string>
#include <vector>

#include "core/text.h"
#include "hopper/plan/card.h"

namespace nybl::hopper {
namespace {

using core::concat;

/// Converts to whichever function it is assigned to.
struct EntryPoint {
  const char* name;

  template <class Function>
  operator Function*() const {
    constexpr int kVersion = 12040;  // The first with green contexts.
    void* address = nullptr;
    check(cudaGetDriverEntryPointByVersion(name, &address, kVersion, cudaEnableDefault),
          "reach the driver");
    if (address == nullptr) {
      throw Error(concat("the CUDA driver lacks ", name, ": nybl needs driver 550 or later"));
    }
    return reinterpret_cast<Function*>(address);
  }
};

std::string why_no_device(cudaError_t status) {
  int supported = 0;
  if (status != cudaErrorInsufficientDriver || cudaDriverGetVersion(&supported) != cudaSuccess) {
    return cudaGetErrorString(status);
  }
  if (supported == 0) return "no NVIDIA driver is installed";
  const auto spell = [](int version) { return concat(version / 1000, ".", version % 1000 / 10); };
  return concat("the driver supports CUDA ", spell(supported), ", but nybl was built with CUDA ",
                spell(CUDART_VERSION), ", which needs driver ", CUDART_VERSION >= 13000 ? 580 : 550,
                " or later. Update the driver, or build with an older toolkit (12.8 or later)");
}

struct Census {
  std::vector<int> memory_gbps;
  std::vector<int> sms;
  std::string problem;

  Census() {
    int count = 0;
    if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
      problem = why_no_device(status);
      static_cast<void>(cudaGetLastError());
      return;
    }
    for (int index = 0; index < count; ++index) {
      const auto ask = [index](cudaDeviceAttr attribute) {
        int value = 0;
        check(cudaDeviceGetAttribute(&value, attribute, index), "query a device");
        return value;
      };
      const bool is_hopper = ask(cudaDevAttrComputeCapabilityMajor) == 9;
      sms.push_back(is_hopper ? ask(cudaDevAttrMultiProcessorCount) : 0);
      const double kilohertz = ask(cudaDevAttrMemoryClockRate);
      memory_gbps.push_back(
          static_cast<int>(2 * kilohertz * ask(cudaDevAttrGlobalMemoryBusWidth) / 8e6));
    }
  }
};

const Census& census() {
  static const Census devices;
  return devices;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());
  throw Error(concat("CUDA failed to ", action, ": ", cudaGetErrorString(status)));
}

void check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* cause = nullptr;
  driver().cuGetErrorString(status, &cause);
  throw Error(concat("CUDA failed to ", action, ": ", cause != nullptr ? cause : "unknown error"));
}

const Driver& driver() {
  static const Driver functions{
      EntryPoint{"cuCtxGetCurrent"},     EntryPoint{"cuCtxGetDevice"},
      EntryPoint{"cuCtxGetId"},          EntryPoint{"cuCtxPushCurrent"},
      EntryPoint{"cuCtxPopCurrent"},     EntryPoint{"cuDevicePrimaryCtxRetain"},
      EntryPoint{"cuGetErrorString"},    EntryPoint{"cuGreenCtxGetDevResource"},
      EntryPoint{"cuLaunchKernelEx"},    EntryPoint{"cuOccupancyMaxActiveClusters"},
      EntryPoint{"cuStreamGetGreenCtx"}, EntryPoint{"cuTensorMapEncodeTiled"}};
  return functions;
}

int hopper_sms(int device) {
  const std::vector<int>& sms = census().sms;
  return device >= 0 && device < std::ssize(sms) ? sms[device] : 0;
}

int memory_gbps(int device) {
  return hopper_sms(device) > 0 ? census().memory_gbps[device] : kH100MemoryGbps;
}

BackendInfo describe_devices() {
  BackendInfo info{"hopper", DeviceType::cuda, true, {}, ""};
  for (int index = 0; index < std::ssize(census().sms); ++index) {
    cudaDeviceProp device{};
    check(cudaGetDeviceProperties(&device, index), "query a device");
    const int sms = hopper_sms(index);
    if (sms > 0) info.devices.push_back({DeviceType::cuda, index});
    info.description += concat(index > 0 ? "; " : "", device.name, ", ",
                               sms > 0 ? concat(sms, " SMs") : "not a Hopper");
  }
  if (info.description.empty()) info.description = "no CUDA device: " + census().problem;
  return info;
}

}  // namespace nybl::hopper

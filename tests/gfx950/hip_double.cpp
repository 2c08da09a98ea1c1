// Compiled against HIP's own header, so that every call from the library crosses the real ABI.

#include "hip_double.h"

#include <hip/hip_runtime_api.h>
#include <malloc.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>

using nybl::emulator::Fault;
using nybl::emulator::Kernel;
using nybl::hip_double::machine;

struct ihipModuleSymbol_t {
  Kernel kernel;
  int device;
};

struct ihipModule_t {
  std::map<std::string, ihipModuleSymbol_t> functions;
};

struct ihipEvent_t {
  std::chrono::steady_clock::time_point time;
};

namespace {

std::mutex mutex;
thread_local int current_device = 0;
thread_local std::string last_fault;

template <class Action>
hipError_t guarded(hipError_t failure, Action action) {
  const std::scoped_lock lock(mutex);
  try {
    action();
    return hipSuccess;
  } catch (const Fault& fault) {
    last_fault = fault.what();
    return failure;
  }
}

const std::string& architecture(int device) {
  if (device < 0 || device >= std::ssize(machine().architectures)) throw Fault("invalid device");
  return machine().architectures[device];
}

/// As HIP does, it copies as many bytes as the metadata gives for the parameter.
nybl::emulator::Timeline run_grid(const Kernel& kernel, dim3 grid, int threads, void** parameters) {
  if (kernel.parameters != 1 || kernel.metadata.at("offset") != 0)
    throw Fault("unknown parameters");
  // The segment is padded, and the compiler counts on that when it widens a load.
  std::vector<char> segment((kernel.metadata.at("kernarg_segment_size") + 15) / 16 * 16);
  std::memcpy(segment.data(), parameters[0], kernel.metadata.at("size"));
  machine().memory.map(segment.data(), segment.size(), false);
  const std::shared_ptr<void> unmap(segment.data(),
                                    [](void* data) { machine().memory.unmap(data, 1); });

  nybl::emulator::Timeline timeline;
  for (unsigned y = 0; y < grid.y; ++y) {
    for (unsigned x = 0; x < grid.x; ++x) {
      timeline =
          run(kernel, {x, y, threads / nybl::emulator::kLanes, segment.data(), machine().order},
              machine().memory);
    }
  }
  return timeline;
}

}  // namespace

nybl::hip_double::Machine& nybl::hip_double::machine() {
  static Machine instance;
  return instance;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

const char* hipGetErrorString(hipError_t /*status*/) { return last_fault.c_str(); }

hipError_t hipGetDeviceCount(int* count) {
  *count = machine().architectures.size();
  return *count == 0 ? hipErrorNoDevice : hipSuccess;
}

hipError_t hipGetDevice(int* device) {
  *device = current_device;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  return guarded(hipErrorInvalidDevice, [&] {
    architecture(device);
    current_device = device;
  });
}

hipError_t hipDeviceGetName(char* name, int size, hipDevice_t device) {
  return guarded(hipErrorInvalidDevice,
                 [&] { std::snprintf(name, size, "emulated %s", architecture(device).c_str()); });
}

hipError_t hipDeviceComputeCapability(int* major, int* minor, hipDevice_t device) {
  return guarded(hipErrorInvalidDevice, [&] {
    const int version = std::stoi(architecture(device).substr(3));
    *major = version / 100;
    *minor = version / 10 % 10;
  });
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return guarded(hipErrorNoBinaryForGpu, [&] {
    static std::deque<ihipModule_t> modules;
    if (architecture(current_device) != "gfx950") throw Fault("no code for this device");
    *module = &modules.emplace_back();
    for (auto& [name, kernel] : nybl::emulator::read_code_object(image)) {
      (*module)->functions[name] = {std::move(kernel), current_device};
    }
  });
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  return guarded(hipErrorNotFound, [&] {
    if (!module->functions.contains(name)) throw Fault("no such kernel");
    *function = &module->functions.at(name);
  });
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned dynamic_lds, hipStream_t stream,
                                 void** parameters, void** extra) {
  return guarded(hipErrorLaunchFailure, [&] {
    Kernel mutant;
    if (machine().mutate) machine().mutate(mutant = function->kernel);
    const Kernel& kernel = machine().mutate ? mutant : function->kernel;
    if (function->device != current_device) throw Fault("the kernel belongs to another device");
    if (grid_x == 0 || std::uint64_t{grid_x} * block_x >> 32 != 0 || grid_y == 0 ||
        grid_y > 65535 || block_x != kernel.metadata.at("max_flat_workgroup_size")) {
      throw Fault("invalid grid or workgroup");
    }
    if (grid_z != 1 || block_y != 1 || block_z != 1 || dynamic_lds != 0 || extra != nullptr) {
      throw Fault("unknown kind of launch");
    }
    machine().launches.push_back({kernel.name, current_device, stream,
                                  std::int64_t{grid_x} * grid_y,
                                  run_grid(kernel, {grid_x, grid_y}, block_x, parameters)});
  });
}

hipError_t hipMalloc(void** data, std::size_t bytes) {
  return guarded(hipErrorOutOfMemory, [&] {
    if (posix_memalign(data, 256, bytes) != 0) throw Fault("out of memory");
    std::memset(*data, 0xFF, bytes);
    machine().memory.map(*data, bytes, true);
    ++machine().allocations;
  });
}

hipError_t hipFree(void* data) {
  return guarded(hipErrorInvalidValue, [&] {
    machine().memory.unmap(data, malloc_usable_size(data));
    std::free(data);
  });
}

hipError_t hipMemcpy(void* target, const void* source, std::size_t bytes, hipMemcpyKind /*kind*/) {
  std::memcpy(target, source, bytes);
  return hipDeviceSynchronize();
}

hipError_t hipMemset(void* target, int value, std::size_t bytes) {
  std::memset(target, value, bytes);
  return hipSuccess;
}

hipError_t hipDeviceSynchronize() {
  return guarded(hipErrorUnknown, [] { ++machine().synchronizations; });
}

hipError_t hipEventCreate(hipEvent_t* event) {
  *event = new ihipEvent_t;
  return hipSuccess;
}

hipError_t hipEventDestroy(hipEvent_t event) {
  delete event;
  return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t /*stream*/) {
  event->time = std::chrono::steady_clock::now();
  return hipSuccess;
}

hipError_t hipEventSynchronize(hipEvent_t /*event*/) { return hipDeviceSynchronize(); }

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t stop) {
  *milliseconds = std::chrono::duration<float, std::milli>(stop->time - start->time).count();
  return hipSuccess;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)

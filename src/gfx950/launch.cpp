#include "gfx950/launch.h"

#include <array>
#include <map>
#include <mutex>
#include <utility>

#include "gfx950/arguments.h"
#include "gfx950/hip.h"

#define NYBL_EMBED(name)                                                                         \
  asm(".pushsection .rodata\n.balign 64\n.globl nybl_hsaco_" #name "\n.hidden nybl_hsaco_" #name \
      "\nnybl_hsaco_" #name ":\n.incbin \"" NYBL_HSACO_DIR "/" #name ".hsaco\"\n.popsection");   \
  extern "C" const char nybl_hsaco_##name[];

NYBL_EMBED(gemm)
NYBL_EMBED(reduce)
NYBL_EMBED(relayout)
NYBL_EMBED(convert)

namespace nybl::gfx950 {
namespace {

using hip::Runtime;

/// Makes a device current, and gives the caller's thread its own back afterwards.
class DeviceScope {
 public:
  DeviceScope(const Runtime& hip, int device) : hip_(hip), device_(device) {
    hip.check(hip.hipGetDevice(&previous_), "hipGetDevice");
    if (previous_ != device) hip.check(hip.hipSetDevice(device), "hipSetDevice");
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (previous_ != device_) hip_.hipSetDevice(previous_);
  }

 private:
  const Runtime& hip_;
  int device_;
  int previous_ = 0;
};

/// A module belongs to the device that was current when it was loaded, and is never unloaded.
hip::Function find_kernel(const Runtime& hip, int device, CodeObject code,
                          const std::string& name) {
  static constexpr std::array kImages{+nybl_hsaco_gemm, +nybl_hsaco_reduce, +nybl_hsaco_relayout,
                                      +nybl_hsaco_convert};
  static std::mutex mutex;
  static std::map<std::pair<int, CodeObject>, hip::Module> modules;
  static std::map<std::pair<int, std::string>, hip::Function> functions;

  const std::scoped_lock lock(mutex);
  if (const auto known = functions.find({device, name}); known != functions.end()) {
    return known->second;
  }
  if (!modules.contains({device, code})) {
    hip::Module module = nullptr;
    hip.check(hip.hipModuleLoadData(&module, kImages[static_cast<int>(code)]), "loading " + name);
    modules[{device, code}] = module;
  }
  hip::Function function = nullptr;
  hip.check(hip.hipModuleGetFunction(&function, modules[{device, code}], name.c_str()),
            "finding " + name);
  return functions[{device, name}] = function;
}

}  // namespace

int device_count() {
  const Runtime& hip = Runtime::get();
  int count = 0;
  const hip::Status status = hip.hipGetDeviceCount(&count);
  if (status == hip::kNoDevice) return 0;
  hip.check(status, "hipGetDeviceCount");
  return count;
}

// hipDeviceProp_t would give the architecture's name, but its layout changes between releases.
bool is_gfx950(int device) {
  const Runtime& hip = Runtime::get();
  int major = 0;
  int minor = 0;
  hip.check(hip.hipDeviceComputeCapability(&major, &minor, device), "hipDeviceComputeCapability");
  return major == 9 && minor == 5;
}

std::string device_name(int device) {
  const Runtime& hip = Runtime::get();
  std::array<char, 256> name{};
  hip.check(hip.hipDeviceGetName(name.data(), name.size() - 1, device), "hipDeviceGetName");
  return name.data();
}

void launch(CodeObject code, const std::string& kernel, Grid grid, void* arguments,
            const core::Call& call, Step step) {
  if (call.dry_run != nullptr) {
    step.blocks = grid.x * grid.y;
    call.dry_run->push_back(std::move(step));
    return;
  }
  const Runtime& hip = Runtime::get();
  const DeviceScope scope(hip, call.device.index);
  const hip::Function function = find_kernel(hip, call.device.index, code, kernel);
  hip.check(hip.hipModuleLaunchKernel(function, grid.x, grid.y, 1, kThreads, 1, 1, 0, call.stream,
                                      &arguments, nullptr),
            kernel);
}

}  // namespace nybl::gfx950

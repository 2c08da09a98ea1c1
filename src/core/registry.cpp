#include "core/registry.h"

#include "nybl/info.h"

namespace nybl::core {

const Backend* find_backend(DeviceType type) {
  if (type == DeviceType::cpu) return &cpu_backend();
#ifdef NYBL_HAS_HOPPER
  if (type == DeviceType::cuda) return &hopper_backend();
#endif
#ifdef NYBL_HAS_GFX950
  if (type == DeviceType::rocm) return &gfx950_backend();
#endif
  return nullptr;
}

const char* why_missing(DeviceType type) {
#ifdef NYBL_OLD_NVCC
  if (type == DeviceType::cuda) {
    return "built without CUDA: the hopper back end needs nvcc 12.8 or later, and the build "
           "found " NYBL_OLD_NVCC;
  }
#endif
#ifdef NYBL_USABLE_ONLY
  if (type != DeviceType::cpu) {
    return "left out by `make run`, which found no such GPU or no compiler for it; "
           "`make build-all` builds all it can";
  }
#endif
  if (type == DeviceType::cuda) return "built without CUDA: the hopper back end needs nvcc";
  if (type == DeviceType::rocm) return "built without the gfx950 back end, which needs clang-22";
  return "there is no such type of device";
}

const char* backend_name(DeviceType type) {
  if (type == DeviceType::cuda) return "hopper";
  return type == DeviceType::rocm ? "gfx950" : "cpu";
}

}  // namespace nybl::core

namespace nybl {

std::string version() { return NYBL_VERSION; }

std::vector<BackendInfo> backends() {
  std::vector<BackendInfo> result;
  for (const DeviceType type : {DeviceType::cpu, DeviceType::cuda, DeviceType::rocm}) {
    if (const core::Backend* backend = core::find_backend(type)) {
      result.push_back(backend->info());
    } else {
      result.push_back({core::backend_name(type), type, false, {}, core::why_missing(type)});
    }
  }
  return result;
}

}  // namespace nybl

#include "cli/devices.h"

#include "nybl/error.h"

namespace nybl::cli {
namespace {

std::string name_of(DeviceType type) {
  if (type == DeviceType::cpu) return "cpu";
  return type == DeviceType::cuda ? "cuda" : "rocm";
}

}  // namespace

std::string name_of(Device device) {
  if (device.type == DeviceType::cpu) return name_of(device.type);
  return name_of(device.type) + ":" + std::to_string(device.index);
}

Device find_device(const std::string& name) {
  if (name == "cpu") return {};  // Asking for the back ends would start the GPUs' drivers.
  std::string usable = "auto";
  std::string reason;
  for (const BackendInfo& backend : backends()) {
    const std::string type = name_of(backend.device_type);
    for (const Device device : backend.devices) {
      const bool is_gpu = device.type != DeviceType::cpu;
      if (name == type || name == name_of(device) || (name == "auto" && is_gpu)) return device;
      usable += ", " + name_of(device);
    }
    if (name.starts_with(type)) reason = " (" + backend.name + ": " + backend.description + ")";
  }
  if (name == "auto") return {};
  throw Error("--device: expected one of " + usable + "; got " + name + reason);
}

Device find_back_end(const std::string& name) {
  for (const DeviceType type : {DeviceType::cuda, DeviceType::rocm}) {
    if (name == name_of(type) && backend_of({type}).built) return {type};
  }
  return find_device(name);
}

BackendInfo backend_of(Device device) {
  for (const BackendInfo& backend : backends()) {
    if (backend.device_type == device.type) return backend;
  }
  throw Error("no back end serves " + name_of(device));
}

}  // namespace nybl::cli

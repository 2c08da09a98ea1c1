#pragma once

#include <string>
#include <vector>

#include "nybl/export.h"
#include "nybl/tensor.h"

namespace nybl {

struct BackendInfo {
  std::string name;  ///< "cpu", "hopper" or "gfx950".
  DeviceType device_type = DeviceType::cpu;
  bool built = false;
  std::vector<Device> devices;  ///< Those that it can run on.
  std::string description;      ///< What it found, or why it cannot run.
};

NYBL_API std::string version();

/// Every back end, also those that this build lacks.
NYBL_API std::vector<BackendInfo> backends();

}  // namespace nybl

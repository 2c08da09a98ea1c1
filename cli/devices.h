#pragma once

#include <string>

#include "nybl/info.h"

namespace nybl::cli {

/// "cpu", "cuda:0" or "rocm:0".
std::string name_of(Device device);

/// A usable device by its name, whose index may be left out. "auto" is the first GPU, or the CPU.
Device find_device(const std::string& name);

/// The same, but "cuda" and "rocm" need only their back end, and no device.
Device find_back_end(const std::string& name);

BackendInfo backend_of(Device device);

}  // namespace nybl::cli

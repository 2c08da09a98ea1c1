#pragma once

#include <functional>
#include <string>

#include "nybl/tuning.h"

namespace nybl::core {

/// Skips the rows that are malformed, and those for which `check` throws an `Error`.
TuningFile read_tuning(const char* operation, const std::string& path,
                       const std::function<void(const TuningRow&)>& check);

}  // namespace nybl::core

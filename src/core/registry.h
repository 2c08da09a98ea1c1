// Which back ends this build has.
#pragma once

#include "core/backend.h"

namespace nybl::core {

/// Null if the build has none for `type`.
const Backend* find_backend(DeviceType type);
const char* why_missing(DeviceType type);
const char* backend_name(DeviceType type);

}  // namespace nybl::core

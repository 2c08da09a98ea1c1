#pragma once

#include <string>
#include <string_view>

namespace nybl::core {

/// Both throw an `Error` that names the operation, the file and the system's reason.
std::string read_file(const char* operation, const std::string& path);
void replace_file(const char* operation, const std::string& path, std::string_view content);

}  // namespace nybl::core

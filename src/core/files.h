// Whole files. A path may start with "~/". An `Error` names the operation, the file and the reason.
#pragma once

#include <functional>
#include <string>

namespace nybl::core {

std::string read_file(const char* operation, const std::string& path);

/// Replaces the file's content, which is empty if there is no file, by what `change` makes of it.
/// Those who change one file take turns, and a reader or a crash sees the old content or the new.
void change_file(const char* operation, const std::string& path,
                 const std::function<std::string(const std::string&)>& change);

}  // namespace nybl::core

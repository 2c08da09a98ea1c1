// All that the command prints on success, as text or as one JSON object.
#pragma once

#include <map>
#include <string>

#include "cli/measure.h"

namespace nybl::cli {

const std::map<std::string, DType>& dtypes_by_name();

void print_info(bool json);
void print_measurement(const Summary& summary, const Settings& settings,
                       const Measurement& measurement, bool json);

}  // namespace nybl::cli

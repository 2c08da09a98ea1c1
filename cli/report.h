// All that the command prints on success, as text or as one JSON object.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cli/measure.h"
#include "cli/tune.h"

namespace nybl::cli {

const std::map<std::string, DType>& dtypes_by_name();
/// Those that FP8 and INT4 may have.
const std::map<std::string, DType>& scale_types_by_name();

std::string describe(const Summary& summary);
std::string describe(const Verdict& verdict);

void print_info(bool json);
void print_measurement(const Summary& summary, const Settings& settings,
                       const Measurement& measurement, bool json);
void print_steps(Workload& workload, const Settings& settings, bool json);
void print_tuning(const std::vector<TunedShape>& shapes, const std::string& file, bool json);

}  // namespace nybl::cli

#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "cli/workload.h"
#include "nybl/tuning.h"

namespace nybl::cli {

struct TunedShape {
  Summary summary{};
  TuningRow row{};  ///< Its Config is empty if none beat the library's own choice.
  std::optional<Config> down_config{};  ///< Where a layer gains by one.
  std::size_t configs = 0;
  double default_seconds = 0;
  double best_seconds = 0;
};

class WrongResult : public Error {
 public:
  using Error::Error;
};

/// Checks and times every Config of each shape. The file gets each result as soon as it is known,
/// and keeps all else that it holds.
std::vector<TunedShape> tune(const Tune& request, const Settings& settings);

}  // namespace nybl::cli

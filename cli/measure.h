#pragma once

#include <cstddef>
#include <optional>

#include "cli/workload.h"

namespace nybl::cli {

struct Measurement {
  std::optional<Verdict> verdict{};
  double seconds = 0;  ///< Of one call: the median. A wrong result is not timed.
  std::size_t workspace_bytes = 0;
  int weight_copies = 1;

  bool is_wrong() const { return verdict && !verdict->passed(); }
};

std::unique_ptr<Workload> make_workload(const Request& request, const Settings& settings);

/// Empty if the settings ask for no check.
std::optional<Expectation> expectation_of(Workload& workload, const Settings& settings);

/// Checks one call if there is an expectation, then times it: on a GPU, by replaying a graph.
Measurement measure(Workload& workload, const Settings& settings,
                    const std::optional<Expectation>& expectation);

}  // namespace nybl::cli

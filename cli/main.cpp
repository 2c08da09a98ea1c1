#include <cstdio>
#include <exception>
#include <new>

#include "cli/arguments.h"
#include "cli/measure.h"
#include "cli/report.h"

namespace nybl::cli {
namespace {

int run(const Invocation& invocation) {
  const auto& [action, settings, json] = invocation;
  if (const auto* exit = std::get_if<Exit>(&action)) return exit->status;
  if (std::holds_alternative<Info>(action)) {
    print_info(json);
    return 0;
  }
  const auto workload = make_workload(std::get<Request>(action), settings);
  const Measurement measurement = measure(*workload, settings, expectation_of(*workload, settings));
  print_measurement(workload->summary(), settings, measurement, json);
  return measurement.is_wrong() ? kExitWrongResult : 0;
}

int fail(const char* message) {
  std::fprintf(stderr, "nybl: %s\n", message);
  return kExitError;
}

}  // namespace
}  // namespace nybl::cli

int main(int argc, char** argv) {
  using namespace nybl::cli;
  try {
    const int status = run(parse_arguments(argc, argv));
    return std::fflush(stdout) == 0 ? status : fail("cannot write the result");
  } catch (const std::bad_alloc&) {
    return fail("not enough memory for these sizes");
  } catch (const std::exception& error) {
    return fail(error.what());
  }
}

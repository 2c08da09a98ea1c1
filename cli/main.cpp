#include <cstdio>
#include <cstdlib>
#include <exception>
#include <new>

#include "cli/arguments.h"
#include "cli/measure.h"
#include "cli/report.h"
#include "cli/tune.h"

namespace nybl::cli {
namespace {

void complain(const char* message) { std::fprintf(stderr, "nybl: %s\n", message); }

int run(const Invocation& invocation) {
  const auto& [action, settings, json] = invocation;
  if (const auto* exit = std::get_if<Exit>(&action)) return exit->status;
  if (std::holds_alternative<Info>(action)) {
    print_info(json);
    return 0;
  }
  if (const auto* request = std::get_if<Tune>(&action)) {
    print_tuning(tune(*request, settings), request->file, json);
    return 0;
  }
  // The library would load it too, but has no way to tell of the rows that it skips.
  if (const char* path = std::getenv("NYBL_TUNING"); path != nullptr && *path != '\0') {
    for (const std::string& row : load_tuning(path)) complain(("skipped " + row).c_str());
  }
  const auto workload = make_workload(std::get<Request>(action), settings);
  if (settings.explain) {
    print_steps(*workload, settings, json);
    return 0;
  }
  const Measurement measurement = measure(*workload, settings, expectation_of(*workload, settings));
  print_measurement(workload->summary(), settings, measurement, json);
  return measurement.is_wrong() ? kExitWrongResult : 0;
}

int fail(const char* message, int status = kExitError) {
  complain(message);
  return status;
}

}  // namespace
}  // namespace nybl::cli

int main(int argc, char** argv) {
  using namespace nybl::cli;
  try {
    const int status = run(parse_arguments(argc, argv));
    return std::fflush(stdout) == 0 ? status : fail("cannot write the result");
  } catch (const WrongResult& error) {
    return fail(error.what(), kExitWrongResult);
  } catch (const std::bad_alloc&) {
    return fail("not enough memory for these sizes");
  } catch (const std::exception& error) {
    return fail(error.what());
  }
}

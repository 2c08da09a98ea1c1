#include "nybl/tuning.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "operations.h"

namespace nybl::python {
namespace {

bool is_settled = false;

std::vector<std::string> load(const std::string& path) {
  std::vector<std::string> skipped = load_tuning(path);
  is_settled = true;
  return skipped;
}

}  // namespace

// The library would read the variable itself, but it never prints.
void settle_tuning() {
  if (is_settled) return;
  const char* const path = std::getenv("NYBL_TUNING");  // NOLINT(concurrency-mt-unsafe)
  std::vector<std::string> skipped;
  try {
    if (path != nullptr && *path != '\0') skipped = load(path);
  } catch (const Error& error) {
    throw Error(std::string("NYBL_TUNING: ") + error.what());
  }
  is_settled = true;
  for (const std::string& row : skipped) {
    if (PyErr_WarnFormat(PyExc_UserWarning, 1, "NYBL_TUNING: skipped %s", row.c_str()) != 0) {
      throw nb::python_error();
    }
  }
}

void define_tuning(nb::module_& module) {
  module.def("settle_tuning", settle_tuning);
  module.def("load_tuning", load);
  module.def("clear_tuning", [] {
    clear_tuning();
    is_settled = true;
  });
}

}  // namespace nybl::python

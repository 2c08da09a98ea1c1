#include <nanobind/stl/string.h>

#include <string>

#include "operations.h"
#include "records.h"
#include "torch_modes.h"

namespace nybl::python {
namespace {

nb::list describe_backends() {
  nb::list all;
  for (const BackendInfo& backend : backends()) {
    nb::list devices;
    for (const Device device : backend.devices) {
      devices.append(device.type == DeviceType::cpu ? std::string("cpu")
                                                    : "cuda:" + std::to_string(device.index));
    }
    all.append(nb::make_tuple(backend.name, backend.built, devices, backend.description));
  }
  return all;
}

void define_module(nb::module_& module) {
  import_torch();
  const nb::exception<Error> error(module, "Error", PyExc_ValueError);
  error.attr("__module__") = "nybl";
  error.attr("__doc__") = "A bad argument, or a failure of the device's runtime.";

  define_records(module);
  define_products(module);
  define_conversions(module);
  define_tuning(module);
  module.def("set_hooks", set_hooks);
  module.def("in_mode", in_mode);
  module.def("backends", describe_backends);
  module.def("version", version);
}

}  // namespace
}  // namespace nybl::python

// NOLINTNEXTLINE: the names and the by-value parameter are nanobind's.
NB_MODULE(_C, module) {
  // The hooks live as long as the process, and so do the classes that they refer to.
  nanobind::set_leak_warnings(false);
  nybl::python::define_module(module);
}

// Functions of the torch that is loaded. Nothing links to it, so one build serves every version.
#pragma once

#include <dlfcn.h>

#include <string>

#include "objects.h"

namespace nybl::python {

/// Converts to any pointer to a function.
struct Symbol {
  void* address;

  template <class Function>
  operator Function*() const {
    return reinterpret_cast<Function*>(address);
  }
};

class TorchSymbols {
 public:
  explicit TorchSymbols(nb::handle torch_module)
      : library_(dlopen(nb::str(torch_module.attr("_C").attr("__file__")).c_str(),
                        RTLD_LAZY | RTLD_NOLOAD)) {}

  /// Null if this torch lacks it.
  Symbol optional(const char* name) const { return {dlsym(library_, name)}; }

  /// Of torch's stable C interface.
  Symbol stable(const std::string& name) const {
    const std::string symbol = "aoti_torch_" + name;
    const Symbol found = optional(symbol.c_str());
    if (found.address == nullptr) throw nb::import_error(("this torch lacks " + symbol).c_str());
    return found;
  }

 private:
  void* library_;
};

}  // namespace nybl::python

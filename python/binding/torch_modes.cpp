#include "torch_modes.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "torch_symbols.h"

namespace nybl::python {
namespace {

// The handles in this file are never released: destructors would run after the interpreter has
// gone.

/// The dispatcher's keys that this thread adds to every operation, or those that it takes away.
class KeySet {
 public:
  KeySet() = default;
  KeySet(Symbol quick_test, nb::handle test) : quick_test_(quick_test), test_(test) {}

  /// `key` is None if this torch has no such key.
  void watch(nb::object key) {
    if (key.is_none()) return;
    const auto value = nb::cast<std::uint16_t>(nb::int_(key));
    watched_.push_back({key.release(), value});
  }

  bool any_is(bool member) const {
    return std::ranges::any_of(watched_, [&](const Key& key) {
      return member ==
             (quick_test_ != nullptr ? quick_test_(key.value) : nb::cast<bool>(test_(key.object)));
    });
  }

 private:
  struct Key {
    nb::handle object;
    std::uint16_t value;
  };

  bool (*quick_test_)(std::uint16_t key) = nullptr;  ///< A tenth of the time, but may be null.
  nb::handle test_;
  std::vector<Key> watched_;
};

struct Modes {
  bool (*is_grad_enabled)() = nullptr;
  nb::handle forward_ad, count_function_modes;
  KeySet tracers, transforms, autocasts;
};

Modes modes;

constexpr Attribute kForwardLevel("_current_level");

}  // namespace

void import_modes(nb::handle torch_module) {
  const TorchSymbols symbols(torch_module);
  const nb::object internals = torch_module.attr("_C");
  const KeySet included(
      symbols.optional("_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE"),
      nb::getattr(internals, "_dispatch_tls_is_dispatch_key_included").release());
  const KeySet excluded(
      symbols.optional("_ZN3c104impl28tls_is_dispatch_key_excludedENS_11DispatchKeyE"),
      nb::getattr(internals, "_dispatch_tls_is_dispatch_key_excluded").release());
  modes = {symbols.stable("grad_mode_is_enabled"),
           nb::getattr(torch_module.attr("autograd"), "forward_ad").release(),
           nb::getattr(internals, "_len_torch_function_stack").release(),
           included,
           included,
           excluded};
  const nb::object key = internals.attr("_parse_dispatch_key");
  for (const char* name : {"Python", "PreDispatch", "Tracer"}) modes.tracers.watch(key(name));
  modes.transforms.watch(key("FuncTorchDynamicLayerFrontMode"));
  for (const char* name : {"AutocastCPU", "AutocastCUDA"}) modes.autocasts.watch(key(name));
}

bool is_grad_enabled() { return modes.is_grad_enabled(); }

bool in_mode() {
  return modes.tracers.any_is(true) || modes.autocasts.any_is(false) ||
         nb::cast<int>(modes.count_function_modes()) > 0;
}

bool in_transform() {
  return modes.transforms.any_is(true) || nb::cast<int>(kForwardLevel.of(modes.forward_ad)) >= 0;
}

}  // namespace nybl::python

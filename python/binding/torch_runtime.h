// torch's types, allocators and streams.
#pragma once

#include <cstddef>
#include <optional>

#include "nybl/options.h"
#include "torch_tensor.h"

namespace nybl::python {

/// Looks up what the rest of this file needs. Call once, first.
void import_torch();

bool is_tensor(nb::handle object);
/// A `Tensor` or a `Parameter`. Other subclasses may override any method, so they get no shortcut.
bool is_plain(nb::handle object);
bool is_float_type(nb::handle dtype);

/// A dense tensor on the device of `beside`, and of its class. An invalid `dtype` means BF16.
nb::object new_tensor(nb::handle beside, Device device, Sizes shape, nb::handle dtype);

/// Autograd may have saved the old contents of these.
void note_writes(nb::handle tensors);

/// Takes up torch's settings for a call on `device`, and returns its current stream there.
Stream enter_device(Device device);

/// Scratch memory from torch's allocator, for work on the current stream. It may be released as
/// soon as that work is queued, because the allocator reuses memory in stream order.
class Workspace {
 public:
  /// Releases the GIL for as long as it lives, but to allocate. Where memory `is_needed` for
  /// sure it keeps the GIL until then, which saves handing it over twice.
  Workspace(Device device, bool is_needed);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  const Context& context() const { return context_; }

 private:
  Buffer allocate(std::size_t bytes);

  Device device_;
  Context context_;
  nb::object memory_;  ///< A tensor on the CPU, and an address on a GPU.
  std::optional<nb::gil_scoped_release> unlocked_;
};

}  // namespace nybl::python

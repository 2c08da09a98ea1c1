// torch as its Python interface shows it. Nothing here links to torch, so one build serves every
// version. All of it needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <string_view>

#include "dlpack.h"
#include "nybl/options.h"
#include "nybl/tensor.h"

namespace nybl::python {

namespace nb = nanobind;

/// Looks up what the rest of this file needs. Call once, first.
void import_torch();

/// Names an argument in error messages.
struct ArgumentName {
  std::string_view operation;
  std::string_view argument;

  [[noreturn]] void reject(std::string_view expected, nb::handle got) const;
};

bool is_tensor(nb::handle object);

/// As `is_differentiable` in nybl/_gradient.py.
bool is_differentiable(nb::handle operand);

Description describe(nb::handle tensor, const ArgumentName& name);

/// A dense tensor with the type and device of `model`. `description` is that of `model` with the
/// shape wanted, and becomes that of the result.
nb::object new_tensor_like(nb::handle model, Description& description);

/// Takes up torch's settings for a call on `device`, and returns its current stream there.
Stream enter_device(Device device);

/// Scratch memory from torch's allocator, for work on the current stream. It may be released as
/// soon as that work is queued, because the allocator reuses memory in stream order.
class Workspace {
 public:
  Workspace(Device device, std::size_t bytes);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  const Context& context() const { return context_; }

 private:
  Context context_;
  nb::object host_tensor_;
  nb::object device_address_;
};

}  // namespace nybl::python

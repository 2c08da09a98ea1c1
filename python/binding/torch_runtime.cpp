#include "torch_runtime.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "torch_modes.h"
#include "torch_symbols.h"

namespace nybl::python {
namespace {

// Plain handles that are never released: destructors would run after the interpreter has gone.
struct Torch {
  nb::handle tensor_type, parameter_type, uint8, bfloat16, float16, float32;
  nb::handle get_num_threads, increment_version;
  std::int32_t (*current_gpu)(std::int32_t* index) = nullptr;  ///< Null in older versions.
  // The functions under torch.cuda's, which cost a tenth as much. None in a CPU-only torch.
  nb::handle raw_stream, raw_alloc, raw_delete, exchange_device, restore_device;
  // What compiled graphs allocate with, in half the time of `new_empty`. They may be None too.
  nb::handle empty_on_cpu, empty_on_gpu;
};

Torch torch;

void call_without_throwing(nb::handle function, nb::handle argument) {
  if (!nb::steal(PyObject_CallOneArg(function.ptr(), argument.ptr())).is_valid()) {
    PyErr_WriteUnraisable(function.ptr());
  }
}

/// torch's quick allocators serve the current device.
class CurrentDevice {
 public:
  explicit CurrentDevice(Device device) {
    if (device.type == DeviceType::cpu) return;
    std::int32_t current = -1;
    if (torch.current_gpu != nullptr) torch.current_gpu(&current);
    if (current == device.index) return;
    nb::object previous = torch.exchange_device(device.index);
    if (nb::cast<int>(previous) != device.index) previous_ = std::move(previous);
  }
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice() {
    if (previous_.is_valid()) call_without_throwing(torch.restore_device, previous_);
  }

 private:
  nb::object previous_;
};

std::pair<nb::object, nb::object> sizes_and_strides(Sizes shape) {
  nb::object sizes = checked(PyTuple_New(std::ssize(shape)));
  nb::object strides = checked(PyTuple_New(std::ssize(shape)));
  std::uint64_t step = 1;  // Unsigned: torch reports absurd sizes, so they must not trap.
  for (std::size_t dim = shape.size(); dim-- > 0; step *= std::max<std::int64_t>(shape[dim], 1)) {
    PyTuple_SET_ITEM(sizes.ptr(), dim, nb::int_(shape[dim]).release().ptr());
    PyTuple_SET_ITEM(strides.ptr(), dim, nb::int_(step).release().ptr());
  }
  return {std::move(sizes), std::move(strides)};
}

nb::object empty(Device device, Sizes shape, nb::handle dtype) {
  const auto [sizes, strides] = sizes_and_strides(shape);
  const bool on_cpu = device.type == DeviceType::cpu;
  const nb::handle allocate = on_cpu ? torch.empty_on_cpu : torch.empty_on_gpu;
  const CurrentDevice current(device);
  if (!allocate.is_none()) return allocate(sizes, strides, dtype);
  return nb::module_::import_("torch").attr("empty")(sizes, nb::arg("dtype") = dtype,
                                                     nb::arg("device") = on_cpu ? "cpu" : "cuda");
}

}  // namespace

void import_torch() {
  const nb::module_ module = nb::module_::import_("torch");
  import_tensor_interface(module);
  import_modes(module);
  const nb::object internals = module.attr("_C");
  const nb::object guards = internals.attr("_dynamo").attr("guards");
  const auto needed = [](nb::handle owner, const char* name) {
    return nb::getattr(owner, name).release();
  };
  const auto optional = [](nb::handle owner, const char* name) {
    return nb::getattr(owner, name, nb::none()).release();
  };
  torch = {
      .tensor_type = needed(module, "Tensor"),
      .parameter_type = needed(module.attr("nn"), "Parameter"),
      .uint8 = needed(module, "uint8"),
      .bfloat16 = needed(module, "bfloat16"),
      .float16 = needed(module, "float16"),
      .float32 = needed(module, "float32"),
      .get_num_threads = needed(module, "get_num_threads"),
      .increment_version = needed(internals, "_increment_version"),
      .current_gpu = TorchSymbols(module).optional("aoti_torch_get_current_device_index"),
      .raw_stream = optional(internals, "_cuda_getCurrentRawStream"),
      .raw_alloc = optional(internals, "_cuda_cudaCachingAllocator_raw_alloc"),
      .raw_delete = optional(internals, "_cuda_cudaCachingAllocator_raw_delete"),
      .exchange_device = optional(internals, "_cuda_exchangeDevice"),
      .restore_device = optional(internals, "_cuda_maybeExchangeDevice"),
      .empty_on_cpu = optional(guards, "_empty_strided_cpu"),
      .empty_on_gpu = optional(guards, "_empty_strided_cuda"),
  };
}

bool is_tensor(nb::handle object) {
  return PyObject_TypeCheck(object.ptr(),
                            reinterpret_cast<PyTypeObject*>(torch.tensor_type.ptr())) != 0;
}

bool is_plain(nb::handle object) {
  return object.type().is(torch.tensor_type) || object.type().is(torch.parameter_type);
}

bool is_float_type(nb::handle dtype) {
  return dtype.is(torch.bfloat16) || dtype.is(torch.float16) || dtype.is(torch.float32);
}

nb::object new_tensor(nb::handle beside, Device device, Sizes shape, nb::handle dtype) {
  if (!dtype.is_valid()) dtype = torch.bfloat16;
  if (is_plain(beside)) return empty(device, shape, dtype);
  return beside.attr("new_empty")(sizes_and_strides(shape).first, nb::arg("dtype") = dtype);
}

void note_writes(nb::handle tensors) { torch.increment_version(tensors); }

Stream enter_device(Device device) {
  if (device.type == DeviceType::cpu) {
    torch.get_num_threads();  // Only now does torch pass `set_num_threads` on to a new thread.
    return nullptr;
  }
  return PyLong_AsVoidPtr(torch.raw_stream(device.index).ptr());
}

Workspace::Workspace(Device device, bool is_needed)
    : device_(device),
      context_{.stream = enter_device(device), .allocate = [this](std::size_t bytes) {
                 unlocked_.reset();
                 const Buffer buffer = allocate(bytes);
                 unlocked_.emplace();
                 return buffer;
               }} {
  if (!is_needed) unlocked_.emplace();
}

Workspace::~Workspace() {
  unlocked_.reset();
  if (memory_.is_valid() && device_.type != DeviceType::cpu) {
    call_without_throwing(torch.raw_delete, memory_);
  }
}

Buffer Workspace::allocate(std::size_t bytes) {
  if (device_.type == DeviceType::cpu) {
    memory_ = empty(device_, std::array{static_cast<std::int64_t>(bytes)}, torch.uint8);
    return {describe(memory_, {"nybl", "workspace"}).data, bytes};
  }
  const CurrentDevice current(device_);
  memory_ = torch.raw_alloc(bytes, reinterpret_cast<std::uintptr_t>(context_.stream));
  return {PyLong_AsVoidPtr(memory_.ptr()), bytes};
}

}  // namespace nybl::python

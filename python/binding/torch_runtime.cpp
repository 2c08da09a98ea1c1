#include "torch_runtime.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "nybl/error.h"

namespace nybl::python {
namespace {

// Plain handles that are never released: destructors would run after the interpreter has gone.
struct Torch {
  nb::handle tensor_type, parameter_type, empty, uint8, get_num_threads;
  std::array<std::pair<nb::handle, DType>, 7> dtypes;
  DeviceType gpu_type = DeviceType::cuda;
  // The functions under torch.cuda's, which cost a tenth as much. None in a CPU-only torch.
  nb::handle raw_stream, raw_alloc, raw_delete, exchange_device, restore_device;
  // What compiled graphs allocate with, in half the time of `new_empty`. They may be None too.
  nb::handle empty_on_cpu, empty_on_gpu;
  Dlpack dlpack;
  // Interned attribute names.
  nb::handle data_ptr, dtype, shape, stride, is_cuda, is_cpu, get_device, requires_grad,
      from_differentiable;
};

Torch torch;

nb::object checked(PyObject* result) {
  if (result == nullptr) {
    throw nb::python_error();
  }
  return nb::steal(result);
}

nb::object call_method(nb::handle self, nb::handle method) {
  return checked(PyObject_CallMethodNoArgs(self.ptr(), method.ptr()));
}

void call_without_throwing(nb::handle function, nb::handle argument) {
  if (!nb::steal(PyObject_CallOneArg(function.ptr(), argument.ptr())).is_valid()) {
    PyErr_WriteUnraisable(function.ptr());
  }
}

std::vector<std::int64_t> integers_of(nb::handle tuple) {
  std::vector<std::int64_t> integers;
  for (const nb::handle item : nb::borrow<nb::tuple>(tuple)) {
    integers.push_back(nb::cast<std::int64_t>(item));
  }
  return integers;
}

nb::object tuple_of(const std::vector<std::int64_t>& integers) {
  nb::object tuple = checked(PyTuple_New(std::ssize(integers)));
  for (std::size_t i = 0; i < integers.size(); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(integers[i]).release().ptr());
  }
  return tuple;
}

/// Other subclasses may override any method, so they get no shortcut.
bool is_plain(nb::handle object) {
  return object.type().is(torch.tensor_type) || object.type().is(torch.parameter_type);
}

/// torch's quick allocators serve the current device.
class CurrentDevice {
 public:
  explicit CurrentDevice(Device device) {
    if (device.type == DeviceType::cpu) return;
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

bool flag(nb::handle self, nb::handle name) { return nb::getattr(self, name).ptr() == Py_True; }

DType dtype_of(nb::handle tensor, const ArgumentName& name) {
  const nb::object dtype = nb::getattr(tensor, torch.dtype);
  for (const auto& [known, type] : torch.dtypes) {
    if (dtype.is(known)) {
      return type;
    }
  }
  name.reject("a type that nybl has (bfloat16, float16, float32, uint8, int32, int64)", dtype);
}

Device device_of(nb::handle tensor, const ArgumentName& name) {
  if (flag(tensor, torch.is_cuda)) {
    return {torch.gpu_type, nb::cast<int>(call_method(tensor, torch.get_device))};
  }
  if (!flag(tensor, torch.is_cpu)) {
    name.reject("a cpu or cuda device", nb::getattr(tensor, "device"));
  }
  return {};
}

void* address_of(nb::handle tensor, const ArgumentName& name) {
  try {
    return PyLong_AsVoidPtr(call_method(tensor, torch.data_ptr).ptr());
  } catch (const nb::python_error&) {
    name.reject("a strided tensor with its own memory", nb::getattr(tensor, "layout"));
  }
}

}  // namespace

void import_torch() {
  const nb::module_ module = nb::module_::import_("torch");
  const nb::object internals = module.attr("_C");
  const auto member = [&](const char* name) { return nb::getattr(module, name).release(); };
  const auto internal = [&](const char* name) {
    return nb::getattr(internals, name, nb::none()).release();
  };
  const auto allocator = [&](const char* name) {
    const nb::object guards = nb::getattr(internal("_dynamo"), "guards", nb::none());
    return nb::getattr(guards, name, nb::none()).release();
  };
  const auto interned = [](const char* name) {
    return checked(PyUnicode_InternFromString(name)).release();
  };
  torch = {
      .tensor_type = member("Tensor"),
      .parameter_type = nb::getattr(module.attr("nn"), "Parameter").release(),
      .empty = member("empty"),
      .uint8 = member("uint8"),
      .get_num_threads = member("get_num_threads"),
      .dtypes = {{{member("bfloat16"), DType::bf16},
                  {member("uint8"), DType::u8},
                  {member("float16"), DType::f16},
                  {member("float32"), DType::f32},
                  {member("int32"), DType::i32},
                  {member("int64"), DType::i64},
                  {member("float64"), DType::f64}}},
      // ROCm builds of torch call their devices "cuda" too.
      .gpu_type = nb::getattr(module.attr("version"), "hip", nb::none()).is_none()
                      ? DeviceType::cuda
                      : DeviceType::rocm,
      .raw_stream = internal("_cuda_getCurrentRawStream"),
      .raw_alloc = internal("_cuda_cudaCachingAllocator_raw_alloc"),
      .raw_delete = internal("_cuda_cudaCachingAllocator_raw_delete"),
      .exchange_device = internal("_cuda_exchangeDevice"),
      .restore_device = internal("_cuda_maybeExchangeDevice"),
      .empty_on_cpu = allocator("_empty_strided_cpu"),
      .empty_on_gpu = allocator("_empty_strided_cuda"),
      .dlpack = Dlpack(module.attr("Tensor")),
      .data_ptr = interned("data_ptr"),
      .dtype = interned("dtype"),
      .shape = interned("shape"),
      .stride = interned("stride"),
      .is_cuda = interned("is_cuda"),
      .is_cpu = interned("is_cpu"),
      .get_device = interned("get_device"),
      .requires_grad = interned("requires_grad"),
      .from_differentiable = interned("_from_differentiable"),
  };
}

void ArgumentName::reject(std::string_view expected, nb::handle got) const {
  throw Error(std::string(operation) + ": " + std::string(argument) + ": expected " +
              std::string(expected) + ", got " + nb::repr(got).c_str());
}

bool is_tensor(nb::handle object) {
  return PyObject_TypeCheck(object.ptr(),
                            reinterpret_cast<PyTypeObject*>(torch.tensor_type.ptr())) != 0;
}

bool is_differentiable(nb::handle operand) {
  if (is_tensor(operand)) return flag(operand, torch.requires_grad);
  return !operand.is_none() && flag(operand, torch.from_differentiable);
}

Description describe(nb::handle tensor, const ArgumentName& name) {
  if (is_plain(tensor)) {
    if (std::optional<Description> found = torch.dlpack.describe(tensor)) return *std::move(found);
  }
  if (!is_tensor(tensor)) name.reject("a tensor", tensor.type());
  Description found;
  found.device = device_of(tensor, name);
  found.data = address_of(tensor, name);
  found.dtype = dtype_of(tensor, name);
  found.shape = integers_of(nb::getattr(tensor, torch.shape));
  found.strides = integers_of(call_method(tensor, torch.stride));
  return found;
}

nb::object new_tensor_like(nb::handle model, Description& description) {
  const std::vector<std::int64_t>& shape = description.shape;
  std::int64_t step = 1;
  for (std::size_t dim = shape.size(); dim-- > 0; step *= std::max<std::int64_t>(shape[dim], 1)) {
    description.strides[dim] = step;
  }
  const nb::handle allocate =
      description.device.type == DeviceType::cpu ? torch.empty_on_cpu : torch.empty_on_gpu;
  nb::object result;
  if (is_plain(model) && !allocate.is_none()) {
    const CurrentDevice current(description.device);
    result =
        allocate(tuple_of(shape), tuple_of(description.strides), nb::getattr(model, torch.dtype));
  } else {
    result = model.attr("new_empty")(tuple_of(shape));
  }
  description.data = PyLong_AsVoidPtr(call_method(result, torch.data_ptr).ptr());
  return result;
}

Stream enter_device(Device device) {
  if (device.type == DeviceType::cpu) {
    torch.get_num_threads();  // Only now does torch pass `set_num_threads` on to a new thread.
    return nullptr;
  }
  return PyLong_AsVoidPtr(torch.raw_stream(device.index).ptr());
}

Workspace::Workspace(Device device, std::size_t bytes)
    : context_{enter_device(device), {nullptr, bytes}} {
  if (bytes == 0) {
    return;
  }
  if (device.type == DeviceType::cpu) {
    host_tensor_ = torch.empty(bytes, nb::arg("dtype") = torch.uint8, nb::arg("device") = "cpu");
    context_.workspace.data = PyLong_AsVoidPtr(call_method(host_tensor_, torch.data_ptr).ptr());
    return;
  }
  const CurrentDevice current(device);
  device_address_ = torch.raw_alloc(bytes, reinterpret_cast<std::uintptr_t>(context_.stream));
  context_.workspace.data = PyLong_AsVoidPtr(device_address_.ptr());
}

Workspace::~Workspace() {
  if (device_address_.is_valid()) call_without_throwing(torch.raw_delete, device_address_);
}

}  // namespace nybl::python
